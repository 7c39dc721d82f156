import { describe, expect, test } from "vitest";
import { contentOf, workbookOf } from "./dataset-support.ts";
import { jsonLines, scratchFile } from "./support.ts";

const read = (content, name = "data.json", column = undefined) => contentOf(scratchFile(content, name), { column });
const said = (role, content) => ({ role, content });
const SYSTEM = said("system", "s");

describe("JSON layouts", () => {
  test.each([
    ["Prompts", "q", [{ prompt: "q" }]],
    ["[prompt, prompt_len, output_len] triples", ["q", 7, 9], [{ prompt: "q", promptTokens: 7, outputTokens: 9 }]],
    ["Prompts", { Prompt: "q", "Max Tokens": "1,200" }, [{ prompt: "q", outputTokens: 1200 }]],
    ["Prompts", { input: "q", output: "a" }, [{ prompt: "q", answer: "a" }]],
    ["Questions with a context", { input: "q", context: "c" }, [{ prompt: "c\n\nq" }]],
    ["Turns", { turns: ["q", "r"] }, [{ prompt: "q" }, { prompt: "r" }]],
    ["Alpaca", { instruction: "q", input: "i", output: "a" }, [{ prompt: "q\n\ni", answer: "a" }]],
    ["Alpaca", { instruction: "q", input: "" }, [{ prompt: "q" }]],
    ["OpenAI messages", { messages: [said("user", "q")] }, [{ prompt: "q" }]],
    ["OpenAI batch", { body: { prompt: "q", max_completion_tokens: 5 } }, [{ prompt: "q", outputTokens: 5 }]],
  ])("%s: %j", async (layout, record, turns) => {
    for (const content of [JSON.stringify([record, record]), jsonLines([record, record])]) {
      const { file, conversations } = await read(content);
      expect([file.layout, ...conversations]).toEqual([layout, { history: [], turns }, { history: [], turns }]);
    }
  });

  test("messages that end with the user's are one request, and others a conversation", async () => {
    const messages = [SYSTEM, said("User", "q"), said("bot", "a"), said("human", "r")];
    const firefly = { system: "s", conversation: [{ human: "q", assistant: "a" }] };
    const { conversations } = await read(
      jsonLines([{ messages }, { messages: [...messages, said("AI", "b")] }, firefly]),
    );
    const first = { prompt: "q", answer: "a" };
    expect(conversations).toEqual([
      { history: [SYSTEM, said("user", "q"), said("assistant", "a")], turns: [{ prompt: "r" }] },
      { history: [SYSTEM], turns: [first, { prompt: "r", answer: "b" }] },
      { history: [SYSTEM], turns: [first] },
    ]);
  });

  test("skipped records are counted by reason", async () => {
    const image = { messages: [said("user", [{ type: "image_url" }])] };
    const records = [{ id: 1 }, null, " ", { prompt: 7 }, image, ["q", 1, 0], { prompt: "q", max_tokens: 1.5 }, "q"];
    const { file, prompts } = await read(JSON.stringify(records));
    expect(prompts).toEqual(["q"]);
    expect(file.skipped).toEqual({ "no-prompt": 2, "empty-prompt": 1, "not-text": 2, "bad-length": 2 });
  });

  test("--column names a field", async () => {
    expect((await read(jsonLines([{ prompt: "no", Task: "q" }]), "a.jsonl", "task")).prompts).toEqual(["q"]);
    await expect(read(jsonLines([{ prompt: "q" }]), "a.jsonl", "task")).rejects.toThrow('has the field "task"');
  });

  test.each([
    ['{"prompt": "q", "max_tokens": NaN}', "write null for NaN"],
    ['// mine\n["q"]', "Remove the // line"],
  ])("%j is refused", (content, message) => expect(read(content)).rejects.toThrow(message));
});

const PROMPTS = ["Why is the sky blue?", 'Où est le "café", Marie?', "Two; lines\nof it."];
const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
const rows = (separator) => PROMPTS.map((prompt, at) => `${at}${separator}${quoted(prompt)}`).join("\n");

describe("tables", () => {
  const clean = `id,prompt\n${rows(",")}\n`;

  test.each([
    ["as it should be", clean],
    ["a BOM and CRLF", `\ufeff${clean.replaceAll("\n", "\r\n")}`],
    ["CR alone", clean.replaceAll("\n", "\r")],
    ["semicolons, and a header in capitals", `ID; PROMPT \n${rows(";")}`],
    ["Excel's sep= line", `sep=;\nid;prompt\n${rows(";")}`],
    ["tabs", `id\tprompt\n${rows("\t")}`],
    ["a title and empty rows", `Prompts\n,\n\n${clean},\n\n`],
    ["its header again, and totals", `${clean}id,prompt\n3,Total\n`],
    ["one column", `prompt\n${PROMPTS.map(quoted).join("\n")}`],
    ["no column named prompt", `My questions\nid,ask\n${rows(",")}`],
    ["no header", rows(",")],
  ])("CSV with %s", async (_, content) => {
    expect((await read(content, "data.CSV")).prompts).toEqual(PROMPTS);
  });

  test("a guessed column is told, and --column chooses another", async () => {
    const content = "Topic,Ask,max_tokens\nSky,Why?,9\n";
    const { prompts, file } = await read(content, "a.csv");
    expect([prompts, file.source.notes]).toEqual([["Why?"], [expect.stringContaining('column 2, "Ask", is read')]]);
    for (const column of ["topic", "1"]) {
      expect((await read(content, "a.csv", column)).conversations[0].turns).toEqual([
        { prompt: "Sky", outputTokens: 9 },
      ]);
    }
  });

  test.each([
    { question: "Why?", answer: "Because." },
    { Answer: "Because.", Query: "Why?" },
    { id: "a", context: "It is blue.", question: "Why?" },
    { text: "Why?", label: "science" },
    { instruction: "Sum up.", input: "It is blue.", output: "Blue." },
    { input: "Why?", output: "Because.", max_new_tokens: "7" },
    { system: "Be brief.", question: "No", prompt: "Why?" },
  ])("a table reads as JSON does: %j", async (record) => {
    const { conversations } = await read(jsonLines([record]));
    const table = [Object.keys(record), Object.values(record)];
    for (const { file, ...content } of [
      await read(table.join("\n"), "a.csv"),
      await read(workbookOf({ table }), "a.xlsx"),
    ])
      expect([content.conversations, file.source.notes]).toEqual([conversations, []]);
  });

  test.each([
    ["a title", "Questions\nn,Ask\n1,Why?\n2,How?"],
    ["a cell of data", "1,Why?,question\n2,How?,text"],
    ["a column of ids", "question,text\n1,Why?\n2,How?"],
    ["the only column", "Questions\nWhy?\nHow?"],
  ])("a field's name may be %s", async (_, content) => {
    expect((await read(content, "a.csv")).prompts).toEqual(["Why?", "How?"]);
  });

  test.each([
    "请问天空为什么是蓝色的",
    "下面的代码有什么问题",
    "PAR1 is what?",
    "<html> is what?",
    "```js is what?",
    "// why\n{ a }",
  ])("a text file may start like another type of file: %j", async (text) => {
    expect((await read(`${text}\nlast`, "a.txt")).prompts).toEqual([...text.split("\n"), "last"]);
  });

  test.each([
    [Buffer.from("\ufeffWhy?", "utf16le"), "is UTF-16"],
    ["<!DOCTYPE html>\n<html><body>Sign in</body></html>\n", "is a web page"],
    ["```csv\nprompt\nWhy?\n```\n", "Markdown code fence"],
    ["version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"],
  ])("a file of another type is named, whatever its extension: %#", async (content, message) => {
    for (const name of ["a.txt", "a.csv", "a.json"]) await expect(read(content, name)).rejects.toThrow(message);
  });

  test.each([
    ["id,prompt\n1,Hello, world\n", "3 cells on line 2, but its header has 2"],
    ['id,prompt\n1,a\n2,"b\n', "line 3: a quote is never closed"],
    ["name,age\nAnn,3\nBob,4\n", 'column 2, "age", holds no text'],
    ["Problem,Answer\nWhy?,Because.\n", 'column 2, "Answer", holds no prompts'],
    ["id,prompt\n", "holds no records"],
    [Buffer.from("prompt\ncafé\n", "latin1"), "is not UTF-8"],
  ])("CSV %# is refused: %$", (content, message) => expect(read(content, "a.csv")).rejects.toThrow(message));

  test("a text file has a prompt a line, whatever the line holds", async () => {
    const { prompts } = await read('\ufeff[INST] "a", b\r\n\r\n  {c}; d \rlast', "a.txt");
    expect(prompts).toEqual(['[INST] "a", b', "{c}; d", "last"]);
  });

  test.each([
    ["the column named prompt", { A: [["Prompt", "topic"], ...PROMPTS.map((prompt) => [prompt, "x"])] }],
    ["else the second", { A: [["n", "Ask", "topic"], ...PROMPTS.map((prompt, at) => [at, prompt, "x"])] }],
    [
      "under a title, on the sheet that has it",
      {
        Notes: [["Read me"]],
        B: [["Our set"], [], [null, "n", "prompt"], [], ...PROMPTS.map((each) => [null, 1, each])],
      },
    ],
  ])("a workbook gives %s", async (_, sheets) => {
    expect((await read(workbookOf(sheets), "a.xlsx")).prompts).toEqual(PROMPTS);
  });

  test("a broken workbook is refused", async () => {
    await expect(read("act,prompt", "a.xlsx")).rejects.toThrow("can't be read as a workbook");
  });
});

describe("traces", () => {
  const azure = (time) => `TIMESTAMP;ContextTokens;GeneratedTokens\r\n${time};1.200;７\r\n`;
  const MOMENT = Date.UTC(2023, 10, 16, 18, 17, 3, 980);

  test.each([
    ["2023-11-16 18:17:03.9800000", MOMENT],
    ["2023-11-16T19:17:03.98+01:00", MOMENT],
    ["16.11.2023 18:17:03,98", MOMENT],
    ["16/11/2023 18:17:03.98", MOMENT],
    ["11/16/2023 6:17:03.98 PM", MOMENT],
    ["16 Nov 2023 18:17:03.98", MOMENT],
    ["Nov 16, 2023 18:17:03.98", MOMENT],
    ...["1185.75", "1,185.75", "1185,75", "1.185,75", "1\u00a0185,75"].map((time) => [time, 1_185_750] as const),
  ])("the time %s", async (time, timeMs) => {
    expect((await read(azure(time), "a.csv")).arrivals).toEqual([
      { timeMs, inputTokens: 1200, outputTokens: 7, blockIds: [] },
    ]);
  });

  test.each(["01/02/2024 10:00:00", "1,185", "17:04.0", "2023-13-16 18:17:03"])("%s is not guessed at", (time) =>
    expect(read(azure(time), "a.csv")).rejects.toThrow(`can't be read for certain: "${time}"`),
  );

  test("a spreadsheet's day numbers are not taken for seconds, where a trace has dates", async () => {
    await expect(read(azure("45246.761851"), "a.csv")).rejects.toThrow("45246.76185, which may be seconds or a");
    expect((await read(`${azure("0")}45246;1;1`, "a.csv")).arrivals[1].timeMs).toBe(45_246_000);
  });

  test("BurstGPT counts seconds, and marks a failure with no tokens", async () => {
    const content =
      "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,4,2\n6,GPT-4,4,0\n7,GPT-4,n/a,1\nTotal,,8,3";
    const { file, arrivals } = await read(content, "a.csv");
    expect(arrivals).toMatchObject([{ timeMs: 5000, inputTokens: 4, outputTokens: 2 }]);
    expect(file).toMatchObject({
      layout: "BurstGPT trace",
      skipped: { "no-tokens": 1, "bad-length": 1, "no-time": 1 },
    });
  });

  test("Mooncake counts milliseconds, and a faulty first row spoils no other", async () => {
    const row = { timestamp: 5, input_length: 600, output_length: 2, hash_ids: [0, 1] };
    const { file, arrivals } = await read(jsonLines([{ ...row, output_length: undefined }, row]));
    expect(arrivals).toEqual([{ timeMs: 5, inputTokens: 600, outputTokens: 2, blockIds: [0, 1] }]);
    expect(file.skipped).toEqual({ "bad-length": 1 });
  });

  test("a missing column is named", async () => {
    await expect(read("TIMESTAMP,ContextTokens\n1,2\n", "a.csv")).rejects.toThrow("but no GeneratedTokens");
  });
});
