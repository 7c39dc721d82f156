import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import type { RequestRecord } from "../../src/bench/record.ts";
import type { BenchTokenizer } from "../../src/bench/workload/types.ts";

/** A folder that lasts for the current test. */
export function scratchFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), "llmbench-"));
  onTestFinished(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

export function scratchFile(content: string | Buffer, name = "dataset.json"): string {
  const path = join(scratchFolder(), name);
  writeFileSync(path, content);
  return path;
}

export function conversation(prompt: string, answer: string) {
  return {
    conversations: [
      { from: "human", value: prompt },
      { from: "gpt", value: answer },
    ],
  };
}

/** One token a character, so that lengths can be read off the text. `encoded` lists what it was given. */
export function characterTokenizer(): BenchTokenizer & { encoded: string[] } {
  const encoded: string[] = [];
  return {
    encoded,
    vocabSize: 128,
    specialTokenIds: [0, 1],
    async encode(text) {
      encoded.push(text);
      return Int32Array.from(text, (character) => character.charCodeAt(0));
    },
  };
}

/** A completed request of 10 tokens in and 2 out, in a run of one, unless `fields` say otherwise. */
export function record(fields: Partial<RequestRecord> = {}): RequestRecord {
  return {
    v: 1,
    run: {
      id: "run",
      originMs: 0,
      workload: "workload",
      planned: 1,
      concurrency: 1,
      load: { kind: "concurrency", staggerMs: 0 },
    },
    index: 0,
    outcome: "completed",
    inputTokens: 10,
    askedTokens: 2,
    outputTokens: 2,
    tokenSource: "engine",
    dueMs: 0,
    sentMs: 0,
    endMs: 20,
    chunksMs: [10, 20],
    ...fields,
  } as RequestRecord;
}

/** One run's records as `--records` saves them: the first has the run's opening, and the last its closing. */
export function asSaved(records: RequestRecord[]) {
  const options = { maxErrorRate: 0 };
  const opening = { model: "m", dataset: "d", setup: [], settings: {}, options };
  const closing = { records: records.length, target: [], options, context: {} };
  return records.map((each, at) => ({
    ...each,
    ...(at === 0 && { opening }),
    ...(at === records.length - 1 && { closing }),
  }));
}

/** `bytes` in pieces, cut at each place. */
export function cutAt(bytes: Buffer, places: number[]): Buffer[] {
  const edges = [0, ...places.toSorted((a, b) => a - b), bytes.length];
  return edges
    .slice(1)
    .map((end, at) => bytes.subarray(edges[at], end))
    .filter(({ length }) => length > 0);
}

export function jsonLines(records: unknown[], lineEnd = "\n"): string {
  return records.map((each) => JSON.stringify(each) + lineEnd).join("");
}
