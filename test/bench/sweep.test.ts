import { expect, test } from "vitest";
import { arrivalTimes } from "../../src/bench/load/arrivals.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { concludeSweep } from "../../src/bench/sweep/conclude.ts";
import { sweepText } from "../../src/bench/sweep/formats.ts";
import { judgePoint } from "../../src/bench/sweep/point.ts";
import { QueueGrowth } from "../../src/bench/sweep/queue-growth.ts";
import { DEFAULT_RANGES, nextLoad } from "../../src/bench/sweep/search.ts";
import { record } from "./support.ts";

/** Records from a server with so many slots, whose every answer takes 100 ms and starts after 10. */
function simulate(
  axis,
  load,
  { slots, count = axis === "rate" ? 400 : 4 * load, burstiness = null, failsAbove = Infinity, fields = {} },
) {
  const run = { ...record().run, planned: count, concurrency: axis === "rate" ? 0 : load };
  const dueAt = arrivalTimes({ kind: "rate", perS: load, burstiness }, 0, count);
  const records = [];
  for (let index = 0; index < count; index++) {
    const dueMs = axis === "rate" ? dueAt(index) : (records[index - load]?.endMs ?? 0);
    const startMs = Math.max(dueMs, records[index - slots]?.endMs ?? 0);
    const failure = load > failsAbove &&
      index === 0 && { outcome: "failed", error: { cause: "http-503", message: "" } };
    const times = { dueMs, sentMs: dueMs, chunksMs: [startMs + 10, startMs + 100], endMs: startMs + 100 };
    records.push(record({ run, index, ...times, ...failure, ...fields }));
  }
  return records;
}

function sweep({ axis = "concurrency", loads = DEFAULT_RANGES[axis], slo, percentile = "p99", requests, ...server }) {
  const plan = { axis, loads, objective: slo ? { slo, percentile } : null, requests };
  const points = [];
  for (let load = nextLoad(plan, points); load !== undefined; load = nextLoad(plan, points)) {
    const records = simulate(axis, load, server);
    const queueGrowth = axis === "rate" ? new QueueGrowth() : undefined;
    for (const each of records) queueGrowth?.add(each);
    points.push(judgePoint(load, buildReport(records, { maxErrorRate: 0, slo }), plan.objective, queueGrowth));
  }
  const facts = { subject: "a server", workload: "a workload", interrupted: false };
  return { ...concludeSweep(plan, points, facts), tried: points.map(({ load }) => load) };
}

test("a search doubles, then bisects, and answers in one sentence", () => {
  const found = sweep({ slots: 13, slo: { ttftMs: 50 } });
  expect(found).toMatchObject({ tried: [1, 2, 4, 8, 16, 12, 14, 13], best: 13, knee: 13 });
  expect(sweepText(found)).toMatchInlineSnapshot(`
    "Target    a server
    Workload  a workload
    SLO       TTFT p99 within 50 ms

    Concurrency     RPS  Tokens/s  TTFT p99 ms  TPOT p99 ms  E2E p99 ms  Goodput  Verdict
    1             10.00      20.0         10.0         90.0       100.0    10.00  valid, meets
    2             20.00      40.0         10.0         90.0       100.0    20.00  valid, meets
    4             40.00      80.0         10.0         90.0       100.0    40.00  valid, meets
    8             80.00     160.0         10.0         90.0       100.0    80.00  valid, meets
    12           120.00     240.0         10.0         90.0       100.0   120.00  valid, meets
    13           130.00     260.0         10.0         90.0       100.0   130.00  valid, meets, the knee, the answer
    14           112.00     224.0        110.0         90.0       200.0   104.00  valid, misses
    16           128.00     256.0        110.0         90.0       200.0   104.00  valid, misses

    few-samples: At concurrency 16 (also at 1, 2, 4, 8, 12, 13, 14): Too few requests (64) to estimate p99. Run at least 100 in all, with -n.

    The knee is at concurrency 13 (260 output tokens/s); the most load that keeps TTFT p99 within 50 ms is concurrency 13 (260 output tokens/s): at concurrency 14, TTFT p99 is 110 ms.
    "
  `);
});

test("a search finds the most load to within 5%, whatever it is", () => {
  for (const slots of [1, 2, 3, 7, 16, 17, 41, 100]) {
    const { best, tried } = sweep({ slots, slo: { ttftMs: 50 } });
    expect(best).toBeLessThanOrEqual(slots);
    expect(best).toBeGreaterThanOrEqual(slots / 1.05);
    expect(new Set(tried).size).toBe(tried.length);
  }
});

test("a search keeps to its range, and says when the answer lies outside", () => {
  expect(sweep({ slots: 99, loads: { from: 3, to: 20 }, slo: { ttftMs: 50 } })).toMatchObject({
    tried: [3, 6, 12, 20],
    knee: null,
    summary: expect.stringMatching(/^The knee is at or above concurrency 20 .* is at least concurrency 20 /),
  });
  expect(sweep({ slots: 2, loads: { from: 8, to: 64 }, slo: { ttftMs: 50 } })).toMatchObject({
    tried: [8],
    best: null,
    summary: expect.stringContaining("no load tried keeps TTFT p99 within 50 ms: at concurrency 8, TTFT p99 is 310 ms"),
  });
});

test("where the highest load holds, it is a lower bound, with the flag that looks higher", () => {
  const slo = { ttftMs: 50 };
  const text = sweepText(sweep({ slots: 99, loads: [2, 4], slo }));
  expect(text).toContain("valid, meets, the limit is at least this\n");
  expect(text).not.toContain("the answer");
  expect(text).toContain("(80 output tokens/s), the highest tried. To look higher, give -c 4..16.");
  expect(sweep({ slots: 99, loads: [4], slo, requests: 8 }).summary).toContain("-c 4..16 and -n 16 or more.");
  expect(sweep({ slots: 99, loads: [2, 4] }).summary).toMatch(/tokens\/s\)\. To look higher, give -c 4\.\.16\.$/);
  expect(sweep({ axis: "rate", slots: 99, loads: [0.5], count: 4 }).summary).toMatch(
    /keeps up with is at least 0.5 requests\/s .* give --rate 0.5\.\.2\.$/,
  );
});

test("where nobody counted tokens, a sweep goes by requests", () => {
  const fields = { tokenSource: "chunks", chunksMs: [1], outputTokens: 1 };
  expect(sweep({ slots: 1, fields })).toMatchObject({
    tried: [1, 2, 4],
    summary: expect.stringContaining("(10 requests/s)"),
  });
});

test("limits apply at the percentile, and failed requests miss them all", () => {
  const bestOf = (options) => sweep({ slots: 8, loads: [8, 10, 20], slo: { ttftMs: 50 }, ...options }).best;
  expect([bestOf({}), bestOf({ percentile: "p50" })]).toEqual([8, 10]);
  expect(sweep({ slots: 99, failsAbove: 5, slo: { ttftMs: 50 } })).toMatchObject({
    best: 5,
    summary: expect.stringContaining("at concurrency 6, 1 of 24 requests failed"),
  });
});

test("with no SLO, concurrency doubles until throughput levels off", () => {
  expect(sweep({ slots: 8 })).toMatchObject({
    tried: [1, 2, 4, 8, 16, 32],
    best: null,
    summary: "The knee is at concurrency 8 (160 output tokens/s).",
  });
  expect(sweep({ slots: 1 })).toMatchObject({ tried: [1, 2, 4], knee: 1 });
  expect(sweep({ slots: 1, loads: [4, 8] }).summary).toContain("at or below concurrency 4");
});

test.each([null, 1])(
  "a rate past capacity misses even where the run ends within the limits (gaps %s)",
  (burstiness) => {
    // Four slots serve 40 a second, and no run here is long enough to wait a minute.
    const { best, summary } = sweep({ axis: "rate", slots: 4, burstiness, slo: { ttftMs: 60_000 } });
    expect(best).toBeGreaterThan(36);
    expect(best).toBeLessThan(45);
    expect(summary).toContain("a queue builds");
  },
);

test("a search of rates goes down from its start only while requests overlap", () => {
  const loads = { from: 0.01, to: 1000, start: 64 };
  expect(sweep({ axis: "rate", slots: 1, loads, slo: { ttftMs: 50 } })).toMatchObject({ best: 10 });
  expect(sweep({ axis: "rate", slots: 9, loads, slo: { tpotMs: 50 } })).toMatchObject({
    tried: [64, 32, 16, 8, 4],
    best: null,
  });
});

test("a queue in a short run is not stated as a fact", () => {
  // Four slots serve 40 a second, yet these arrivals bunch toward the end.
  const at = (count) => sweep({ axis: "rate", loads: [34], slots: 4, burstiness: 1, count }).points[0].misses;
  expect(at(32)).toEqual([expect.stringMatching(/^a queue may be building.*only 32 requests/)]);
  expect(at(400)).toEqual([]);
});
