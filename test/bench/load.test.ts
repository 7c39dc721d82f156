import { setImmediate, setTimeout } from "node:timers/promises";
import { mean, standardDeviation } from "simple-statistics";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { arrivalTimes } from "../../src/bench/load/arrivals.ts";
import { sendFromThisThread } from "../../src/bench/load/driver.ts";
import { classifyResult } from "../../src/bench/targets/in-process.ts";

function workloadOf(count, fields = {}) {
  const requestAt = (index) => ({ index, turn: 0, prompt: `p${index}`, inputTokens: 3, outputTokens: 2 });
  const warmUpAt = (index) => ({ ...requestAt(index), prompt: `w${index}` });
  const uses = { parts: [] };
  return { count, requestCount: count, uses, fingerprint: "print", requestAt, warmUpAt, nextTurn() {}, ...fields };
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

describe("on a simulated clock", () => {
  const after = (ms, fields) => new Promise((resolve) => globalThis.setTimeout(resolve, ms, fields));
  const sends = (records) => records.map(({ sentMs }) => Math.round(sentMs)).sort((a, b) => a - b);

  /** Gives the records, and when the run returned. */
  async function simulate(...run) {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const startMs = performance.now();
    const running = recordsOf(...run).then((records) => ({ records, tookMs: performance.now() - startMs }));
    await vi.runAllTimersAsync();
    return running;
  }

  const chat = (later, count = 1) =>
    workloadOf(count, {
      multiTurn: true,
      nextTurn: ({ index, turn }) => later[turn] && { index, turn: turn + 1, outputTokens: 2, ...later[turn] },
    });
  const readLag = { firstReadMs: 0, worstReadMs: 0 };

  test.each([
    [{}, [0, 600, 3000]],
    [{ maxThinkMs: 200 }, [0, 300, 600]],
    [{ thinkMs: { min: 50, max: 50 } }, [0, 150, 300]],
  ])("think time with %j is neither latency nor client lag", async (flags, times) => {
    const workload = chat([{ delayMs: 500 }, { arrivalMs: 3000 }]);
    const { records } = await simulate(workload, () => after(100, { readLag }), { ...closedLoop(1), ...flags });
    expect(sends(records)).toEqual(times);
    for (const { dueMs, sentMs, lag } of records) expect([dueMs, lag.sendMs]).toEqual([sentMs, 0]);
  });

  test("a client thinks between single requests, for a seeded time", async () => {
    const plan = { ...closedLoop(1), thinkMs: { min: 1000, max: 3000 } };
    const run = async (seed) => sends((await simulate(workloadOf(200), () => {}, { ...plan, seed })).records);
    const times = await run(1);
    const gaps = times.slice(1).map((time, at) => time - times[at]);
    expect(Math.min(...gaps)).toBeGreaterThanOrEqual(1000);
    expect(Math.max(...gaps)).toBeLessThanOrEqual(3001);
    expect(mean(gaps) / 2000).toBeCloseTo(1, 1);
    expect(await run(1)).toEqual(times);
    expect(await run(2)).not.toEqual(times);
  });

  test("a client neither sleeps past the end nor starts another conversation in its place", async () => {
    const plan = { ...closedLoop(1), durationMs: 1000 };
    const { records, tookMs } = await simulate(chat([{ delayMs: 60_000 }], 5), () => after(100), plan);
    expect([records.length, tookMs]).toEqual([1, 100]);
  });

  const step = (agent, waitsFor, delayMs, takesMs) => ({
    after: waitsFor,
    delayMs,
    request: () => ({ index: 0, turn: 0, outputTokens: 2, agent, takesMs, cacheableTokens: takesMs }),
  });
  const STEPS = [step(undefined, [], 0), step(1, [0], 10, 500), step(2, [0], 20, 200), step(undefined, [1, 2], 30, 5)];
  const agents = workloadOf(1, { multiTurn: true, stepsAt: () => STEPS });

  test("subagents run side by side, and are joined even if one fails", async () => {
    const work = ({ takesMs = 100, agent }) => after(takesMs, agent === 2 && { outcome: "failed", error: {} });
    const { records } = await simulate(agents, work, closedLoop(1));
    expect(records.map(({ agent, sentMs, cacheableTokens }) => [agent, sentMs, cacheableTokens])).toEqual([
      [undefined, 0, undefined],
      [2, 120, 200],
      [1, 110, 500],
      [undefined, 640, 5],
    ]);
  });

  const refusal = (error) => ({ outcome: "failed", error: { cause: "http-429", ...error } });

  test.each([
    ["think time", chat([{ delayMs: 60_000 }]), undefined, {}],
    ["a subagent's wait", agents, undefined, { thinkMs: { min: 60_000, max: 60_000 } }],
    ["Retry-After", workloadOf(9), refusal({ retryAfterMs: 60_000 }), {}],
    ["a warm-up's Retry-After", workloadOf(9), refusal({ retryAfterMs: 60_000 }), { warmUp: 2 }],
  ])("Ctrl-C ends %s at once", async (_, workload, reply, flags) => {
    const controller = new AbortController();
    const work = vi.fn(() => {
      void after(700).then(() => controller.abort());
      return reply;
    });
    const { tookMs } = await simulate(workload, work, { ...closedLoop(1), ...flags }, controller);
    expect([work.mock.calls.length, tookMs]).toEqual([1, 700]);
  });

  test.each([
    [closedLoop(1), { retryAfterMs: 2000 }, [0, 2000, 4000]],
    [closedLoop(1), { cause: "http-503", retryAfterMs: 86_400_000 }, [0, 60_000, 120_000]],
    [closedLoop(1), { cause: "http-500" }, [0, 0, 0]],
    [{ ...closedLoop(0), pattern: constant(10) }, { retryAfterMs: 2000 }, [0, 100, 200]],
    [{ ...closedLoop(1), pattern: constant(10) }, { retryAfterMs: 2000 }, [0, 100, 200]],
  ])("only a closed loop waits out Retry-After, and every refusal counts: %#", async (plan, error, times) => {
    const { records, tookMs } = await simulate(workloadOf(3), () => refusal(error), plan);
    expect([sends(records), tookMs]).toEqual([times, times[2]]);
  });

  test("without Retry-After, the wait doubles until a request succeeds", async () => {
    const work = ({ index }) => (index === 8 ? undefined : refusal({ retryAfterMs: index % 2 ? 0 : undefined }));
    const times = sends((await simulate(workloadOf(11), work, closedLoop(1))).records);
    for (const [at, mostS] of [1, 2, 4, 8, 16, 30, 30, 30, 0, 1].entries()) {
      expect(times[at + 1] - times[at]).toBeGreaterThanOrEqual(500 * mostS);
      expect(times[at + 1] - times[at]).toBeLessThanOrEqual(1000 * mostS + 1);
    }
  });

  test("a warm-up waits out Retry-After too", async () => {
    const work = ({ prompt }) => (prompt.startsWith("w") ? refusal({ retryAfterMs: 1000 }) : undefined);
    expect((await simulate(workloadOf(1), work, { ...closedLoop(1), warmUp: 3 })).tookMs).toBe(3000);
  });

  test("a slow body is client lag, and the answer's times are on the run's clock", async () => {
    const work = () => {
      const nowMs = performance.now();
      return {
        readLag,
        builtMs: nowMs,
        firstAnswerMs: nowMs + 2,
        firstToolCallMs: nowMs + 3,
        message: {},
        unchecked: {},
      };
    };
    const { prepare } = targetOf(work);
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const records = [];
    const target = { prepare: (...given) => after(40).then(() => prepare(...given)) };
    const hooks = { signal: new AbortController().signal, onRecord: (record) => records.push(record) };
    await Promise.all([sendFromThisThread(workloadOf(2), target, closedLoop(1), hooks), vi.runAllTimersAsync()]);
    expect(records[1]).toMatchObject({ sentMs: 40, firstAnswerMs: 42, firstToolCallMs: 43, lag: { sendMs: 40 } });
    for (const key of ["message", "builtMs", "unchecked"]) expect(records[1]).not.toHaveProperty(key);
  });
});

test("an open loop holds few requests with images before it sends them", async () => {
  const unsent = { now: 0, most: 0 };
  const { prepare } = targetOf(() => void unsent.now--);
  const target = {
    prepare(...given) {
      unsent.most = Math.max(unsent.most, ++unsent.now);
      return setImmediate().then(() => prepare(...given));
    },
  };
  const workload = workloadOf(1000, { uses: { parts: ["image_url"] } });
  const hooks = { signal: new AbortController().signal, onRecord: vi.fn() };
  await sendFromThisThread(workload, target, { ...closedLoop(0), pattern: constant(1e6) }, hooks);
  expect([unsent.most, hooks.onRecord.mock.calls.length]).toEqual([128, 1000]);
});

test("a seeded share of requests is cancelled in mid-answer, and their conversations go on", async () => {
  const requestAt = (index) => ({ index, turn: 0, outputTokens: 5 });
  const nextTurn = (last) => (last.turn === 0 ? { ...requestAt(last.index), turn: 1 } : undefined);
  const workload = workloadOf(100, { multiTurn: true, requestAt, nextTurn });
  const work = ({ cancelAfterChunks }) =>
    cancelAfterChunks && { outcome: "cancelled", outputTokens: cancelAfterChunks };
  async function cancelsOf(plan) {
    const records = await recordsOf(workload, work, { ...closedLoop(4), cancelRate: 0.25, ...plan });
    expect(records).toHaveLength(plan.shard ? 100 : 200);
    const cancelled = records.filter(({ outcome }) => outcome === "cancelled");
    return cancelled.map(({ index, turn, outputTokens }) => `${index}.${turn}@${outputTokens}`).sort();
  }
  const cancels = await cancelsOf({});
  expect(Math.abs(cancels.length - 50)).toBeLessThanOrEqual(3);
  expect(new Set(cancels.map((each) => each.at(-1)))).toEqual(new Set("1234"));
  const shards = await Promise.all([0, 1].map((index) => cancelsOf({ shard: { index, count: 2 } })));
  expect(shards.flat().sort()).toEqual(cancels);
  expect(await cancelsOf({ seed: 1 })).not.toEqual(cancels);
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
