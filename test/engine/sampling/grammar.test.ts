import fc from "fast-check";
import { describe, expect, test } from "vitest";
import type { Format } from "../../../src/engine/sampling/format.ts";
import { seededRandom } from "../../../src/random.ts";
import { findViolation, SCHEMAS } from "./schemas.ts";
import { CALL, compileFormat, createAcceptor, createVocabulary, EOS, isAllowed, TOOL } from "./support.ts";

const schema = (json_schema): Format => ({ type: "json_schema", json_schema });
const regex = (pattern: string): Format => ({ type: "regex", pattern });
const gbnf = (grammar: string): Format => ({ type: "grammar", grammar });
const sample = <Value>(arbitrary: fc.Arbitrary<Value>, numRuns: number) => fc.sample(arbitrary, { seed: 1, numRuns });

test.each([
  "a*b?é+",
  "(ab|a|😀){2,3}",
  "[^a]\\d|\\s\\W",
  "^(?:a|b1)*$",
  "[à-ÿ中]{0,2}.",
  "\\p{L}\\P{L}",
  "(a?){2}(b*)*",
  "a{17,}|b{2,18}",
  "[\\x01a1]+",
  "(?!ab|1$)(?=.*[bé]).+",
  "((?!ab)[ab😀]?)*",
  "((?=.*1)[^b])*1|(^a|b$|é)+",
  "(?!(?=a).b)\\w*",
])("the regular expression %s accepts what JavaScript's does", (pattern) => {
  const accepts = createAcceptor(regex(pattern));
  const expected = new RegExp(`^(?:${pattern})$`, "u");
  const texts = sample(fc.string({ unit: fc.constantFrom(..."aab1 \né中😀"), maxLength: 3 }), 300);
  texts.push(...[16, 17, 18, 19].flatMap((length) => ["a".repeat(length), "b".repeat(length)]));
  expect(texts.filter((text) => accepts(text))).toEqual(texts.filter((text) => expected.test(text)));
  expect(texts.some((text) => accepts(text))).toBe(true);
});

test.each([
  { allOf: [{ pattern: "^a" }, { pattern: "b1?$" }] },
  { pattern: "^(a+ ?)+$", minLength: 2, maxLength: 4 },
  { pattern: "a.?b", minLength: 4 },
  { pattern: '^(?!.*\\.\\.)[^b]*"' },
  { pattern: "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$" },
  { pattern: "1", format: "hostname", maxLength: 3 },
])("strings under %j are accepted just when Ajv accepts them", (keywords) => {
  const accepts = createAcceptor(schema(keywords));
  const values = sample(fc.string({ unit: fc.constantFrom(...'aab1. "é'), maxLength: 5 }), 400);
  // A host name is generated only in its usual spelling.
  const texts = values
    .filter((value) => !keywords.format || !value.includes("."))
    .map((value) => JSON.stringify(value));
  const valid = texts.filter((text) => !findViolation(keywords, text));
  expect(texts.filter((text) => accepts(text))).toEqual(valid);
  expect(valid.length).toBeGreaterThan(0);
});

test.each([
  [{ type: "choice", choices: ["abb", "aaa", "aba", "cba"] }, "abb|aaa|aba|cba"],
  [gbnf('root ::= ([a-b] "b" | "b" | "d" [ac]) "c" [ac] | [a-b] | "ac" | "bcd"'), "([ab]b|b|d[ac])c[ac]|[ab]|ac|bcd"],
  [gbnf('root ::= [a]* "ab" | [ac]* "d"+ | "a" [b]{2,200}'), "a*ab|[ac]*d+|ab{2,200}"],
] as [Format, string][])("alternatives that start alike are not mixed: %j", (format, pattern) => {
  const accepts = createAcceptor(format);
  const texts = [""];
  for (const text of texts) if (text.length < 4) texts.push(...[..."abcd"].map((char) => text + char));
  expect(texts.filter((text) => accepts(text))).toEqual(texts.filter((text) => RegExp(`^(${pattern})$`).test(text)));
});

test("a class of many ranges has none of their neighbours", () => {
  const accepts = createAcceptor(regex("\\p{Lu}"));
  const chars = Array.from({ length: 256 }, (_, low) => String.fromCodePoint(0x1f00 + low));
  expect(chars.filter((char) => accepts(char))).toEqual(chars.filter((char) => /\p{Lu}/u.test(char)));
});

test("only valid UTF-8 can be generated", () => {
  const accepts = createAcceptor(schema({ type: "string" }));
  expect(accepts('"', 0xed, 0x9f, 0xbf, 0xf4, 0x8f, 0xbf, 0xbf, '"')).toBe(true);
  for (const bytes of [[0x80], [0xc3], [0xc0, 0x80], [0xed, 0xa0, 0x80], [0xf4, 0x90, 0x80, 0x80], [0xff]]) {
    expect(accepts('"', ...bytes, '"')).toBe(false);
  }
});

test("any JSON value is accepted, compact or indented, and whitespace is bounded", () => {
  const accepts = createAcceptor(schema(true));
  // Numbers have a limited count of digits.
  const values = sample(fc.jsonValue({ maxDepth: 3, stringUnit: "binary" }), 60).filter(
    (value) => !/\d{18}|e[+-]\d{3}/.test(JSON.stringify(value)),
  );
  expect(values.length).toBeGreaterThan(20);
  for (const indent of [0, 4, "\t"])
    expect(values.filter((value) => !accepts(JSON.stringify(value, null, indent)))).toEqual([]);
  for (const padded of [" 1", "1 ", "[  1]", "[\n\n1]", `[\n${" ".repeat(32)}1]`, "1".repeat(19)])
    expect(accepts(padded)).toBe(false);
});

test.each([
  { type: "integer", minimum: -17, maximum: 1203 },
  { type: "integer", exclusiveMinimum: 9.5 },
  { type: "number", exclusiveMinimum: -2.5, maximum: 10.25 },
  { type: "number", minimum: 0.1, exclusiveMaximum: 1 },
  { type: "integer", multipleOf: 3 },
  { type: "integer", multipleOf: 2.5, minimum: -17 },
  { type: "number", multipleOf: 0.25, exclusiveMinimum: -2.5, maximum: 1203 },
])("numbers under %j are accepted just when Ajv accepts them", (bounds) => {
  const accepts = createAcceptor(schema(bounds));
  const edges = [-18, -17, -2.5, -2.499, 0, 0.099, 0.1, 0.999, 1, 9, 10, 10.25, 10.251, 1203, 1204];
  const texts = [...edges, ...sample(fc.integer({ min: -2000, max: 2000 }), 100).flatMap((n) => [n, n / 100])].map(
    String,
  );
  expect(texts.filter((text) => accepts(text))).toEqual(texts.filter((text) => !findViolation(bounds, text)));
});

test("a decimal multiple is exact, and has no more digits than a double keeps", () => {
  const accepts = createAcceptor(schema({ multipleOf: 0.01 }));
  const texts = ["0.07", "-19.9", "3", "9999999999999.99", "0.071", "1e-3", "10000000000000.01"];
  expect(texts.filter((text) => accepts(text))).toEqual(texts.slice(0, 4));
});

test.each([
  ...[5, 9, 38, 42, 45, 60].map((index) => schema(SCHEMAS[index])),
  gbnf('root ::= item ("," item){1,140}\nitem ::= [a-zé]+ | "(" root ")" | [^a-z(),]{2}'),
  {
    type: "triggered_tags",
    triggers: ["<a"],
    tags: [{ type: "tag", begin: "<ab>", content: schema(true), end: "</a>" }],
  },
] as Format[])("a token is allowed just when its bytes are, one by one: format %#", (format) => {
  const pieces = [...'ab1 ",:{}[]()<>\\\né😀', '":', "null", "</a>"].map((text) => Buffer.from(text));
  pieces.push(Buffer.from([0xc3]), Buffer.from([0xa9]));
  const words = sample(fc.array(fc.constantFrom(...pieces), { minLength: 2, maxLength: 4 }), 150).map((parts) =>
    Buffer.concat(parts),
  );
  const vocabulary = createVocabulary([...words, Buffer.from("<ab>")]);
  const [start, startBytes] = [compileFormat(format, vocabulary), compileFormat(format)];
  const random = seededRandom(1);
  const constraint = start();
  const output: number[] = [];
  const fitsAsBytes = (token: Buffer) => {
    const other = startBytes();
    const fits = [...output, ...token].every((byte) => isAllowed(other, byte) && !void other.accept(byte));
    other.free();
    return fits;
  };
  const ids = [...vocabulary.tokens.keys()].filter((id) => id > TOOL);
  for (let step = 0; step < 10 && !constraint.isComplete; step++) {
    const allowedWords = ids.filter((id) => isAllowed(constraint, id));
    expect(allowedWords).toEqual(ids.filter((id) => fitsAsBytes(vocabulary.tokens[id])));
    const options =
      allowedWords.length > 0 ? allowedWords : [...Array(256).keys()].filter((id) => isAllowed(constraint, id));
    const id = options[step === 0 ? options.length - 1 : Math.floor(random() * options.length)];
    constraint.accept(id);
    output.push(...vocabulary.tokens[id]);
  }
});

describe("markers", () => {
  const integer = schema({ type: "integer" });

  test("a special token's text stands for that token", () => {
    const accepts = createAcceptor({ type: "tag", begin: "[TOOL]f", content: integer, end: ";" });
    expect([accepts(TOOL, "f12;"), accepts("[TOOL]f12;"), accepts(CALL, "f12;")]).toEqual([true, false, false]);
  });

  test("a stop token is allowed where a marker names it, and where the output may end", () => {
    const start = compileFormat({ type: "tag", begin: "", content: integer, end: "<|call|>" }, undefined, [EOS, CALL]);
    const constraint = start();
    expect(isAllowed(constraint, CALL)).toBe(false);
    constraint.accept("1".charCodeAt(0));
    expect([isAllowed(constraint, CALL), isAllowed(constraint, EOS)]).toEqual([true, false]);
  });

  test("free text runs up to its tag's end, and a trigger must be completed", () => {
    const call = { type: "tag", begin: "<call>", content: integer, end: "</call>" } as const;
    const accepts = createAcceptor({
      type: "sequence",
      elements: [
        { type: "tag", begin: "", content: { type: "any_text" }, end: "</think>" },
        { type: "triggered_tags", triggers: ["<call"], tags: [call] },
      ],
    });
    expect(accepts("é <call x <</think>so <<call>1</call> and <call>2</call>")).toBe(true);
    expect([accepts("hm"), accepts("</think><call>x</call>"), accepts("</think><call")]).toEqual([false, false, false]);
  });
});

test.each([
  ...["not", "if", "uniqueItems", "contains", "patternProperties", "dependentRequired"].map((keyword) => [
    schema({ properties: { a: { [keyword]: true } } }),
    `at #/properties/a, the keyword ${keyword} cannot be enforced`,
  ]),
  [schema({ oneOf: [{ type: "number" }, { type: "integer" }] }), "the keyword oneOf cannot be enforced"],
  [schema({ type: "string", format: "json-pointer" }), 'the keyword format cannot be enforced as "json-pointer"'],
  [schema({ format: "iri", pattern: "a" }), 'the keyword format cannot be enforced as "iri"'],
  [schema({ format: "jwt" }), 'the keyword format cannot be enforced as "jwt"'],
  [schema({ format: "date", pattern: "x" }), "no text that can be generated matches"],
  [schema({ pattern: "(?=a)[ab]*a[ab]{12}$" }), "too complex"],
  [schema({ multipleOf: 9973 }), "the keyword multipleOf cannot be enforced as 9973"],
  [schema({ propertyNames: { enum: ["a"] }, required: ["b"] }), "the keyword propertyNames cannot be enforced"],
  [schema({ type: "str" }), "the keyword type cannot be 'str'"],
  [schema({ type: "integer", minimum: 0.2, maximum: 0.8 }), "no value can match"],
  [schema({ $ref: "other.json" }), "must point into this schema"],
  [schema({ $ref: "#" }), "leads in a circle"],
  [schema({ type: "object", properties: { a: { $ref: "#" } }, required: ["a"] }), "no output can match"],
  [regex("(a"), "invalid regular expression"],
  [regex("(a)\\1"), "\\1 is not supported"],
  [regex("(?<=b)a"), "(?<=b) is not supported"],
  [gbnf("start: NUMBER"), "Lark is not supported"],
  [gbnf("root ::= missing"), '"missing" is not defined'],
  [gbnf('root ::= "a" root'), "no output can match"],
] as [Format, string][])("%j is refused", (format, message) => {
  expect(() => compileFormat(format)).toThrow(message);
});
