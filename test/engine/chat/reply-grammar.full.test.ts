import { describe, expect, test } from "vitest";
import { type ParserOptions, TOOL_FAMILIES } from "../../../src/engine/chat/families.ts";
import { ReplyFormat } from "../../../src/engine/chat/reply-format.ts";
import { TokenReplyParser } from "../../../src/engine/chat/reply-parser.ts";
import { planReply } from "../../../src/engine/chat/reply-plan.ts";
import { prepareChat } from "../../../src/engine/chat/request.ts";
import { Detokenizer } from "../../../src/engine/text/detokenizer.ts";
import { uniformAt } from "../../../src/random.ts";
import { campaign } from "../../support/fuzz.ts";
import { findViolation } from "../sampling/schemas.ts";
import { compileFormat, createVocabulary, EOS, isAllowed } from "../sampling/support.ts";
import { defineTool, summarize } from "./support.ts";

const TOOLS = [
  defineTool(
    "book",
    {
      note: { type: "string" },
      title: { type: "string", minLength: 3 },
      city: { type: "string", minLength: 2, maxLength: 60 },
      code: { enum: ["1", "true"] },
      seats: { type: ["integer", "null"], minimum: 1, maximum: 9 },
      tags: { type: "array", items: { type: "boolean" }, maxItems: 2 },
    },
    { strict: true },
  ),
  { type: "function", function: { name: "ping", strict: true } } as const,
];
const LOOSE_TOOLS = TOOLS.map((tool) => ({ ...tool, function: { ...tool.function, strict: false } }));
const ANSWER = { type: "object", properties: { name: { enum: ["Ann", "<tool_call>"] } }, required: ["name"] };
const MESSAGES = [{ role: "user", content: "Hi" }];

function expectValid(calls) {
  for (const [name, values] of calls) {
    const { parameters = { const: {} } } = TOOLS.find((tool) => tool.function.name === name)?.function ?? expect.fail();
    expect(findViolation(parameters, JSON.stringify(values))).toBeUndefined();
  }
}

const SPECIALS = [
  ...["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
  ...["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call>", "<tool_call|>", "<|channel>"],
  ...["<channel|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"],
];
const WORDS = [
  "\n</parameter>\n",
  "</parameter>\n</function>\n",
  "\n<parameter=seats>\n",
  ">\n",
  '"',
  "}",
  "]",
  '{"name',
];
const vocabulary = createVocabulary([...SPECIALS.map(() => ""), ...WORDS].map((word) => Buffer.from(word)));
const FIRST_SPECIAL = vocabulary.vocabSize - WORDS.length - SPECIALS.length;
for (const [at, text] of SPECIALS.entries()) vocabulary.specialTokens.set(FIRST_SPECIAL + at, text);

/** Samples replies at random among the tokens that the grammar allows, with a taste for markers so that they end. */
function sampleReplies(options: ParserOptions, settings: object, answer?: object, promptEnd = "") {
  const replyFormat = new ReplyFormat({ chatTemplateText: "", responseTemplate: null }, options);
  const chat = prepareChat(MESSAGES, settings, replyFormat);
  const prompt = Int32Array.from(Buffer.from(promptEnd));
  const { format, reply } = planReply(chat, prompt, vocabulary, answer && { type: "json_schema", json_schema: answer });
  const start = compileFormat(format, vocabulary);
  const { seed, numRuns } = campaign(60);
  return Array.from({ length: numRuns }, (_, run) => {
    const constraint = start();
    const detokenizer = new Detokenizer(vocabulary.vocabulary, { stop: [], continuesText: true, isParsed: true });
    const parser = new TokenReplyParser(reply, vocabulary, [EOS]);
    for (let step = 0; !constraint.isComplete; step += 2) {
      if (constraint.error || step > 20_000)
        expect.fail(`${constraint.error ?? "No end"}: ${JSON.stringify(parser.whole)}`);
      const allowed = [...vocabulary.tokens.keys()].filter((id) => isAllowed(constraint, id));
      const markers = allowed.filter((id) => id >= EOS);
      const pool = markers.length > 0 && uniformAt(seed + run, step) < 0.4 ? markers : allowed;
      const id = pool[Math.floor(uniformAt(seed + run, step + 1) * pool.length)];
      if (id === EOS) break;
      parser.add(id, detokenizer.push(id, true).text);
      constraint.accept(id);
    }
    constraint.free();
    parser.finish(detokenizer.finish(), true);
    return summarize(parser.whole);
  });
}

const REASONING = { openai: "openai_gptoss", gemma4: "gemma4", mistral: "mistral", llama3_json: "none" };

describe.each([...Object.keys(TOOL_FAMILIES), "none"])("what the grammar of %s allows is parsed as meant", (name) => {
  const options = { toolCallParser: name, reasoningParser: REASONING[name] ?? "qwen3" } as ParserOptions;

  test("required calls are valid, and come with no text", () => {
    for (const { text, calls } of sampleReplies(options, { tools: LOOSE_TOOLS, toolChoice: "required" })) {
      expect([text, calls.length > 0]).toEqual(["", true]);
      expectValid(calls);
    }
  });

  test.skipIf(name === "none")("under auto, strict calls are valid, and no marker is left in the text", () => {
    const replies = sampleReplies(options, { tools: TOOLS });
    expectValid(replies.flatMap(({ calls }) => calls));
    expect(replies.some(({ calls }) => calls.length > 0)).toBe(true);
    expect(replies.filter(({ text }) => SPECIALS.some((marker) => text.includes(marker)))).toEqual([]);
  });

  test.skipIf(name === "none")("with a schema and no parallel calls, a reply is one call or a valid answer", () => {
    for (const { text, calls } of sampleReplies(options, { tools: LOOSE_TOOLS, parallelToolCalls: false }, ANSWER)) {
      if (calls.length === 0) expect(findViolation(ANSWER, text)).toBeUndefined();
      else expect([text, calls.length]).toEqual(["", 1]);
    }
  });
});

test.each([
  ["qwen3", ""],
  ["qwen3", "<think>\n"],
  ["gemma4", ""],
  ["mistral", ""],
  ["openai_gptoss", "<|end|><|start|>assistant"],
] as const)("a schema binds the answer, and not the thinking of %s after %j", (reasoningParser, promptEnd) => {
  const replies = sampleReplies({ reasoningParser }, {}, ANSWER, promptEnd);
  for (const { text } of replies) expect(findViolation(ANSWER, text)).toBeUndefined();
  expect(replies.some(({ reasoning }) => reasoning !== "")).toBe(true);
});
