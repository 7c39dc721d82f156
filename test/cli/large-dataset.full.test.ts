import { appendFileSync, readFileSync, statSync } from "node:fs";
import { expect, test } from "vitest";
import { mockServer } from "../mock/support.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { SAMPLE, Shell } from "./support.ts";

const RECORDS = 96_000;

/** Long conversations of the real file's size, about 7 kB each, whose first prompts all differ. */
function writeLargeDataset(path: string): void {
  const turns = JSON.parse(readFileSync(SAMPLE, "utf8")).flatMap(
    (record: { conversations: object[] }) => record.conversations,
  );
  for (let first = 0; first < RECORDS; first += 1000) {
    const batch = Array.from({ length: 1000 }, (_, at) => {
      const id = first + at;
      const later = turns.slice(2 * (id % 19) + 1, 2 * (id % 19) + 24);
      return JSON.stringify({
        id,
        conversations: [{ from: "human", value: `${id} is my number. Is it prime?` }, ...later],
      });
    });
    appendFileSync(path, `${first === 0 ? "[" : ","}${batch.join(",")}`);
  }
  appendFileSync(path, "]");
}

test("a file longer than any string runs in under 400 MB", async () => {
  const shell = new Shell();
  writeLargeDataset(shell.path("large.json"));
  expect(statSync(shell.path("large.json")).size).toBeGreaterThan(600e6);

  expect(
    (await shell.run("throughput", "large.json", tinyModel("llama3"), "-n", "200", "--json", "run.json")).status,
  ).toBe(0);
  const { requests, peakMemoryBytes } = shell.json("run.json");
  expect(requests.completed).toBe(200);
  expect(peakMemoryBytes).toBeLessThan(400e6);
});

/** Appends `count` lines, a thousand or fewer at a time. */
function writeLines(path: string, count: number, recordAt: (id: number) => object): void {
  const step = Math.min(1000, count / 100);
  for (let first = 0; first < count; first += step) {
    appendFileSync(path, Array.from({ length: step }, (_, at) => `${JSON.stringify(recordAt(first + at))}\n`).join(""));
  }
}

test("a million records are checked and sampled in under 400 MB", async () => {
  const [shell, mock] = [new Shell(), await mockServer({ ttftMs: 1, gapMs: 0 })];
  writeLines(shell.path("many.jsonl"), 1e6, (id) => ({ id, prompt: `Is ${id} prime?`, temperature: 0, max_tokens: 2 }));
  await shell.run("stress", "--url", mock.url, "--dataset", "many.jsonl", "-n", "1000", "--json", "run.json");
  const { requests, peakMemoryBytes } = shell.json("run.json");
  expect(requests.completed).toBe(1000);
  expect(peakMemoryBytes).toBeLessThan(400e6);
});

test("a gigabyte of inline images is sent by two threads, each with its own text, in under 700 MB", async () => {
  const sent = new Set<string>();
  const onRequest = ({ body }) => {
    const [, image, text] = /base64,(\d{4}).*Picture (\d{4})/.exec(body) ?? [];
    if (image !== undefined && image === text) sent.add(image);
  };
  const [shell, mock] = [new Shell(), await mockServer({ ttftMs: 1, gapMs: 0, onRequest })];
  writeLines(shell.path("images.jsonl"), 1000, (id) => ({
    text: `Picture ${1000 + id}`,
    image: `data:image/png;base64,${`${1000 + id}`.repeat(250_000)}`,
    output_length: 2,
  }));
  const load = ["-c", "2", "--workers", "2"];
  await shell.run("stress", "--url", mock.url, "--dataset", "images.jsonl", ...load, "--json", "run.json");
  expect(sent.size).toBe(1000);
  expect(shell.json("run.json").peakMemoryBytes).toBeLessThan(700e6);
});
