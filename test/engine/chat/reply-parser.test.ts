import fc from "fast-check";
import { describe, expect, test } from "vitest";
import type { ParserOptions } from "../../../src/engine/chat/families.ts";
import { compileRegex, findAll } from "../../../src/engine/chat/regex.ts";
import { ReplyFormat } from "../../../src/engine/chat/reply-format.ts";
import { ReplyParser } from "../../../src/engine/chat/reply-parser.ts";
import { campaign } from "../../support/fuzz.ts";
import { joinParts, parseReply, summarize, TOOLS } from "./support.ts";

type Values = Record<string, unknown>;

interface Speller extends ParserOptions {
  think?(thought: string): string;
  answer?(text: string): string;
  /** One call. Calls follow each other with `between`. */
  call(name: string, values: Values): string;
  between?: string;
  /** Go around all of the calls. */
  section?: [open: string, close: string];
  /** Whether an answer may come before the calls. */
  mixes?: false;
}

const json = JSON.stringify;
const bare = (value: unknown) => (typeof value === "string" ? value : json(value));
const spellEach = (values: Values, spell: (key: string, value: unknown) => string, separator = "") =>
  Object.entries(values)
    .map(([key, value]) => spell(key, value))
    .join(separator);
const think = (thought: string) => `<think>\n${thought}\n</think>\n\n`;
const spellGlm = (gap: string) => (name: string, values: Values) =>
  `<tool_call>${name}${gap}${spellEach(values, (key, value) => `<arg_key>${key}</arg_key>${gap}<arg_value>${bare(value)}</arg_value>${gap}`)}</tool_call>`;

/** Written apart from the families' own descriptions. The peer tests have the replies of real templates. */
const SPELLERS: Speller[] = [
  {
    toolCallParser: "hermes",
    reasoningParser: "qwen3",
    think,
    call: (name, values) => `\n<tool_call>\n${json({ name, arguments: values })}\n</tool_call>`,
  },
  {
    toolCallParser: "qwen3_coder",
    reasoningParser: "qwen3",
    think,
    call: (name, values) =>
      `\n<tool_call>\n<function=${name}>\n${spellEach(values, (key, value) => `<parameter=${key}>\n${bare(value)}\n</parameter>\n`)}</function>\n</tool_call>`,
  },
  { toolCallParser: "glm45", reasoningParser: "glm45", think, call: spellGlm("\n"), between: "\n" },
  { toolCallParser: "glm47", reasoningParser: "glm47", think, call: spellGlm("") },
  {
    toolCallParser: "llama3_json",
    call: (name, parameters) => json({ name, parameters }),
    between: "; ",
    mixes: false,
  },
  {
    toolCallParser: "mistral",
    reasoningParser: "mistral",
    think: (thought) => `[THINK]${thought}[/THINK]`,
    call: (name, values) => `[TOOL_CALLS]${name}[ARGS]${json(values)}`,
  },
  { toolCallParser: "mistral_list", call: (name, values) => `[TOOL_CALLS] ${json([{ name, arguments: values }])}` },
  {
    toolCallParser: "openai",
    reasoningParser: "openai_gptoss",
    think: (thought) => `<|channel|>analysis<|message|>${thought}<|end|><|start|>assistant`,
    answer: (text) => `<|channel|>final<|message|>${text}`,
    call: (name, values) => `<|channel|>commentary to=functions.${name} <|constrain|>json<|message|>${json(values)}`,
    between: "<|call|><|start|>assistant",
    mixes: false,
  },
  {
    toolCallParser: "gemma4",
    reasoningParser: "gemma4",
    think: (thought) => `<|channel>thought\n${thought}\n<channel|>`,
    call: (name, values) =>
      `<|tool_call>call:${name}{${spellEach(values, (key, value) => `${key}:${typeof value === "string" ? `<|"|>${value}<|"|>` : json(value)}`, ",")}}<tool_call|>`,
  },
  {
    toolCallParser: "deepseek_v3",
    reasoningParser: "deepseek_r1",
    think,
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    call: (name, values) =>
      [`<｜tool▁call▁begin｜>function<｜tool▁sep｜>${name}`, "```json", json(values), "```<｜tool▁call▁end｜>"].join(
        "\n",
      ),
    between: "\n",
  },
  {
    toolCallParser: "deepseek_v31",
    reasoningParser: "deepseek_v3",
    think,
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    call: (name, values) => `<｜tool▁call▁begin｜>${name}<｜tool▁sep｜>${json(values)}<｜tool▁call▁end｜>`,
  },
  {
    toolCallParser: "kimi_k2",
    reasoningParser: "kimi_k2",
    think,
    section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
    call: (name, values) =>
      `<|tool_call_begin|>functions.${name}:12<|tool_call_argument_begin|>${json(values)}<|tool_call_end|>`,
  },
  {
    toolCallParser: "minimax_m2",
    reasoningParser: "minimax_m2",
    think,
    section: ["\n<minimax:tool_call>\n", "</minimax:tool_call>"],
    call: (name, values) =>
      `<invoke name="${name}">\n${spellEach(values, (key, value) => `<parameter name="${key}">${bare(value)}</parameter>\n`)}</invoke>\n`,
  },
];

function describeReply(options: ParserOptions, promptEnd = "", responseTemplate?: object) {
  const format = new ReplyFormat({ chatTemplateText: "{{ tools }}", responseTemplate }, options);
  return format.describe({ text: promptEnd, continued: undefined }, { withCalls: true, constrained: false });
}

/** Texts full of the starts of markers. */
const PIECES = ["a", "42", " ", "\n", "é😀", "<", "</", "<tool", "<|", "[", "[TOOL", "}", "{", '"', "\\", ";", "null"];
const anyText = fc.array(fc.constantFrom(...PIECES), { maxLength: 8 }).map((pieces) => pieces.join(""));
const sentence = anyText.map((text) => `So ${text}.`);
const anyCall = fc.oneof(
  fc.tuple(fc.constant("get_weather"), fc.record({ city: anyText, days: fc.integer() })),
  fc.tuple(
    fc.constant("edit"),
    fc.record({ zip: anyText, force: fc.boolean(), tags: fc.array(anyText, { maxLength: 2 }) }),
  ),
  fc.tuple(fc.constant("ping"), fc.constant({})),
);
const tokenLengths = fc.array(fc.integer({ min: 1, max: 9 }), { minLength: 1 });

const MARKER = /(<\|[\w"]+\|?>|<｜[^｜]+｜>|<\w+\|>|<\/?(?:think|tool_call)>|\[\/?[A-Z_]+\])/;

/** Splits a reply into tokens of these lengths. With `special`, each marker is a special token. */
function parseInTokens(spec, reply: string, lengths: number[], stop: string | undefined, special = false) {
  const parser = new ReplyParser({ ...spec, tools: TOOLS, maxCalls: Number.POSITIVE_INFINITY });
  const deltas = [];
  for (const [at, piece] of (special ? reply.split(MARKER) : [reply]).entries()) {
    const chars = at % 2 === 0 ? [...piece] : [];
    if (at % 2 === 1) deltas.push(parser.push("", piece));
    while (chars.length > 0)
      deltas.push(parser.push(chars.splice(0, lengths[deltas.length % lengths.length]).join("")));
  }
  return summarize(joinParts([...deltas, parser.finish("", stop)]));
}

describe.each(SPELLERS)("$toolCallParser", (speller) => {
  const spec = describeReply(speller);
  const anyMessage = fc
    .record({
      reasoning: speller.think ? fc.oneof(fc.constant(""), sentence) : fc.constant(""),
      text: fc.oneof(fc.constant(""), sentence),
      calls: fc.array(anyCall, { maxLength: 3 }),
    })
    .filter(({ text, calls }) => text !== "" || calls.length > 0)
    .map((message) => (message.text && speller.mixes === false ? { ...message, calls: [] } : message));
  const [open, close] = speller.section ?? ["", ""];
  const spell = ({ reasoning, text, calls }) =>
    (reasoning && speller.think?.(reasoning)) +
    (text && (speller.answer?.(text) ?? text)) +
    (calls.length > 0 ? open : "") +
    calls.map(([name, values]) => speller.call(name, values)).join(speller.between ?? "") +
    (calls.length > 0 ? close : "");

  test("however a reply is split, the deltas join to its message, with no marker", () => {
    const property = fc.property(anyMessage, tokenLengths, fc.boolean(), (message, lengths, special) => {
      expect(parseInTokens(spec, spell(message), lengths, "", special)).toEqual(message);
    });
    fc.assert(property, campaign(60));
  });

  test("a damaged reply is read the same way however it is split", () => {
    const damage = fc.record({ at: fc.nat(), drop: fc.nat(12), put: anyText, stop: fc.constantFrom("", undefined) });
    const property = fc.property(anyMessage, damage, tokenLengths, (message, { at, drop, put, stop }, lengths) => {
      const chars = [...spell(message)];
      const reply = chars.toSpliced(at % (chars.length + 1), drop, put).join("");
      expect(parseInTokens(spec, reply, lengths, stop)).toEqual(parseReply(spec, reply, stop));
    });
    fc.assert(property, campaign(60));
  });

  test("a call that is cut off anywhere, or malformed, comes back as text", () => {
    const whole = (open + speller.call("get_weather", { city: "Oslo", days: 2 })).trim();
    for (let length = 1; length < whole.length; length++) {
      const cut = whole.slice(0, length);
      const { text, calls } = parseReply(spec, cut, undefined);
      expect([text.trim(), calls]).toEqual([cut.trim(), []]);
    }
    const malformed = whole.replace(/"?days"?:|<parameter.*days"?>|<arg_key>days/, "days");
    expect(parseReply(spec, malformed, "")).toEqual({ text: malformed, reasoning: "", calls: [] });
  });
});

const HERMES = { toolCallParser: "hermes", reasoningParser: "qwen3" } as const;
const CODER = { toolCallParser: "qwen3_coder", reasoningParser: "qwen3" } as const;
const LLAMA = { toolCallParser: "llama3_json" } as const;
const PING = "<tool_call>\n<function=ping>\n</function>\n</tool_call>";
const coderCall = (body: string) => `<tool_call>\n<function=get_weather>\n${body}</function>\n</tool_call>`;

test.each([
  ["the prompt opens the reasoning", HERMES, "<think>\n", "Hm.\n</think>\n\nSo.", { reasoning: "Hm.", text: "So." }],
  ["the prompt closes it", HERMES, "<think>\n\n</think>\n\n", "A <think> tag.", { text: "A <think> tag." }],
  ["a plain answer keeps its whitespace", HERMES, "", "  So.\n", { text: "  So.\n" }],
  ["a call in the reasoning is a draft", CODER, "<think>", `${PING}</think>No.`, { reasoning: PING, text: "No." }],
  [
    "unless the reasoning is never closed",
    CODER,
    "<think>",
    `Hm.\n${PING}`,
    { reasoning: "Hm.", calls: [["ping", {}]] },
  ],
  [
    "a closing marker in a JSON string",
    HERMES,
    "",
    '<tool_call>{"name": "edit", "arguments": {"code": "</tool_call>"}}</tool_call>',
    { calls: [["edit", { code: "</tool_call>" }]] },
  ],
  [
    "a closing tag in a bare string",
    CODER,
    "",
    coderCall("<parameter=city>\n  a</parameter>b\n\n</parameter>\n"),
    { calls: [["get_weather", { city: "  a</parameter>b\n" }]] },
  ],
  [
    "a closing marker in a bare string",
    { toolCallParser: "glm47" } as const,
    "",
    "<tool_call>edit<arg_key>code</arg_key><arg_value></tool_call></arg_value></tool_call>",
    { calls: [["edit", { code: "</tool_call>" }]] },
  ],
  [
    "a call's closing tags in a bare string",
    CODER,
    "",
    coderCall("<parameter=city>\n</function></tool_call>\n</parameter>\n"),
    { calls: [["get_weather", { city: "</function></tool_call>" }]] },
  ],
  [
    "a parameter that is not closed",
    CODER,
    "",
    coderCall("<parameter=city>\n12\n<parameter=days>\n12\n</parameter>\n"),
    { calls: [["get_weather", { city: "12", days: 12 }]] },
  ],
  ["a stop before the closing marker", HERMES, "", '<tool_call>{"name": "ping"}', { calls: [["ping", {}]] }],
  [
    "a marked call after text",
    LLAMA,
    "",
    'Sure.<|python_tag|>{"name": "ping", "parameters": {}}',
    { text: "Sure.", calls: [["ping", {}]] },
  ],
])("%s", (_, options, promptEnd, reply, expected) => {
  expect(parseReply(describeReply(options, promptEnd), reply, "")).toEqual({
    text: "",
    reasoning: "",
    calls: [],
    ...expected,
  });
});

test.each(['{"name": "Ann", "parameters": {}}', 'Write x; {"name": "ping", "parameters": {}}'])(
  "with no marker, %s is an answer",
  (text) => expect(parseReply(describeReply(LLAMA), text, "")).toEqual({ text, reasoning: "", calls: [] }),
);

test("a 64-bit number keeps its digits", () => {
  const parser = new ReplyParser({ ...describeReply(HERMES), tools: TOOLS, maxCalls: 1 });
  const { toolCalls } = parser.push('<tool_call>{"name": "ping", "arguments": {"id": 9007199254740993}}</tool_call>');
  expect(toolCalls?.[0].function.arguments).toBe('{"id":9007199254740993}');
});

test("text is given out as soon as it cannot be a marker", () => {
  const parser = new ReplyParser({ ...describeReply(HERMES), tools: TOOLS, maxCalls: 1 });
  expect(["<think>", "Hm", "</think>", "a <", "b"].map((text) => parser.push(text))).toEqual([
    { text: "" },
    { text: "", reasoning: "Hm" },
    { text: "" },
    { text: "a" },
    { text: " <b" },
  ]);
});

describe("a checkpoint's response template", () => {
  const fields = {
    thinking: { open: "((", close: "))" },
    tool_calls: {
      open_pattern: "@(?P<name>\\w+)\\n",
      close: "@end",
      content: "kv-lines",
      transform: { name: "{name}", arguments: "{content}" },
    },
    content: {},
  };

  test("is followed from the prompt's last anchor", () => {
    const spec = describeReply({}, "Bot: Hi. Bot: ((", { start_anchor: "Bot:", fields });
    expect(parseReply(spec, "Hm.)) Wait. @get_weather\ncity: 7\ndays: 7\n@end", "")).toEqual({
      reasoning: "Hm.",
      text: "Wait.",
      calls: [["get_weather", { city: "7", days: 7 }]],
    });
  });

  test.each([
    [{ fields }, "no start_anchor"],
    [{ start_anchor: "a", fields, version: 2 }, "version 2"],
    [{ start_anchor: "a", fields: { content: { trim: true } } }, "unknown key trim"],
    [{ start_anchor_pattern: "(?<=a)b", fields }, "start_anchor_pattern cannot be used"],
  ])("that cannot be followed gives a notice, and the chat template decides", (responseTemplate, cause) => {
    const notices: string[] = [];
    const format = new ReplyFormat({ chatTemplateText: "</think>", responseTemplate }, {}, (text) =>
      notices.push(text),
    );
    expect(notices).toEqual([expect.stringContaining(cause)]);
    expect(format.reasoning?.open).toBe("<think>");
  });
});

test("regular expressions match what JavaScript's do", () => {
  const atom = fc.constantFrom("a", "b", ".", "\\s", "\\w", "[^a]", "(?:a|ab)", "(?:b+a)");
  const quantified = fc.tuple(atom, fc.constantFrom("", "", "*", "+", "?", "*?", "+?", "{2}", "{1,2}?"));
  const term = fc.oneof(
    { arbitrary: quantified.map((parts) => parts.join("")), weight: 4 },
    fc.constantFrom("(?=a)", "(?!.*?b)", "\\b", "^", "|"),
  );
  const source = fc.array(term, { minLength: 1, maxLength: 5 }).map((terms) => terms.join(""));
  const property = fc.property(source, fc.array(fc.constantFrom(..."aab \n")), (source, chars) => {
    const expected = [...chars.join("").matchAll(new RegExp(source, "gs"))].filter(([text]) => text !== "");
    expect(findAll(compileRegex(source), chars).map(({ start, end }) => [start, end])).toEqual(
      expected.map(({ index, 0: text }) => [index, index + text.length]),
    );
  });
  fc.assert(property, campaign(500));
});

test.each([
  ["#/$defs/Count", { $defs: { Count: { type: "string" } } }],
  ["#/$defs/List%5Bstr%5D", { $defs: { "List[str]": { type: "string" } } }],
  ["#/$defs/a~1b", { $defs: { "a/b": { type: "string" } } }],
  ["#/$defs/Zip/anyOf/0", { $defs: { Zip: { anyOf: [{ type: "string" }, { type: "null" }] } } }],
])("a bare argument takes its type through the reference %s", ($ref, definitions) => {
  const parameters = { ...definitions, properties: { zip: { $ref } } };
  const tools = [{ type: "function" as const, function: { name: "get_weather", parameters } }];
  const { calls } = parseReply(
    { ...describeReply(CODER), tools },
    coderCall("<parameter=zip>\n90210\n</parameter>\n"),
    "",
  );
  expect(calls).toEqual([["get_weather", { zip: "90210" }]]);
});
