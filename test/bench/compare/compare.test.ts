import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { compareRuns } from "../../../src/bench/compare/compare.ts";
import { metricNamed } from "../../../src/bench/compare/metrics.ts";
import { readRuns } from "../../../src/bench/compare/runs.ts";
import { InputError } from "../../../src/errors.ts";
import { scratchFile, scratchFolder } from "../support.ts";
import { result, results, side } from "./support.ts";

const compare = (before, after, options = {}) =>
  compareRuns(side("main", before), side("branch", after), { threshold: 0.05, ...options });
const decisionsOf = ({ figures }) => Object.fromEntries(figures.map(({ name, decision }) => [name, decision]));
const limit = (name, value) => ({ metric: metricNamed(name, "p99"), value });

test("each metric is judged, and the worst decides", () => {
  expect(compare(results(), results())).toMatchObject({ decision: "pass", notes: [], interleaved: false });
  const comparison = compare(results(), results({ throughput: 800, ttft: 50, tpot: 10.5 }));
  expect(decisionsOf(comparison)).toEqual({ throughput: "regression", "ttft.p50": "pass", "tpot.p50": "inconclusive" });
  expect(comparison.summary).toBe(
    "Regression: Output throughput fell 20.0% (-20.7% to -19.3%), beyond the threshold of 5%. " +
      "The candidate is faster in part: TTFT p50 fell 50.0% (-50.5% to -49.5%).",
  );
});

test("an inconclusive comparison says what would settle it", () => {
  expect(compare([result()], [result({ ttft: 300 })]).summary).toMatch(/one run a side the noise is unknown.*--runs 5/);
  expect(compare(results(), results({ ttft: 104.5 })).summary).toMatch(
    /^Inconclusive: TTFT p50 .* About \d\d runs a side/,
  );
  expect(compare(results(), results({ ttft: 105 })).summary).toContain("too near the threshold");
  const few = (...ttfts) => ttfts.map((ttft) => result({ ttft }));
  expect(compare(few(100, 105, 95), few(115, 125, 135)).summary).toMatch(/A regression is likely.* About \d runs/);
});

test("end-to-end latency stands in where answers were not streamed", () => {
  const whole = () => results({ ttft: null, tpot: null });
  expect(decisionsOf(compare(whole(), whole()))).toEqual({ throughput: "pass", "e2e.p50": "pass" });
  expect(Object.keys(decisionsOf(compare(results(), results({ tpot: 0 }))))).toEqual([
    "throughput",
    "ttft.p50",
    "e2e.p50",
  ]);
  expect(() => compare(whole(), whole(), { metrics: [metricNamed("ttft", "p50")] })).toThrow(
    /no TTFT p50 in .*--metrics/,
  );
  expect(() => compare(whole(), whole(), { limits: [limit("ttft", 1)] })).toThrow(/no TTFT p99 in branch.*--limit/);
});

test("limits bound the candidate's median run, even with one run a side", () => {
  const limits = [limit("ttft", 400), limit("throughput", 1000)];
  const met = compare(results(), results(), { limits });
  expect(met.decision).toBe("pass");
  expect(met.notes[0]).toBe("TTFT p99 broke its limit of 400 ms in 2 of 5 runs, but not at their median.");
  expect(compare([result()], [result({ ttft: 101, throughput: 999 })], { limits })).toMatchObject({
    decision: "regression",
    summary:
      "Limit broken: TTFT p99 is 404 ms, over its limit of 400 ms. " +
      "Limit broken: Output throughput is 999 tokens/s, under its limit of 1,000 tokens/s.",
  });
});

const rate = (perS) => ({ kind: "rate", perS, burstiness: 1 });

test.each([
  [{ concurrency: 16 }, "concurrency is 8 against 16"],
  [{ command: "throughput" }, "command is stress against throughput"],
  [{ load: rate(5) }, "load is a closed loop against 5 requests/s (Poisson)"],
  [{ stream: false }, "stream is true against false"],
  [{ temperature: 0.7 }, "temperature is not set against 0.7"],
  [{ extraBody: { n: 2 } }, 'extraBody is {} against {"n":2}'],
  [{ workload: "def", dataset: "code.json" }, "dataset is chat.json against code.json"],
  [{ workload: "def", seed: 1 }, "seed is not set against 1"],
  [{ workload: "def" }, "the prompts or their lengths differ, though both name chat.json"],
])("another workload is refused by name: %j", (settings, difference) => {
  const refusal = expect.objectContaining({ name: "InputError", message: expect.stringContaining(difference) });
  expect(() => compare(results(), results({ settings }))).toThrow(refusal);
  expect(() => compare([...results(), result({ settings })], results())).toThrow(/main\/1.json with main\/6.json/);
});

test("the seed matters where it sets the arrivals, and neither a path nor the order of keys does", () => {
  const at = (settings) => results({ settings });
  expect(() => compare(at({ load: rate(5), seed: 0 }), at({ load: rate(5), seed: 1 }))).toThrow("seed is 0 against 1");
  const moved = at({ dataset: "../chat.json", extraBody: { b: 1, a: 2 } });
  expect(compare(at({ extraBody: { a: 2, b: 1 } }), moved).decision).toBe("pass");
});

test("unsound runs and copies are refused", () => {
  const findings = [{ code: "errors", message: "3 requests failed" }];
  expect(() => compare(results(), [result({ verdict: "invalid", findings })])).toThrow(
    /branch\/1.json: the run is invalid.*\n {2}errors: 3 requests failed/,
  );
  expect(() => compare([result({ interrupted: true })], results())).toThrow("main/1.json: the run was interrupted");
  expect(() => compare(results(), results({ verdict: "suspect" }), { strict: true })).toThrow("the run is suspect");
  const saved = results();
  expect(() => compare(saved, [saved[2]])).toThrow("branch/1.json is a copy of main/3.json");
});

test("what may explain a change is noted", () => {
  const engine = (threads, blockCount) => ({ info: { threads, blockCount } });
  const { notes } = compare(
    results({ engine: engine(2, 100) }),
    results({
      engine: engine(1, 101),
      settings: { model: "other" },
      environment: { cpu: "Zen 4", cores: 2, gpu: "only a later version tells" },
      verdict: "suspect",
      findings: ["client-lag", "few-samples"].map((code) => ({ code, message: "" })),
    }),
  );
  expect(notes).toEqual([
    "The sides differ in environment: cpu is Zen 3 against Zen 4.",
    "The sides differ in settings: model is m against other; threads is 2 against 1.",
    "Of the candidate's runs, 5 of 5 had the verdict suspect (client-lag).",
  ]);
  expect(compare(results(), [...results(), result({ ttft: 150 })]).notes).toEqual([
    "Set aside for TTFT p50, as an outlier or its partner: branch/6.json.",
  ]);
});

const finding = (code, fields = {}) => ({ verdict: "suspect", findings: [{ code, message: "" }], ...fields });
const tokens = (input, output, cached = 0) => ({ tokens: { input, output, cached } });
const hits = (count) => ({ serverMetrics: { prefixCache: { hits: count, queries: 5000 } } });

test.each([
  [{}, tokens(5000, 9000), "Answers had 100.0 tokens on average against 90.0"],
  [{}, tokens(5000, 11_000), "Answers had 100.0 tokens on average against 110.0"],
  [{}, tokens(4000, 10_000), "Prompts had 50.0 tokens on average against 40.0"],
  [
    tokens(800_000, 10_000),
    { ...tokens(205_000, 10_000), settings: { model: "other" } },
    "8,000.0 tokens on average against 2,050.0",
  ],
  [
    {},
    { ...tokens(4500, 9000), requests: { sent: 100, completed: 90, failed: 10 } },
    "0.0% of requests failed against 10.0%",
  ],
  ...[
    "short-input",
    "short-output",
    "long-output",
    "token-count",
    "cache-warm",
    "buffered-stream",
    "cut-off",
    "a-later-one",
  ].map((code) => [{}, finding(code), `The candidate has the finding ${code}`]),
  [
    finding("cache-warm", tokens(5000, 10_000, 100)),
    finding("cache-warm", tokens(5000, 10_000, 4000)),
    "finding cache-warm",
  ],
  [finding("cache-warm", hits(600)), finding("cache-warm", hits(4700)), "finding cache-warm"],
  [finding("token-count"), finding("token-count"), "The candidate has the finding token-count"],
  [finding("client-lag"), {}, "The baseline has the finding client-lag"],
])("an unfair comparison does not pass: %j against %j", (baseline, candidate, reason) => {
  const { decision, summary, unfair, figures } = compare(results(baseline), results(candidate));
  expect(unfair).toEqual([expect.stringContaining(reason)]);
  expect(summary).toContain(reason);
  expect([decision, ...figures.map((each) => each.decision)]).toEqual(Array(4).fill("inconclusive"));
  expect(compare(results(baseline), results({ ...candidate, ttft: 150 })).decision).toBe("regression");
});

test.each([
  [{}, finding("client-lag")],
  [finding("short-output"), finding("short-output")],
  [finding("cache-warm", hits(600)), finding("cache-warm", hits(600))],
  [{}, { ...tokens(8000, 10_000), settings: { model: "with a longer template" } }],
  [{}, tokens(5100, 10_000, 4000)],
  [{ settings: { durationS: 60 } }, { ...tokens(5200, 10_400), settings: { durationS: 60 } }],
])("what does not favour the candidate leaves it a pass: %j against %j", (baseline, candidate) => {
  expect(compare(results(baseline), results(candidate))).toMatchObject({ decision: "pass", unfair: [] });
});

test("saved runs that took turns are judged in pairs", () => {
  const drift = [100, 110, 120, 130];
  const apart = [0, 1].map(() => drift.map((ttft) => result({ ttft })));
  expect(compare(...apart)).toMatchObject({ interleaved: false, decision: "inconclusive" });
  const pairs = drift.map((ttft, turn) => {
    const pair = [result({ ttft }), result({ ttft })];
    return turn % 2 ? pair.reverse() : pair;
  });
  const inTurns = [0, 1].map((which) => pairs.map((pair) => pair[which]));
  expect(compare(...inTurns)).toMatchObject({ interleaved: true, decision: "pass" });
});

test("a side is a result, a result of several runs, or a folder of either, in the order run", () => {
  const folder = scratchFolder();
  const [first, second, third] = [1, 2, 3].map((throughput) => result({ throughput }));
  writeFileSync(join(folder, "a.JSON"), `\uFEFF${JSON.stringify(third, null, 2).replaceAll("\n", "\r\n")}`);
  writeFileSync(join(folder, "b.json"), JSON.stringify({ ...result(), runs: [first, second] }));
  for (const name of ["records.jsonl", "._b.json"]) writeFileSync(join(folder, name), "no result");
  expect(readRuns(folder).runs.map(({ outputTokensPerS, source }) => [outputTokensPerS, source])).toEqual([
    [1, `run 1 of ${join(folder, "b.json")}`],
    [2, `run 2 of ${join(folder, "b.json")}`],
    [3, join(folder, "a.JSON")],
  ]);
  mkdirSync(join(folder, "empty"));
  expect(() => readRuns(join(folder, "empty"))).toThrow("has no .json file");
});

test.each([
  ["", "is empty"],
  [JSON.stringify(result()).slice(0, 99), "cut off"],
  ["null", "not a result of llmbench"],
  ['{"mean_ttft_ms": 5}', "not a result of llmbench"],
  ['{"schema": 2}', "has schema 2"],
  [JSON.stringify(result({ run: { id: "old", originMs: 1 } })), "saved before format 1"],
  ['{"schema": 1, "kind": "sweep"}', "is a saved sweep"],
  [JSON.stringify(result({ outputTokensPerS: "fast" })), 'no usable "outputTokensPerS"'],
  [JSON.stringify({ ...result(), runs: [null] }), "run 1 of"],
])("a file that is no result is refused: %#", (content, cause) => {
  const path = scratchFile(content);
  expect(() => readRuns(path)).toThrow(cause);
  expect(() => readRuns(path)).toThrow(InputError);
});
