import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { appendParts, ReplyParser, type ReplySpec } from "../../../src/engine/chat/reply-parser.ts";
import type { ReplyParts, Tool } from "../../../src/engine/chat/types.ts";
import { openTokenizer } from "../../../src/engine/text/tokenizer.ts";
import { tokenizerFixture } from "../../support/tiny-model.ts";
import { scriptedEngine } from "../scripted-engine.ts";

export const defineTool = (name: string, properties: object, more = {}): Tool => ({
  type: "function",
  function: {
    name,
    description: "Does it.",
    parameters: { type: "object", properties, required: Object.keys(properties), additionalProperties: false },
    ...more,
  },
});

const typed = (type: string, more = {}) => ({ type, description: "A value", ...more });

export const TOOLS = [
  defineTool("get_weather", { city: typed("string"), days: typed("integer") }),
  defineTool("edit", {
    code: typed("string"),
    force: typed("boolean"),
    ratio: typed("number"),
    tags: typed("array", { items: { type: "string" } }),
    where: typed("object", { properties: { line: { type: "integer" } } }),
    zip: typed("string"),
  }),
  defineTool("ping", {}),
];

/** A reply without its random ids. */
export const summarize = ({ text, reasoning = "", toolCalls = [] }: ReplyParts) => ({
  text,
  reasoning,
  calls: toolCalls.map((call) => [call.function.name, JSON.parse(call.function.arguments)]),
});

export function joinParts(deltas: ReplyParts[]): ReplyParts {
  const whole = { text: "" };
  for (const delta of deltas) appendParts(whole, delta);
  return whole;
}

/** `stop` is the stop token's text, or undefined if the reply was cut off. */
export function parseReply(
  spec: Pick<ReplySpec, "fields" | "prefix"> & Partial<ReplySpec>,
  reply: string,
  stop: string | undefined,
) {
  const parser = new ReplyParser({ tools: TOOLS, maxCalls: Number.POSITIVE_INFINITY, ...spec });
  return summarize(joinParts([parser.push(reply), parser.finish("", stop)]));
}

/** Hermes calls, with reasoning that the prompt opens or closes if `enable_thinking` is given. */
export const HERMES_TEMPLATE = `
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}
{%- if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}
{%- for call in turn.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ "\\n" }}
{%- if enable_thinking is defined %}<think>{{ "" if enable_thinking else "</think>" }}{% endif %}{% endif %}`;

/** A folder with a small byte-level tokenizer of 500 tokens, of which the last are the special tokens `markers`. */
export function writeTokenizer(config: object, markers: string[]): string {
  const folder = mkdtempSync(join(tmpdir(), "llmbench-chat-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const tokenizer = JSON.parse(readFileSync(join(tokenizerFixture("qwen2"), "tokenizer.json"), "utf8"));
  const special = ["<|im_start|>", "<|im_end|>", ...markers];
  const { model, added_tokens } = tokenizer;
  const size = 500 - special.length;
  model.vocab = Object.fromEntries(Object.entries<number>(model.vocab).filter(([, id]) => id < size));
  model.merges = model.merges.filter((pair) => pair.join("") in model.vocab);
  tokenizer.added_tokens = special.map((content, at) => ({ ...added_tokens[0], id: size + at, content }));
  writeFileSync(join(folder, "tokenizer.json"), JSON.stringify(tokenizer));
  writeFileSync(join(folder, "tokenizer_config.json"), JSON.stringify({ eos_token: "<|im_end|>", ...config }));
  return folder;
}

const QUOTE = "<|quote|>";

/** Text for a prompt, which makes `recitingEngine` give this reply. */
export const quote = (reply: string) => QUOTE + reply + QUOTE;

export async function recitingEngine(config: object = { chat_template: HERMES_TEMPLATE }) {
  const tokenizer = await openTokenizer(writeTokenizer(config, ["<think>", "</think>", QUOTE]));
  onTestFinished(() => tokenizer.close());
  const eosTokenIds = [tokenizer.eosTokenId as number];
  return (await scriptedEngine({ tokenizer, quoteId: tokenizer.vocabSize - 1, eosTokenIds })).engine;
}
