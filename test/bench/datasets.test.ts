import { existsSync } from "node:fs";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { openDataset } from "../../src/bench/datasets/dataset.ts";
import { indexFile } from "../../src/bench/datasets/file.ts";
import type { PromptFile } from "../../src/bench/datasets/prompt-file.ts";
import { InputError } from "../../src/errors.ts";
import { packagePath } from "../../src/paths.ts";
import { contentOf } from "./dataset-support.ts";
import { conversation, jsonLines, scratchFile, scratchFolder } from "./support.ts";

const indexPrompts = (path: string) => indexFile(path) as Promise<PromptFile>;

async function exchangesIn(content: string) {
  return (await contentOf(scratchFile(content))).conversations.map(({ turns }) => turns[0]);
}

async function refusal(source: string): Promise<string> {
  const error = await openDataset(source).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(InputError);
  return error.message;
}

describe("ways of saving a file", () => {
  const exchanges = [
    { prompt: 'brackets }] and "quotes" {[', answer: "ends in a backslash \\" },
    { prompt: "你好 🙂", answer: "two\nlines" },
  ];
  const records = exchanges.map(({ prompt, answer }) => conversation(prompt, answer));

  test.each([
    ["a list on one line", JSON.stringify(records)],
    ["a pretty list with CRLF and a BOM", `\ufeff${JSON.stringify(records, null, "\t").replaceAll("\n", "\r\n")}\r\n`],
    ["lines, in a file named .json", jsonLines(records)],
    ["lines with a BOM, CRLF and blank lines", `\ufeff\r\n${jsonLines(records, "\r\n \r\n")}\r\n\r\n`],
    ["pretty objects in a row", records.map((each) => JSON.stringify(each, null, 2)).join("\n")],
  ])("%s", async (_, content) => {
    expect(await exchangesIn(content)).toEqual(exchanges);
  });

  test("any text survives, wherever the read window cuts it", async () => {
    const text = fc.string({ unit: fc.constantFrom(...'\\"{}[],\n é🙂a'), maxLength: 40 });
    const texts = fc.sample(text, { seed: 1, numRuns: 400 });
    // Up to 14 kB a record, and one that is larger than the window.
    const many = texts.map((each, index) => ({ prompt: `p${each.repeat(index)}`, answer: `a${each}` }));
    many.push({ prompt: '\\"'.repeat(700_000), answer: "last" });
    const content = many.map(({ prompt, answer }) => conversation(prompt, answer));
    expect(await exchangesIn(JSON.stringify(content))).toEqual(many);
    expect(await exchangesIn(jsonLines(content))).toEqual(many);
  });
});

describe("the first exchange", () => {
  const turns = (...pairs: [string, unknown][]) => ({ conversations: pairs.map(([from, value]) => ({ from, value })) });

  test.each([
    ["a long conversation", turns(["human", "q"], ["gpt", "a"], ["human", "q2"], ["gpt", "a2"])],
    ["a system turn first", turns(["system", "be brief"], ["human", "q"], ["gpt", "a"])],
    ["other names and cases", turns(["User", "q"], ["ASSISTANT", "a"])],
    ["unknown names", turns(["Alice", "q"], ["Bob", "a"])],
    ["role and content", { conversations: ["user", "assistant"].map((role, at) => ({ role, content: "qa"[at] })) }],
  ])("is found with %s", async (_, record) => {
    expect(await exchangesIn(JSON.stringify([record]))).toEqual([{ prompt: "q", answer: "a" }]);
  });

  test("is missing for a counted reason", async () => {
    const records = [
      conversation("q", "a"),
      null,
      "text",
      { id: 1 },
      turns(),
      turns(["GPT", "a"], ["human", "q"], ["gpt", "a"]),
      turns(["human", "q"]),
      turns(["system", "s"], ["human", "q"]),
      turns(["human", "q"], ["human", "again"], ["gpt", "a"]),
      turns(["human", null], ["gpt", "a"]),
      conversation(" \n", "a"),
      conversation("q", ""),
    ];
    const file = await indexPrompts(scratchFile(JSON.stringify(records)));
    expect([file.records, file.prompts.length]).toEqual([12, 1]);
    expect(file.skipped).toEqual({
      "no-conversation": 4,
      "answer-first": 1,
      "no-answer": 3,
      "not-text": 1,
      "empty-prompt": 1,
      "empty-answer": 1,
    });
  });
});

describe("a bad dataset is refused with its cause", () => {
  const good = JSON.stringify(conversation("q", "a"));

  test.each([
    ["a bad value", `${good}\n{"id": nope}\n`, "record 2, at line 2, column 8: invalid symbol"],
    ["a lost brace", `${good}\n{"id": 1\n${good}\n`, "record 2, at line 3, column 1: comma expected"],
    ["a lost quote", `${good}\n{"id": "x}\n${good}\n`, "record 2, at line 2, column 8: unexpected end of string"],
    ["a lost comma", `[\n${good}\n  ${good}]`, "record 2, at line 3, column 3: comma expected"],
    ["a trailing comma", `[${good},\n]`, "record 2, at line 2, column 1: remove the comma"],
    ["a stray brace", `${good}\n}`, "record 2, at line 2, column 1: value expected"],
    ["a cut inside a string", `[${good},\n{"id": "a } b`, "record 2, at line 2, column 14: the file ends too soon"],
    ["a cut between records", `[${good}\n`, "line 2, column 1: the file ends too soon"],
    ["two lists", `[${good}]\n[${good}]`, "line 2, column 1: text after the closing ]"],
    [
      "Latin-1",
      Buffer.from(`${good}\n{"id": "café"}`, "latin1"),
      "record 2, at line 2, column 1: the record is not UTF-8",
    ],
    ["no bytes", "", "is empty"],
    ["no records", "[ ]", "holds no records"],
    ["a CSV", "act,prompt\n", "is not JSON or JSON Lines"],
    ["a Git LFS pointer", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"],
    ["another layout", '[{"title": "q", "body": "a"}]', 'the first has the keys "title", "body"'],
    ["one huge object", `{"data": [${`${good},`.repeat(250_000)}${good}]}`, "with no object around them"],
  ])("%s", async (_, content, message) => {
    expect(await refusal(scratchFile(content))).toContain(message);
  });

  test("no file", async () => {
    expect(await refusal(`${scratchFolder()}/absent.json`)).toContain("no such file");
    expect(await refusal(scratchFolder())).toContain("it is a folder");
  });

  test.each([
    ["random:out=8", '"in" is missing'],
    ["random:in=8,out=8,prefixes=2", "needs their length"],
    ["random:in=8,out=8,prefix=4,prefixes=0", '"prefixes=0" is not'],
    ["random:in=8,out=8,image-size=8x8", "needs their number"],
    ["random:in=8,out=8,images=1,image-size=8", '"image-size=8" is not'],
    ["random:in=8,out=8,images=1,image-size=9000x8", "up to 8000 pixels"],
    ["random:in=0,out=8", '"in=0" is not'],
    ["random:in=8.5,out=8", '"in=8.5" is not'],
    ["random:in=8,out=8,in=9", '"in" is given twice'],
    ["random:in=8,out=8,suffix=4", '"suffix=4" is not'],
    ["random:in=9..8,out=8", '"in=9..8" is not'],
    ["random:in=8,out=8,prefix=1..4", "the prefix has one length"],
    ["random:in=8,out=8,turns=4", "set by --turns"],
  ])("%s", async (shape, message) => {
    expect(await refusal(shape)).toContain(message);
  });
});

test.for([
  ["sharegpt-en-first-exchange.json", 2027, 2027],
  ["sharegpt-gpt4-multiturn.jsonl", 248, 248],
  ["sharegpt-zh-multiturn.jsonl", 982, 981],
] as const)("real conversations: %s", async ([name, records, usable], { skip }) => {
  const path = packagePath("../shared/data/conversations", name);
  skip(!existsSync(path), `${path} is not here`);
  const file = await indexPrompts(path);
  expect([file.records, file.prompts.length]).toEqual([records, usable]);
});
