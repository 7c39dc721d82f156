import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { runSequentialGate, SLICE_SCENARIOS, simulateSlicedGate } from "../../../benchmarks/gate-simulation.ts";
import { criticalSequentialT, judgeSlices } from "../../../src/bench/compare/sequential.ts";
import { packagePath } from "../../../src/paths.ts";

const LATENCY = { threshold: 0.05, higherIsBetter: false, metricCount: 3 };
const times = (count, at) => Array.from({ length: count }, (_, slice) => at(slice));

test.each([
  [9, 0.1],
  [25, 0.002],
])("at the critical t of %i values, the likelihood ratio is 1 / %f by numerical integration", (count, risk) => {
  // A sample with that t and a sum of squares of 1. Its likelihood is averaged over the scale, with the prior 1 / scale.
  const t = criticalSequentialT(count, risk);
  const sum = Math.sqrt((count * t ** 2) / (count - 1 + t ** 2));
  const integrate = (from, to, at) =>
    times(400, (step) => at(from + ((to - from) * step) / 400) * (to - from)).reduce((a, b) => a + b) / 400;
  const likelihood = (effect) =>
    integrate(
      0,
      20,
      (precision) =>
        precision ** (count - 1) * Math.exp(effect * precision * sum - (precision ** 2 + count * effect ** 2) / 2),
    );
  const averaged = integrate(
    -8,
    8,
    (effect) => (likelihood(effect) * Math.exp(-(effect ** 2) / 2)) / Math.sqrt(2 * Math.PI),
  );
  expect((averaged / likelihood(0)) * risk).toBeCloseTo(1, 4);
});

test("with drift, correlation and heavy tails, a change of exactly the threshold raises under 1% of alarms", () => {
  const scenario = { ...SLICE_SCENARIOS["All of these"], regression: 0.05, mostPairs: 60 };
  expect(simulateSlicedGate(scenario, 200).regression).toBeLessThan(0.01);
});

test("through 20% drift, unchanged code passes and 10% is caught, each well before the limit", () => {
  const [same, worse] = [0, 0.1].map((regression) =>
    simulateSlicedGate({ ...SLICE_SCENARIOS["5% noise, 20% drift"], regression }, 20),
  );
  expect([same.pass, same.faster, worse.regression]).toEqual([1, 0, 1]);
  expect(Math.max(same.pairs, worse.pairs)).toBeLessThan(120);
});

test("neighbours that agree count for less than the same values shuffled", () => {
  const width = (at) => {
    const { interval } = judgeSlices(
      times(100, () => 100),
      times(100, at),
      LATENCY,
    );
    return interval[1] - interval[0];
  };
  const inSpells = width((slice) => (slice % 20 < 10 ? 95 : 105));
  expect(inSpells).toBeGreaterThan(1.5 * width((slice) => (slice % 2 === 0 ? 95 : 105)));
});

test("one stall on each side hides no regression, but a candidate that keeps stalling does not pass", () => {
  const stalling = (usual, every, first) =>
    times(200, (slice) => (slice % every === first ? 1000 : usual + (slice % 3)));
  expect(judgeSlices(stalling(100, 200, 5), stalling(110, 200, 50), LATENCY).decision).toBe("regression");
  expect(judgeSlices(stalling(100, 200, 5), stalling(100, 200, 50), LATENCY).decision).toBe("pass");
  expect(judgeSlices(stalling(100, 200, 5), stalling(100, 50, 7), LATENCY)).toMatchObject({
    decision: "inconclusive",
    hasSlowSlices: true,
  });
});

// Three servers of SmolLM2-135M took turns on two cores, each with one request of 16 tokens in and 5 out. The third
// had the model of benchmarks/larger-model.ts. The rows have each one's first and last token, over 6 s a server.
test("on recorded slices of real servers, it is right or inconclusive", () => {
  const [, ...lines] = readFileSync(packagePath("test/fixtures/gate/slices.csv"), "utf8").trim().split("\n");
  function replay(baseline, candidate) {
    const rows = lines.map((line) => line.split(",").map(Number));
    const read = ([firstMs, lastMs]) => [1 / lastMs, firstMs, lastMs - firstMs];
    const nextPair = () => {
      const row = rows.shift();
      const [before, after] = [baseline, candidate].map((server) => read(row.slice(2 * server)));
      return before.map((value, metric): [number, number] => [value, after[metric]]);
    };
    const { decision, isFaster } = runSequentialGate(nextPair, lines.length);
    return isFaster ? "faster" : decision;
  }
  expect([replay(0, 1), replay(1, 2), replay(2, 0)]).toEqual(["pass", "regression", "faster"]);
  expect(replay(1, 0)).toMatch(/pass|inconclusive/);
  expect(replay(0, 2)).toMatch(/regression|inconclusive/);
});
