import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { normalizeFields } from "../../src/engine/chat/messages.ts";
import { ChatTemplate } from "../../src/engine/text/chat-template.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { CONVERSATIONS, NOW, SPECIAL_TOKENS } from "./conversations.ts";
import { askPeer } from "./run.ts";

/** Searched beside the peer's own packages. It exists once `npm run bench` has unpacked llama.cpp. */
const MORE_TEMPLATES = packagePath("build/llama-cpp/source/models/templates");

test("the real templates that TRL and Axolotl ship render, and raise, as in transformers", async () => {
  const job = join(scratchFolder(), "job.json");
  const cases = Object.values(CONVERSATIONS);
  writeFileSync(job, JSON.stringify({ cases, now: NOW, specialTokens: SPECIAL_TOKENS, folders: [MORE_TEMPLATES] }));
  const templates = await askPeer("chat-templates", job);
  expect(templates.length).toBeGreaterThan(200);
  expect(templates.flatMap(({ outputs }) => outputs).filter(Boolean).length).toBeGreaterThan(5000);

  vi.setSystemTime(NOW);
  onTestFinished(() => void vi.useRealTimers());
  for (const { name, source, outputs } of templates) {
    const template = new ChatTemplate(new Map([["default", source]]), SPECIAL_TOKENS);
    for (const [at, [title, { messages, kwargs }]] of Object.entries(CONVERSATIONS).entries()) {
      const render = () => template.render(messages.map(normalizeFields), kwargs);
      if (outputs[at] === null) expect(render, `${name}: ${title}`).toThrow("chat template failed");
      else expect(render(), `${name}: ${title}`).toBe(outputs[at]);
    }
  }
});
