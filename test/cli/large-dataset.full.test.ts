import { appendFileSync, readFileSync, statSync } from "node:fs";
import { expect, test } from "vitest";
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
