import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, expect, test, vi } from "vitest";
import { normalizeFields } from "../../../src/engine/chat/messages.ts";
import { ChatTemplate } from "../../../src/engine/text/chat-template.ts";
import { packagePath } from "../../../src/paths.ts";
import { scratchFolder } from "../../bench/support.ts";

const { now, messages, kwargs, cases } = JSON.parse(
  readFileSync(packagePath("test/fixtures/template-cases.json"), "utf8"),
);
const render = (source: string) =>
  new ChatTemplate(new Map([["default", source]]), {}).render(messages.map(normalizeFields), kwargs);

vi.setSystemTime(now);
afterAll(() => void vi.useRealTimers());

test.each<[string, string | null]>(cases)("%j renders as in transformers", (source, expected) => {
  if (expected === null) expect(() => render(source)).toThrow("chat template failed");
  else expect(render(source)).toBe(expected);
});

test.each([
  ["{{ 'a' | wordwrap }}", "the filter wordwrap"],
  ["{{ 'a' is lower }}", "the test lower"],
  ["{{ 'a'.zfill(3) }}", "calling zfill"],
  ["{{ 'ab'.startswith('b', 1) }}", "startswith with 2 arguments"],
  ["{{ '10' | int(base=2) }}", "int with the argument base"],
  ["{{ '{:>3}'.format(1) }}", "the format field {:>3}"],
  ["{{ '%.2f' % 1.5 }}", "the format %. with a float"],
  ["{{ strftime_now('%j') }}", "the date format %j"],
  ["{{ data.items() }}", "printing a dictview"],
])("%s, which Python can render and we cannot, is refused by name", (source, words) => {
  expect(() => render(source)).toThrow(`${words} is not supported`);
});

test("a conversation with tools takes the tool_use template, from the config or from its file", async () => {
  const folder = scratchFolder();
  const configured = ["tool_use", "default"].map((name) => ({ name, template: name }));
  async function renderBoth() {
    const template = await ChatTemplate.read(folder, configured, {});
    return [template.render(messages), template.render(messages, { tools: [] })];
  }
  expect(await renderBoth()).toEqual(["default", "tool_use"]);
  writeFileSync(join(folder, "chat_template.jinja"), "own");
  expect(await renderBoth()).toEqual(["own", "own"]);
  mkdirSync(join(folder, "additional_chat_templates"));
  writeFileSync(join(folder, "additional_chat_templates/tool_use.jinja"), "own tools");
  expect(await renderBoth()).toEqual(["own", "own tools"]);
});
