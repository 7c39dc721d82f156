import { setImmediate, setTimeout } from "node:timers/promises";
import { mean, standardDeviation } from "simple-statistics";
import { expect, test } from "vitest";
import { arrivalTimes } from "../../src/bench/load/arrivals.ts";
import { sendFromThisThread } from "../../src/bench/load/driver.ts";
import { classifyResult } from "../../src/bench/targets/in-process.ts";

function workloadOf(count, fields = {}) {
  const requestAt = (index) => ({ index, turn: 0, prompt: `p${index}`, inputTokens: 3, outputTokens: 2 });
  const warmUpAt = (index) => ({ ...requestAt(index), prompt: `w${index}` });
  return { count, requestCount: count, fingerprint: "print", requestAt, warmUpAt, nextTurn() {}, ...fields };
}

/** `work` stands for the server, and may give fields of the reply. */
function targetOf(work) {
  return {
    prepare: async (request, signal) => async () => {
      const sentMs = performance.now();
      const fields = await work(request, signal);
      const counts = { inputTokens: 3, outputTokens: 2, tokenSource: "engine" };
      const times = { sentMs, chunksMs: [sentMs + 1, sentMs + 2], endMs: performance.now() };
      return { ...times, ...counts, outcome: "completed", ...fields };
    },
  };
}

async function recordsOf(workload, work, plan, controller = new AbortController()) {
  const records = [];
  await sendFromThisThread(workload, targetOf(work), plan, {
    signal: controller.signal,
    onRecord: (each) => records.push(each),
  });
  return records;
}

const closedLoop = (concurrency) => ({
  pattern: { kind: "concurrency", staggerMs: 0 },
  concurrency,
  warmUp: 0,
  seed: 0,
});
const constant = (perS) => ({ kind: "rate", perS, burstiness: null });

test("a free slot is refilled while a slow request is still open", async () => {
  const openAtSend = [];
  let open = 0;
  const work = async ({ index }) => {
    openAtSend.push(++open);
    for (let turn = index === 0 ? 50 : 1; turn > 0; turn--) await setImmediate();
    open--;
  };
  const records = await recordsOf(workloadOf(8), work, closedLoop(3));
  expect(openAtSend).toEqual([1, 2, 3, 3, 3, 3, 3, 3]);
  expect(records.map(({ index }) => index)).toEqual([1, 2, 3, 4, 5, 6, 7, 0]);
  for (const { run, dueMs, sentMs, chunksMs } of records) {
    expect(run).toMatchObject({ workload: "print", planned: 8, concurrency: 3 });
    expect(dueMs).toBe(sentMs);
    expect(chunksMs.map((time) => Math.round(time - sentMs))).toEqual([1, 2]);
  }
});

test("in-process, an answer of the wrong length fails", () => {
  expect([1, 2, 3].map((outputTokens) => classifyResult({ finishReason: "length", outputTokens }, 2))).toMatchObject([
    { outcome: "failed", error: { cause: "short-output", message: "1 of the 2 tokens asked for" } },
    { outcome: "completed" },
    { outcome: "failed", error: { cause: "long-output" } },
  ]);
});

test("an abort sends no more, and keeps a record of what was in flight", async () => {
  const controller = new AbortController();
  const work = async ({ index }, signal) => {
    await setImmediate();
    if (index === 0) controller.abort();
    else if (signal.aborted) return { outcome: "interrupted" };
  };
  const records = await recordsOf(workloadOf(100), work, closedLoop(3), controller);
  expect(records.map(({ outcome }) => outcome)).toEqual(["completed", "interrupted", "interrupted"]);
});

test("an abort ends the wait for a request that is not yet due", async () => {
  const controller = new AbortController();
  const plan = { ...closedLoop(0), pattern: constant(0.001) };
  expect(await recordsOf(workloadOf(3), () => controller.abort(), plan, controller)).toHaveLength(1);
});

test("every client's warm-up ends before the first request, and leaves no record", async () => {
  const events = [];
  const work = async ({ prompt }) => {
    events.push(prompt);
    await setTimeout(prompt === "w1" ? 20 : 0);
  };
  const records = await recordsOf(workloadOf(2), work, { ...closedLoop(2), warmUp: 2 });
  expect(events.slice(0, 4).sort()).toEqual(["w1", "w2", "w3", "w4"]);
  expect(events.slice(4)).toEqual(["p0", "p1"]);
  expect(records).toHaveLength(2);
});

test("staggered clients start no sooner than their share of the time", async () => {
  const plan = { ...closedLoop(4), pattern: { kind: "concurrency", staggerMs: 400 } };
  for (const { index, sentMs } of await recordsOf(workloadOf(4), () => {}, plan)) {
    expect(sentMs).toBeGreaterThanOrEqual(100 * index);
  }
});

test("a request that waits for a slot keeps its due time", async () => {
  const records = await recordsOf(workloadOf(4), () => setTimeout(30), { ...closedLoop(1), pattern: constant(100) });
  expect(records.map(({ dueMs }) => dueMs)).toEqual([0, 10, 20, 30]);
  expect(records[3].sentMs).toBeGreaterThan(85);
});

test("a rate does not wait for answers, and time bounds it", async () => {
  let sent = 0;
  let open = () => {};
  const all = new Promise((resolve) => {
    open = resolve;
  });
  const work = () => (++sent === 10 ? open() : all);
  const plan = { ...closedLoop(0), pattern: constant(100), durationMs: 95 };
  const records = await recordsOf(workloadOf(Number.POSITIVE_INFINITY), work, plan);
  expect(records).toHaveLength(10);
  for (const { index, dueMs, sentMs, run } of records) {
    expect([dueMs, run.planned]).toEqual([10 * index, 0]);
    expect(sentMs).toBeGreaterThanOrEqual(dueMs);
  }
});

test("a trace keeps its times, and a conversation ends at its first failure", async () => {
  const workload = workloadOf(2, {
    multiTurn: true,
    requestAt: (index) => ({ index, turn: 0, prompt: "q", outputTokens: 2, arrivalMs: 7 * index }),
    nextTurn: (last, { text }) =>
      last.turn < 2 ? { ...last, turn: last.turn + 1, prompt: last.prompt + text } : undefined,
  });
  const prompts = [[], []];
  const work = ({ index, turn, prompt }) => {
    prompts[index].push(prompt);
    return index === 1 && turn === 1 ? { outcome: "failed", error: {} } : { text: `a${turn}` };
  };
  const records = await recordsOf(workload, work, { ...closedLoop(0), pattern: { kind: "trace" } });
  expect(prompts).toEqual([
    ["q", "qa0", "qa0a1"],
    ["q", "qa0"],
  ]);
  for (const { index, turn, dueMs, sentMs } of records) expect(dueMs).toBe(turn === 0 ? 7 * index : sentMs);
});

test.each([
  [1, 1],
  [0.25, 2],
  [4, 0.5],
])("gaps of burstiness %d have the rate's mean, and vary by %d of it", (burstiness, variation) => {
  const at = arrivalTimes({ kind: "rate", perS: 50, burstiness }, 7, 50_000);
  const gaps = Array.from({ length: 50_000 }, (_, index) => -at(index) + at(index + 1));
  expect(mean(gaps) / 20).toBeCloseTo(1, 1);
  expect(standardDeviation(gaps) / 20 / variation).toBeCloseTo(1, 1);
});

test("a short run has the rate asked for, whatever its seed", () => {
  for (let seed = 0; seed < 20; seed++) {
    for (const burstiness of [1, 0.25]) {
      const rate = { kind: "rate", perS: 4, burstiness };
      expect(arrivalTimes(rate, seed, 33)(32)).toBe(8000);
      for (const count of [1000, Number.POSITIVE_INFINITY])
        expect(arrivalTimes(rate, seed, count, 5000)(20)).toBe(5000);
      expect(arrivalTimes(rate, seed, 1)(0)).toBe(0);
    }
  }
});

test("a due time depends on the seed, and not on which others were asked for", () => {
  const [dense, sparse, other] = [7, 7, 8].map((seed) =>
    arrivalTimes({ kind: "rate", perS: 5, burstiness: 1 }, seed, 99),
  );
  for (let index = 0; index < 50; index++) dense(index);
  expect(sparse(50)).toBe(dense(50));
  expect(other(50)).not.toBe(dense(50));
});

test("a ramp moves the rate evenly, over the time or over the count", () => {
  // From 10 to 30 a second over 10 s: 75 requests by halfway, and 200 in all.
  for (const [count, durationMs] of [[200], [Number.POSITIVE_INFINITY, 10_000]]) {
    const at = arrivalTimes({ ...constant(10), rampToPerS: 30 }, 0, count, durationMs);
    expect([0, 75, 200, 230].map(at)).toEqual([0, 5000, 10_000, 11_000]);
  }
  expect(arrivalTimes({ ...constant(30), rampToPerS: 10 }, 0, 200)(125)).toBe(5000);
});
