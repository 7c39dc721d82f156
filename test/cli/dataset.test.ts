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
