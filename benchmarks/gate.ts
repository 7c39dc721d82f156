// `npx tsx benchmarks/gate.ts`: how often the regression gate is right, on made-up runs.
import { percent } from "../src/bench/words.ts";
import { type Scenario, simulateGate } from "./gate-simulation.ts";

const TRIALS = 5000;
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
