import { writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { conversation } from "../bench/support.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { SAMPLE, Shell } from "./support.ts";

test("every record of the shipped sample is usable", async () => {
  const { status, stdout } = await new Shell().run("dataset", SAMPLE, "--json", "-");
  expect([status, JSON.parse(stdout)]).toEqual([0, { records: 32, usable: 32, skipped: {} }]);
});

test("a tokenizer adds the length filter's reasons", async () => {
  const shell = new Shell();
  const sentence = "One two three four five six.";
  const records = [
    conversation(sentence, sentence),
    conversation(sentence, ""),
    conversation(sentence, "a"),
    conversation(sentence.repeat(20), sentence),
  ];
  writeFileSync(shell.path("data.json"), JSON.stringify(records));
  const { stdout } = await shell.run(
    "dataset",
    "data.json",
    "--tokenizer",
    tinyModel("llama3"),
    "--max-prompt-len",
    "50",
    "--json",
    "out.json",
  );
  expect(shell.json("out.json")).toEqual({
    records: 4,
    usable: 1,
    skipped: { "empty-answer": 1, "answer-too-short": 1, "prompt-too-long": 1 },
  });
  expect(stdout).toMatch(/Usable +1\nSkipped +3\n.*1 empty-answer/);
});

test.each([
  [
    "chats.jsonl",
    '{"system": "s", "turns": ["Why?", "And?"]}\n{"prompt": "How?", "max_tokens": 5}',
    /Output +the record's own limit in 1; 128 tokens in 1\nHistory .* 1 record\nTurns +up to 2,/,
  ],
  [
    "trace.csv",
    "TIMESTAMP,ContextTokens,GeneratedTokens\n10,100,1\n11,200,2\n14,600,9\n",
    /Azure trace, as CSV\n.*Arrivals over 4.0 s, 0.5 a second.*\nInput +300 tokens on average, 600 at most.*\nOutput +4 /s,
  ],
])("it says what requests %s makes", async (name, content, summary) => {
  const shell = new Shell();
  writeFileSync(shell.path(name), content);
  expect((await shell.run("dataset", name)).stdout).toMatch(summary);
});

test("it shows the first request's body without its image's bytes, and what is unused", async () => {
  const shell = new Shell();
  const image = `data:image/png;base64,${"A".repeat(5000)}`;
  writeFileSync(shell.path("a.jsonl"), JSON.stringify({ text: "Why?", image, top_p: 0.5, gen_len: 3, topic: "sky" }));
  const { stdout, stderr } = await shell.run("dataset", "a.jsonl");
  const [summary, body] = stdout.split("POST /v1/chat/completions");
  const url = `${image.slice(0, 40)}... (5,022 characters)`;
  expect(JSON.parse(body)).toMatchObject({
    messages: [{ content: [{ image_url: { url } }, { text: "Why?" }] }],
    top_p: 0.5,
  });
  expect([summary, stderr]).toEqual([
    expect.stringContaining('Unused   "gen_len" and "topic"'),
    expect.stringContaining('Not used in a.jsonl: "gen_len".'),
  ]);
});
