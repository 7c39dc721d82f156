import { cpSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, describe, expect, test } from "vitest";
import { tokenizerFixture } from "../support/tiny-model.ts";
import { CHAT, tinyServer, user } from "./support.ts";

// This template prints what it is given.
const folder = mkdtempSync(join(tmpdir(), "llmbench-template-"));
cpSync(tokenizerFixture("llama3"), folder, { recursive: true });
writeFileSync(join(folder, "chat_template.jinja"), "{{ [messages, tools, documents] | tojson }}");
const server = await tinyServer({}, { tokenizer: folder });
afterAll(() => server.close().then(() => rmSync(folder, { recursive: true })));

describe.each([CHAT, "/tokenize"])("the template behind %s", (path) => {
  const post = async (route, body) => (await server.post(route, body)).json();
  async function render(body) {
    const { prompt_token_ids, tokens } = await post(path, { ...body, max_tokens: 1, return_token_ids: true });
    const [messages, tools, documents] = JSON.parse(
      (await post("/detokenize", { tokens: tokens ?? prompt_token_ids })).prompt,
    );
    return { messages, tools, documents };
  }

  test("gets every field, reasoning under all of its names, and no empty field of an SDK", async () => {
    const [ann, reply] = [
      { role: "user", name: "ann", content: "Hi", prefix: true, metadata: { weight: 0 } },
      { role: "assistant", content: "Hello" },
    ];
    const empty = { name: null, refusal: null, annotations: [], tool_calls: [], function_call: null };
    const { messages } = await render({
      messages: [
        ann,
        { ...reply, reasoning: "", reasoning_content: "a" },
        { ...reply, reasoning: "b", reasoning_content: "" },
        { ...reply, ...empty, thinking: "c" },
      ],
    });
    expect(Object.keys(messages[3]).filter((key) => key in empty)).toEqual([]);
    expect(messages).toMatchObject([
      ann,
      { ...reply, reasoning: "a", reasoning_content: "a" },
      { ...reply, reasoning: "b", reasoning_content: "b" },
      { ...reply, thinking: "c" },
    ]);
  });

  test("gets the tools and documents of chat_template_kwargs", async () => {
    const chat_template_kwargs = {
      tools: [{ type: "function", function: { name: "add" } }],
      documents: [{ text: "a" }],
    };
    expect(await render({ messages: user("Hi"), chat_template_kwargs })).toMatchObject(chat_template_kwargs);
    expect(await render({ messages: user("Hi") })).toMatchObject({ tools: null, documents: null });
  });

  test.each([
    ["messages[0].name", { messages: [{ role: "user", content: "Hi", name: 1 }] }],
    ["messages[0].reasoning_content", { messages: [{ role: "assistant", content: "Hi", reasoning_content: [] }] }],
    ["chat_template", { messages: user("Hi"), chat_template_kwargs: { chat_template: "x" } }],
  ])("would ignore this %s, so it is refused", async (param, body) => {
    expect(await post(path, body)).toMatchObject({ error: { code: 400, param } });
  });
});
