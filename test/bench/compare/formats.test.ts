import { expect, test } from "vitest";
import { compareRuns } from "../../../src/bench/compare/compare.ts";
import { benchmarkActionEntries, vllmResult } from "../../../src/bench/compare/exports.ts";
import { comparisonJunit, comparisonMarkdown, comparisonText } from "../../../src/bench/compare/formats.ts";
import { defaultMetrics, metricNamed } from "../../../src/bench/compare/metrics.ts";
import { results, side } from "./support.ts";

const comparisonOf = (name = "branch") =>
  compareRuns(side("main", results()), side(name, results({ throughput: 800, tpot: 10.5 })), {
    threshold: 0.05,
    limits: [{ metric: metricNamed("e2e", "p99"), value: 5000 }],
  });

test("the terminal shows each metric with its interval, and ends in the decision", () => {
  expect(comparisonText(comparisonOf())).toMatchInlineSnapshot(`
    "Baseline   main (5 runs)
    Candidate  branch (5 runs)
    Workload   chat.json, 100 requests, concurrency 8

    Metric                   Baseline     Candidate  Change      90% interval  Decision
    Output throughput  1,000 tokens/s  800 tokens/s  -20.0%  -20.7% to -19.3%  regression
    TTFT p50                   100 ms        100 ms    0.0%    -0.9% to +0.9%  pass
    TPOT p50                    10 ms       10.5 ms   +5.0%    +4.0% to +6.0%  inconclusive

    Metric                     Limit  Candidate  Decision
    End-to-end p99  at most 5,000 ms   4,400 ms  met

    Regression: Output throughput fell 20.0% (-20.7% to -19.3%), beyond the threshold of 5%.
    "
  `);
});

test("a name stays text in Markdown and in XML", () => {
  const comparison = comparisonOf("[a](b)|<img>@team\n# \u0001&");
  expect(comparisonMarkdown(comparison)).toContain(
    "- Candidate: \\[a\\](b)\\|\\<img\\>@&#8203;team #&#8203; \\& (5 runs)\n",
  );
  expect(comparisonJunit(comparison, false)).toContain("[a](b)|&lt;img&gt;@team #  &amp;");
});

test("Markdown has the tables", () => {
  expect(comparisonMarkdown(comparisonOf())).toContain(
    "| --- | --: | --: | --: | --: | --- |\n" +
      "| Output throughput | 1,000 tokens/s | 800 tokens/s | -20.0% | -20.7% to -19.3% | **regression** |\n",
  );
});

test("in JUnit a regression fails, and an inconclusive metric is skipped unless it is to fail", () => {
  const outcomes = (xml) =>
    [...xml.matchAll(/<testcase .*name="(.+?)".*\n *<([\w-]+)/g)].map((match) => match.slice(1));
  const xml = comparisonJunit(comparisonOf(), false);
  expect(outcomes(xml)).toEqual([
    ["Output throughput", "failure"],
    ["TTFT p50", "system-out"],
    ["TPOT p50", "skipped"],
    ["End-to-end p99 limit", "system-out"],
  ]);
  expect(xml).toContain('tests="4" failures="1" errors="0" skipped="1"');
  expect(comparisonJunit(comparisonOf(), true)).toContain('tests="4" failures="2" errors="0" skipped="0"');
});

test("vLLM's keys hold the median run's metrics, and none that the runs lack", () => {
  const settings = { protocol: "openai-completions", concurrency: 0, load: { kind: "rate", perS: 4, burstiness: 0.5 } };
  const exported = vllmResult(side("branch", results({ tpot: null, settings })).runs);
  expect(exported).toMatchObject({
    date: "20300102-030405",
    backend: "openai",
    request_rate: 4,
    burstiness: 0.5,
    max_concurrency: null,
    completed: 100,
    failed: 0,
    output_throughput: 1000,
    median_ttft_ms: 100,
    p99_e2el_ms: 4400,
  });
  expect(Object.keys(exported).filter((key) => /tpot|itl/.test(key))).toEqual([]);
});

test("vLLM's keys include each latency's standard deviation", () => {
  const saved = results();
  for (const { ttftMs } of saved) ttftMs.std = 7;
  expect(vllmResult(side("branch", saved).runs)).toMatchObject({ std_ttft_ms: 7, std_tpot_ms: 2.5, std_e2el_ms: 275 });
});

test("for github-action-benchmark, smaller is better in every entry", () => {
  const { runs } = side("branch", results({ throughput: 500 }));
  expect(benchmarkActionEntries(runs, defaultMetrics(runs))).toMatchObject([
    { name: "Output throughput, inverted", unit: "ms/token", value: 2, range: "± 0.02" },
    { name: "TTFT p50", unit: "ms", value: 100, extra: expect.stringContaining("the median of 5 runs") },
    { name: "TPOT p50", unit: "ms", value: 10 },
  ]);
});
