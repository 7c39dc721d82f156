// `npx tsx benchmarks/gate.ts`: how often the regression gate is right, on made-up runs and slices.
import { percent } from "../src/bench/words.ts";
import { type Scenario, SLICE_SCENARIOS, simulateGate, simulateSlicedGate } from "./gate-simulation.ts";

const TRIALS = 5000;
const SLICED_TRIALS = 2000;
const CONDITIONS: [name: string, scenario: Partial<Scenario>][] = [
  ["3% noise", {}],
  ["3% noise, in turns", { interleaved: true }],
  ["5% of runs disturbed", { outliers: 0.05 }],
  ["10% of runs disturbed", { outliers: 0.1 }],
  ["10% drift", { drift: 0.1 }],
  ["10% drift, in turns", { drift: 0.1, interleaved: true }],
  ["10% drift and 5% disturbed, in turns", { drift: 0.1, outliers: 0.05, interleaved: true }],
  ["10% noise", { noise: 0.1 }],
  ["10% noise, in turns", { noise: 0.1, interleaved: true }],
];

console.log(
  "| Conditions | Runs a side | Unchanged: false alarm | Unchanged: pass | 15% worse: caught | 15% worse: pass |",
);
console.log("| --- | --- | --- | --- | --- | --- |");
for (const [name, conditions] of CONDITIONS) {
  for (const runs of [5, 10]) {
    const withRegression = (regression: number) =>
      simulateGate({ noise: 0.03, runs, regression, ...conditions }, TRIALS);
    const [same, worse] = [withRegression(0), withRegression(0.15)];
    console.log(
      `| ${name} | ${runs} | ${[same.regression, same.pass, worse.regression, worse.pass].map(percent).join(" | ")} |`,
    );
  }
}

console.log(
  "\n| Slices | Unchanged: false alarm | pass | called faster | pairs | 5% worse: false alarm | 10% worse: caught | pass | pairs |",
);
console.log(`|${" --- |".repeat(9)}`);
for (const [name, scenario] of Object.entries(SLICE_SCENARIOS)) {
  const withRegression = (regression: number) => simulateSlicedGate({ ...scenario, regression }, SLICED_TRIALS);
  const [same, edge, worse] = [withRegression(0), withRegression(0.05), withRegression(0.1)];
  const cells = [
    ...[same.regression, same.pass, same.faster].map(percent),
    same.pairs,
    ...[edge.regression, worse.regression, worse.pass].map(percent),
    worse.pairs,
  ];
  console.log(`| ${name} | ${cells.join(" | ")} |`);
}
