import { quantile } from "simple-statistics";
import { expect, test } from "vitest";
import { buildReport } from "../../src/bench/report/report.ts";
import { Samples } from "../../src/bench/report/samples.ts";
import { reportText } from "../../src/bench/report/text.ts";
import { BATCHERS, draws, runOnBatcher } from "./simulated-runs.ts";
import { record } from "./support.ts";

const computeMetrics = (records, options = {}) => buildReport(records, { maxErrorRate: 1, ...options });
const answer = (chunksMs, fields = {}) =>
  record({ chunksMs, endMs: chunksMs.at(-1), outputTokens: chunksMs.length, tokenSource: "usage", ...fields });
const failure = (error, endMs = 10) => record({ outcome: "failed", error: { message: "", ...error }, endMs });

test("shares are of the requests that ended, and the mean length of those that completed", () => {
  const failures = [{ cause: "http-500" }, { cause: "timeout" }, { cause: "lost-final", timedOut: true }].map((each) =>
    failure(each),
  );
  const records = [answer([1, 1000]), answer([1, 2, 1001]), ...failures, record({ outcome: "interrupted" })];
  const report = computeMetrics(records, { slowAfterMs: 1000 });
  expect(report).toMatchObject({ shares: { error: 0.6, timeout: 0.4, slow: 0.2 }, meanOutputTokens: 2.5 });
  expect(reportText(report, [], [])).toContain("3 failed (60.0%), 1 interrupted; 40.0% timed out; 20.0% took over 1 s");
});

test("the concurrency reached counts requests from when they were sent", () => {
  const spans = [
    [0, 400],
    [100, 200],
    [150, 400],
    [400, 1000],
  ];
  const { inFlight } = computeMetrics(spans.map(([sentMs, endMs]) => answer([endMs], { sentMs })));
  expect(inFlight).toEqual({ mean: 1.35, peak: 3 });
});

test("goodput needs every limit met, and a failure meets none", () => {
  const slo = { ttftMs: 100, tpotMs: 10, e2eMs: 115 };
  const [good, bad] = [
    [[100, 110], [100]],
    [
      [101, 102],
      [50, 61],
      [100, 108, 116],
    ],
  ];
  const records = [...[...good, ...bad].map((each) => answer(each)), failure({ cause: "server" }, 500)];
  expect(computeMetrics(records, { slo }).goodput).toEqual({ slo, rps: 4, share: 2 / 6 });
  expect(computeMetrics(records).goodput).toBeNull();
});

test.each([
  ["a prompt read at 512 tokens/s", [1000, 1100], [1, 1, 1]],
  ["a prompt read slower", [1001, 1100], [0, 0, 0]],
  ["a first gap of exactly a quarter second", [0, 250, 260], [1, 0, 0]],
  // (15/17 x 100 + 380) / (1 + 15/17) is 248.75.
  ["a later gap that the mean smooths", [0, 100, 480], [1, 1, 0]],
  ["one that it does not", [0, 100, 484], [1, 0, 0]],
])("FastGen's effective throughput, with %s", (_, chunksMs, counts) => {
  const { effectiveThroughput } = computeMetrics([answer(chunksMs, { inputTokens: 512, endMs: 2000 })]);
  expect(effectiveThroughput).toEqual(
    [2, 4, 6].map((tokensPerS, at) => ({ tokensPerS, rps: counts[at] / 2, share: counts[at] })),
  );
});

test("answers that are not streamed have only an end-to-end latency", () => {
  const report = computeMetrics([answer([80], { outputTokens: 9, run: { ...record().run, streamed: false } })]);
  expect(report).toMatchObject({
    ttftMs: null,
    tpotMs: null,
    itlMs: null,
    effectiveThroughput: null,
    e2eMs: { p50: 80 },
  });
});

test("a run in which no request has a TPOT meets no limit on it", () => {
  expect(computeMetrics([answer([100])], { slo: { tpotMs: 10 } }).goodput.share).toBe(0);
});

test.each([true, false])("whole answers that nobody counted give no token metrics (streamed: %s)", (streamed) => {
  const report = computeMetrics([
    answer([80], { tokenSource: "chunks", askedTokens: 10, run: { ...record().run, streamed } }),
  ]);
  expect(report).toMatchObject({ rps: 12.5, meanOutputTokens: null, outputTokensPerS: null, totalTokensPerS: null });
  expect(reportText(report, [], [])).toMatch(/^Tokens +not counted.*--tokenizer/m);
});

test("the report says who counted", () => {
  const report = computeMetrics([answer([1, 2]), answer([1, 2], { tokenSource: "chunks", inputSource: "workload" })]);
  expect(report.tokenSources).toEqual({ input: { usage: 1, workload: 1 }, output: { usage: 1, chunks: 1 } });
  expect(reportText(report, [], [])).toMatch(/^Counted by .*out: the server's usage and chunks/m);
});

test("past the samples that are kept, percentiles stay within 0.05%", () => {
  const { around } = draws(1);
  const values = Array.from({ length: 20_001 }, () => around(50, 2));
  const samples = new Samples(1000);
  for (const value of values) samples.add(value);
  expect(samples.exact).toBe(false);
  for (const share of [0.5, 0.9, 0.99]) expect(samples.quantile(share) / quantile(values, share)).toBeCloseTo(1, 3);
});

test("the order of the records changes no finding", () => {
  const server = { ...BATCHERS.GPU, slots: 2, stall: { atMs: 9000, forMs: 3000 } };
  const records = runOnBatcher({ concurrency: 16, count: 64, input: 100, output: 50 }, server);
  const [{ findings, inFlight }, reversed] = [records, records.toReversed()].map((each) => computeMetrics(each));
  expect(findings.map(({ code }) => code)).toEqual(["serialised", "stall", "few-samples"]);
  expect(reversed).toMatchObject({ findings, inFlight: { peak: inFlight.peak } });
});
