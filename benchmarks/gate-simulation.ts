// The regression gate on made-up runs, whose true change is known.
import { independentChange, interleavedChange, judgeChange } from "../src/bench/compare/change.ts";
import { worstDecision } from "../src/bench/compare/compare.ts";
import type { Decision } from "../src/bench/compare/types.ts";
import { seededRandom } from "../src/random.ts";

export interface Scenario {
  runs: number;
  /** Each metric's standard deviation between runs, as a share. The metrics' noises are independent: the hard case. */
  noise: number;
  /** The share by which one metric, taken in turn, is truly worse. */
  regression?: number;
  /** The chance that a run is 20 to 50% slower in every metric. */
  outliers?: number;
  /** The share by which the machine slows from the first run to the last. */
  drift?: number;
  interleaved?: boolean;
  threshold?: number;
}

const HIGHER_IS_BETTER = [true, false, false];

function trial(scenario: Scenario, worseMetric: number, random: () => number): Decision {
  const { runs, noise, regression = 0, outliers = 0, drift = 0, interleaved, threshold = 0.05 } = scenario;
  const normal = () => Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
  const slowness = [0, 1].map((side) =>
    Array.from({ length: runs }, (_, run) => {
      const turn = interleaved ? 2 * run + ((side + run) % 2) : side * runs + run;
      return (1 + (drift * turn) / (2 * runs - 1)) * (random() < outliers ? 1.2 + 0.3 * random() : 1);
    }),
  );
  const decisions = HIGHER_IS_BETTER.map((higherIsBetter, metric) => {
    const truth = metric === worseMetric ? 1 + (higherIsBetter ? -regression : regression) : 1;
    const [baseline = [], candidate = []] = slowness.map((side, index) =>
      side.map((slow) => (higherIsBetter ? 1 / slow : slow) * (index ? truth : 1) * (1 + noise * normal())),
    );
    const estimate = (interleaved ? interleavedChange : independentChange)(baseline, candidate);
    return judgeChange(estimate, { threshold, higherIsBetter, metricCount: HIGHER_IS_BETTER.length }).decision;
  });
  return worstDecision(decisions);
}

/** The share of comparisons that end in each decision. */
export function simulateGate(scenario: Scenario, trials: number): Record<Decision, number> {
  const random = seededRandom(1);
  const counts = { pass: 0, inconclusive: 0, regression: 0 };
  for (let index = 0; index < trials; index++) counts[trial(scenario, index % HIGHER_IS_BETTER.length, random)]++;
  return {
    pass: counts.pass / trials,
    inconclusive: counts.inconclusive / trials,
    regression: counts.regression / trials,
  };
}
