import { setImmediate } from "node:timers/promises";
import { expect, test } from "vitest";
import type { RequestRecord } from "../../src/bench/record.ts";
import { runClosedLoop } from "../../src/bench/runner.ts";
import type { Reply, Target } from "../../src/bench/targets/target.ts";
import type { Workload } from "../../src/bench/workload/types.ts";

function workloadOf(count: number): Workload {
  const requestAt = (index: number) => ({
    index,
    turn: 0,
    prompt: Int32Array.of(1, 2, 3),
    inputTokens: 3,
    outputTokens: 2,
  });
  return {
    count,
    requestCount: count,
    multiTurn: false,
    timed: false,
    exactLengths: true,
    expectsCacheHits: false,
    requestAt,
    warmUpAt: requestAt,
    nextTurn: () => undefined,
    fingerprint: "print",
    repeatedPrompts: 0,
    notices: [],
  };
}

function reply(outputTokens: number, outcome: "completed" | "interrupted" = "completed"): Reply {
  const now = performance.now();
  const chunksMs = Array.from({ length: outputTokens }, (_, at) => now + 1 + at);
  return { sentMs: now, chunksMs, endMs: now + 9, inputTokens: 3, outputTokens, tokenSource: "engine", outcome };
}

const unaborted = new AbortController().signal;

test("a free slot is refilled while a slow request is still open", async () => {
  const openAtSend: number[] = [];
  let open = 0;
  const target: Target = {
    async send({ index }) {
      openAtSend.push(++open);
      for (let turn = index === 0 ? 50 : 1; turn > 0; turn--) await setImmediate();
      open--;
      return reply(2);
    },
  };
  const heard: RequestRecord[] = [];
  const onRecord = (record: RequestRecord) => heard.push(record);
  const records = await runClosedLoop(workloadOf(8), target, { concurrency: 3, signal: unaborted, onRecord });
  expect(openAtSend).toEqual([1, 2, 3, 3, 3, 3, 3, 3]);
  expect(records.map(({ index }) => index)).toEqual([1, 2, 3, 4, 5, 6, 7, 0]);
  expect(heard).toEqual(records);
  for (const { run, sentMs, chunksMs } of records) {
    expect(run).toMatchObject({ workload: "print", planned: 8, concurrency: 3 });
    expect(chunksMs.map((time) => Math.round(time - sentMs))).toEqual([1, 2]);
  }
});

test("an answer of the wrong length fails", async () => {
  const target: Target = { send: async ({ index }) => reply(index + 1) };
  expect(
    await runClosedLoop(workloadOf(3), target, { concurrency: 1, signal: unaborted, onRecord() {} }),
  ).toMatchObject([
    { outcome: "failed", error: { cause: "short-output", message: "1 of the 2 tokens asked for" } },
    { outcome: "completed" },
    { outcome: "failed", error: { cause: "long-output" } },
  ]);
});

test("an abort sends no more, and keeps a record of what was in flight", async () => {
  const controller = new AbortController();
  const target: Target = {
    async send({ index }, signal) {
      if (index > 0) await setImmediate();
      return signal.aborted ? reply(1, "interrupted") : reply(2);
    },
  };
  const options = { concurrency: 3, signal: controller.signal, onRecord: () => controller.abort() };
  const records = await runClosedLoop(workloadOf(100), target, options);
  expect(records.map(({ outcome }) => outcome)).toEqual(["completed", "interrupted", "interrupted"]);
});
