import { expect, test } from "vitest";
import { simulateGate } from "../../../benchmarks/gate-simulation.ts";
import { independentChange, interleavedChange, judgeChange, runsToSettle } from "../../../src/bench/compare/change.ts";

const LATENCY = { threshold: 0.05, higherIsBetter: false, metricCount: 3 };
const THROUGHPUT = { ...LATENCY, higherIsBetter: true };
const near = (...values) => values.map((value) => expect.closeTo(value, 6));
const around = (centre, count = 5) => Array.from({ length: count }, (_, run) => centre * (1 + 0.001 * (run % 5)));

test("intervals are those of SciPy's ttest_ind(equal_var=False) and ttest_rel, on logarithms", () => {
  const apart = judgeChange(independentChange([101, 98, 104, 99, 96], [108, 115, 104, 112, 118, 109]), LATENCY);
  expect([apart.change, ...apart.interval]).toEqual(near(0.11390837, 0.06759057, 0.16223568));
  const inTurns = judgeChange(interleavedChange([100, 110, 120, 130], [103, 112, 125, 133]), LATENCY);
  expect(inTurns.interval).toEqual(near(0.01630232, 0.04022405));
});

test.each([
  [LATENCY, 104.5, "pass"],
  [LATENCY, 105, "inconclusive"],
  [LATENCY, 105.5, "regression"],
  [LATENCY, 50, "pass"],
  [THROUGHPUT, 95.5, "pass"],
  [THROUGHPUT, 95, "inconclusive"],
  [THROUGHPUT, 94.5, "regression"],
  [THROUGHPUT, 200, "pass"],
])("the threshold is a share of the baseline, in the direction that is worse: %j, 100 to %d", (gate, to, decision) => {
  expect(judgeChange(independentChange(around(100), around(to)), gate).decision).toBe(decision);
});

test("runs with no noise at all are judged by the threshold alone", () => {
  const decisionAt = (value) => judgeChange(independentChange([100, 100], [value, value]), LATENCY).decision;
  expect([100, 104, 106].map(decisionAt)).toEqual(["pass", "pass", "regression"]);
});

test("one run a side settles nothing, and a lone run borrows the other side's noise", () => {
  expect(judgeChange(independentChange([100], [300]), LATENCY)).toEqual({
    decision: "inconclusive",
    change: near(2)[0],
  });
  expect(judgeChange(independentChange(around(100), [120]), LATENCY).decision).toBe("regression");
  expect(judgeChange(independentChange([80, 90, 100, 110, 120], [120]), LATENCY).decision).toBe("inconclusive");
});

test("one disturbed run in five is set aside, and a second is not", () => {
  const once = independentChange(around(100), [100, 101, 140, 99, 100]);
  expect(once.candidate).toMatchObject({ setAside: [2], value: expect.closeTo(100, 1) });
  expect(judgeChange(once, LATENCY).decision).toBe("pass");
  expect(judgeChange(independentChange(around(100), [100, 139, 140, 99, 100]), LATENCY).decision).toBe("inconclusive");
});

test("slow runs that only the candidate keeps having are its own", () => {
  const sometimesSlow = around(100, 20).map((value, run) => (run % 5 === 0 ? 1.5 * value : value));
  const estimate = independentChange(around(100, 20), sometimesSlow);
  expect(estimate.candidate.setAside).toEqual([]);
  expect(judgeChange(estimate, LATENCY).decision).not.toBe("pass");
});

test("the runs advised are about as many as settle it", () => {
  // Both sides have a deviation of 3%, and no change.
  const runs = [-1, -1, 0, 1, 1].map((luck) => 100 * Math.exp(0.03 * luck));
  const advised = runsToSettle(independentChange(runs, runs), { ...LATENCY, threshold: 0.03 });
  expect(advised).toBe(14);
  // The simulation needs each of three metrics to pass.
  const eachPasses = Math.cbrt(simulateGate({ runs: advised, noise: 0.03, threshold: 0.03 }, 300).pass);
  expect(eachPasses).toBeGreaterThan(0.75);
  expect(eachPasses).toBeLessThan(0.88);
  expect(
    runsToSettle(
      independentChange(
        runs,
        runs.map((value) => 1.05 * value),
      ),
      LATENCY,
    ),
  ).toBeUndefined();
});

test.each([false, true])("at noise of 0.03 the gate meets its targets (in turns: %s)", (interleaved) => {
  const simulated = (scenario) => simulateGate({ noise: 0.03, interleaved, ...scenario }, 900);
  expect(simulated({ runs: 5 }).regression).toBeLessThanOrEqual(0.01);
  expect(simulated({ runs: 5, regression: 0.15 }).regression).toBeGreaterThanOrEqual(0.95);
  expect(simulated({ runs: 10 }).pass).toBeGreaterThanOrEqual(0.85);
});

test("disturbed runs and heavy noise make it unsure, not wrong", () => {
  const disturbed = simulateGate({ runs: 5, noise: 0.03, outliers: 0.05, regression: 0.15 }, 600);
  expect(disturbed.regression).toBeGreaterThan(0.82);
  expect(disturbed.pass).toBeLessThan(0.005);
  expect(simulateGate({ runs: 5, noise: 0.03, outliers: 0.05 }, 600).regression).toBeLessThanOrEqual(0.01);
  expect(simulateGate({ runs: 5, noise: 0.15 }, 900).regression).toBeLessThanOrEqual(0.01);
});

test("drift fools runs made apart, and not runs made in turns", () => {
  const falseAlarms = (interleaved) => simulateGate({ runs: 6, noise: 0.03, drift: 0.3, interleaved }, 300).regression;
  expect(falseAlarms(false)).toBeGreaterThan(0.5);
  expect(falseAlarms(true)).toBeLessThanOrEqual(0.01);
});
