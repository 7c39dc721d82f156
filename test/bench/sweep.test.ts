import { expect, test } from "vitest";
import { planDeployment } from "../../src/bench/sweep/cost.ts";
import { sweepText } from "../../src/bench/sweep/formats.ts";
import { onQueue, simulate, sweep } from "./sweep-support.ts";

test("a search doubles, bisects and confirms, and its answer comes first", () => {
  const found = sweep({ slots: 13, slo: { ttftMs: 50 } });
  expect(found).toMatchObject({ tried: [1, 2, 4, 8, 16, 12, 14, 13], best: 13, knee: 13 });
  expect(sweepText(found)).toMatchInlineSnapshot(`
    "Capacity is concurrency 13.
    It kept TTFT p99 within 50 ms in a run of 1,000 requests in 7.7 s.
    This load is 100% of saturation, which is at 130 requests/s.
    At concurrency 14, TTFT p99 is 110 ms.
    At capacity, it gives 259.7 output tokens/s and 11.11 tokens/s for each user.
    The knee is at concurrency 13 (259.7 output tokens/s).

    Target    a server
    Workload  a workload
    SLO       TTFT p99 within 50 ms

    Concurrency  Requests     RPS  Tokens/s  Per user  TTFT p99 ms  TPOT p99 ms  E2E p99 ms  Goodput  Verdict
    1                  36   10.00      20.0      11.1         10.0         90.0       100.0    10.00  valid, meets
    2                  40   20.00      40.0      11.1         10.0         90.0       100.0    20.00  valid, meets
    4                  48   40.00      80.0      11.1         10.0         90.0       100.0    40.00  valid, meets
    8                  64   80.00     160.0      11.1         10.0         90.0       100.0    80.00  valid, meets
    12                 80  114.29     228.6      11.1         10.0         90.0       100.0   114.29  valid, meets
    13                 84  120.00     240.0      11.1         10.0         90.0       100.0   120.00  valid, meets
    13              1,000  129.87     259.7      11.1         10.0         90.0       100.0   129.87  valid, meets, the knee, the answer
    14                 88  125.71     251.4      11.1        110.0         90.0       200.0   117.14  valid, misses
    16                 96  120.00     240.0      11.1        110.0         90.0       200.0    93.75  valid, misses
    "
  `);
});

test("a rate is confirmed below the limit, though short runs meet the SLO at saturation", () => {
  const { capacity, summary, points } = sweep(onQueue(0));
  expect(capacity).toMatchObject({ confirmed: true, saturation: { rate: expect.closeTo(19.5, 0), reached: true } });
  expect(capacity.load).toSatisfy((load) => load > 0.85 * 17.4 && load < 17.4);
  expect(points.find(({ stage }) => stage === "confirm").result.requests.sent).toBeGreaterThanOrEqual(1000);
  expect(summary).toMatch(
    /^Capacity is [\d.]+ requests\/s\. It kept .* This load is \d+% of saturation, which is at 19\.\d /,
  );
  expect(sweep({ ...onQueue(0), loads: [19.5] }).summary).toMatch(/^Capacity is at least 19.5 .*\(not confirmed\)\. /);
});

test("replicas are whole, and the cost is that of the load which each really gets", () => {
  const replica = { rate: 10, outputTokensPerS: 1000, totalTokensPerS: 5000 };
  expect(planDeployment(replica, { targetRate: 25, pricePerHour: 3.6 })).toMatchObject({
    replicas: 3,
    costPerMillionOutputTokens: expect.closeTo(1.2),
    costPerMillionTotalTokens: expect.closeTo(0.24),
  });
  expect(planDeployment(replica, { pricePerHour: 3.6 })).toMatchObject({ replicas: 1, costPerMillionOutputTokens: 1 });
  expect(planDeployment({ ...replica, rate: 0.7 }, { targetRate: 2.1 }).replicas).toBe(3);
});

test("without a target rate, the cost is the one that report gives: the price over the measured tokens", () => {
  const { deployment, points } = sweep({
    axis: "rate",
    slots: 4,
    loads: [10],
    count: 5,
    pricing: { pricePerHour: 3.6 },
  });
  expect(deployment).toMatchObject({
    ratePerReplica: 10,
    costPerMillionOutputTokens: expect.closeTo(1000 / points[0].result.outputTokensPerS),
  });
});

test("a rate of sessions is priced by the tokens of whole sessions", () => {
  const twoTurns = (records) => records.flatMap((each) => [each, { ...each, turn: 1 }]);
  const run = (load, count) => twoTurns(simulate("rate", load, count, { slots: 4 }));
  const pricing = { targetRate: 25, pricePerHour: 0.12 };
  // 25 sessions a second are 100 output tokens a second.
  expect(sweep({ axis: "rate", loads: [10], run, pricing }).summary).toContain(
    "takes 3 replicas, at 8.333 requests/s each. At 0.12 an hour for each replica, that load costs 0.36 an hour: " +
      "1.00 per million output tokens, or 0.167 per million total (input + output) tokens.",
  );
});

test("a search keeps to its range, and says when the answer lies outside", () => {
  expect(sweep({ slots: 99, loads: { from: 3, to: 20 }, slo: { ttftMs: 50 } })).toMatchObject({
    tried: [3, 6, 12, 20],
    knee: null,
    summary: expect.stringMatching(/^Capacity is at least concurrency 20\. .* The knee is at or above concurrency 20 /),
  });
  expect(sweep({ slots: 2, loads: { from: 8, to: 64 }, slo: { ttftMs: 50 } })).toMatchObject({
    points: [{ load: 8 }],
    best: null,
    summary: expect.stringContaining("No load tried keeps TTFT p99 within 50 ms. At concurrency 8, TTFT p99 is 310 ms"),
  });
});

test("where the highest load holds, it is a lower bound, with the flag that looks higher", () => {
  const slo = { ttftMs: 50 };
  const text = sweepText(sweep({ slots: 99, loads: [2, 4], slo }));
  expect(text).toContain("valid, meets, the limit is at least this\n");
  expect(text).not.toContain("the answer");
  expect(text).toContain("To look higher, give -c 4..16.");
  expect(sweep({ slots: 99, loads: [4], slo, count: 8 }).summary).toContain("-c 4..16 and -n 16 or more.");
  expect(sweep({ slots: 99, loads: [2, 4] }).summary).toMatch(/tokens\/s\)\. To look higher, give -c 4\.\.16\.$/);
  expect(sweep({ axis: "rate", slots: 99, loads: [0.5], count: 4 }).summary).toMatch(
    /^Capacity is at least 0.5 requests\/s .* give --rate 0.5\.\.2\.$/,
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
    summary: expect.stringContaining("At concurrency 6, 1 of 56 requests failed"),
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

test.each([null, 1])("a rate past capacity misses though its run ends within the limits (gaps %s)", (burstiness) => {
  // Four slots serve 40 a second, and no run here is long enough to wait a minute.
  const { best, summary } = sweep({ axis: "rate", slots: 4, burstiness, count: 400, slo: { ttftMs: 60_000 } });
  expect(best).toBeGreaterThan(36);
  expect(best).toBeLessThan(45);
  expect(summary).toContain("a queue builds");
});

test("a search of rates goes down from its start only while requests overlap", () => {
  const search = { axis: "rate", loads: { from: 0.01, to: 1000, start: 64 }, count: 400 };
  expect(sweep({ ...search, slots: 1, slo: { ttftMs: 50 } })).toMatchObject({ best: 10 });
  expect(sweep({ ...search, slots: 9, slo: { tpotMs: 50 } })).toMatchObject({ tried: [64, 32, 16, 8, 4], best: null });
});

test("a queue in a short run is not stated as a fact", () => {
  // Four slots serve 40 a second, yet these arrivals bunch toward the end.
  const at = (count) => sweep({ axis: "rate", loads: [34], slots: 4, burstiness: 1, count }).points[0].misses;
  expect(at(32)).toEqual([expect.stringMatching(/^a queue may be building.*only 32 requests/)]);
  expect(at(400)).toEqual([]);
});
