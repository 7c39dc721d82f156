// The regression gate on made-up runs and slices, whose true change is known.
import { median } from "simple-statistics";
import { independentChange, interleavedChange, judgeChange } from "../src/bench/compare/change.ts";
import { worstDecision } from "../src/bench/compare/compare.ts";
import { isSettled, judgeSlices, pairsAtNextLook } from "../src/bench/compare/sequential.ts";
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

function normalFrom(random: () => number): () => number {
  return () => Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
}

function trial(scenario: Scenario, worseMetric: number, random: () => number): Decision {
  const { runs, noise, regression = 0, outliers = 0, drift = 0, interleaved, threshold = 0.05 } = scenario;
  const normal = normalFrom(random);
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

/** Sizes are standard deviations of the logarithm of a slice's time. */
export interface SliceScenario {
  /** Independent in each slice and metric. */
  noise: number;
  /** The share by which every metric is truly worse. */
  regression?: number;
  /** The machine's speed wanders, for both sides, and forgets its past over about 20 slices. */
  drift?: number;
  /** Each side's own speed wanders. `correlation` is between its neighbouring slices. */
  wander?: { size: number; correlation: number };
  /** The chance that a slice is disturbed. Its time then has a Pareto tail with no finite variance. */
  stalls?: number;
  /** The second slice of each pair is slower by this much. */
  orderEffect?: number;
  /** Default: 360, which is three minutes of quarter-second slices. */
  mostPairs?: number;
}

/** For each metric, the two sides' values. It is asked for one pair after another. */
export type PairSource = () => [baseline: number, candidate: number][];

/** Looks as often as `compare --max-time` does, and stops when it would. */
export function runSequentialGate(nextPair: PairSource, mostPairs: number) {
  const series = HIGHER_IS_BETTER.map((higherIsBetter) => ({
    gate: { threshold: 0.05, higherIsBetter, metricCount: HIGHER_IS_BETTER.length },
    sides: [[], []] as [number[], number[]],
  }));
  for (let pairs = 0; ; ) {
    for (const until = Math.min(mostPairs, pairsAtNextLook(pairs)); pairs < until; pairs++) {
      for (const [metric, values] of nextPair().entries())
        for (const [side, value] of values.entries()) series[metric]?.sides[side]?.push(value);
    }
    const changes = series.map(({ sides, gate }) => judgeSlices(...sides, gate));
    const decision = worstDecision(changes.map((change) => change.decision));
    if (isSettled(changes) || pairs === mostPairs)
      return { decision, pairs, isFaster: changes.some(({ isFaster }) => isFaster) };
  }
}

function madeUpPairs(scenario: SliceScenario, random: () => number): PairSource {
  const { noise, regression = 0, drift = 0, wander, stalls = 0, orderEffect = 0 } = scenario;
  const normal = normalFrom(random);
  const autoregressive = ({ size = 0, correlation = 0 } = {}) => {
    let level = size * normal();
    return () => (level = correlation * level + Math.sqrt(1 - correlation ** 2) * size * normal());
  };
  const machine = autoregressive({ size: drift, correlation: 0.95 });
  const own = [0, 1].map(() => HIGHER_IS_BETTER.map(() => autoregressive(wander)));
  return () => {
    const pair = HIGHER_IS_BETTER.map((): [number, number] => [0, 0]);
    for (const [turn, side] of (random() < 0.5 ? [0, 1] : [1, 0]).entries()) {
      const stall = random() < stalls ? 1.2 * (1 - random()) ** (-1 / 1.5) : 1;
      const shared = Math.exp(machine() + turn * orderEffect) * stall;
      for (const [metric, higherIsBetter] of HIGHER_IS_BETTER.entries()) {
        const time = shared * Math.exp(noise * normal() + (own[side]?.[metric]?.() as number));
        const worse = side * regression;
        (pair[metric] as number[])[side] = higherIsBetter ? (1 - worse) / time : (1 + worse) * time;
      }
    }
    return pair;
  };
}

/** The share of comparisons that end in each decision or call the candidate faster, and the median pairs taken. */
export function simulateSlicedGate(scenario: SliceScenario, trials: number) {
  const random = seededRandom(1);
  const ends = Array.from({ length: trials }, () =>
    runSequentialGate(madeUpPairs(scenario, random), scenario.mostPairs ?? 360),
  );
  const share = (decision: Decision) => ends.filter((end) => end.decision === decision).length / trials;
  return {
    pass: share("pass"),
    regression: share("regression"),
    faster: ends.filter(({ isFaster }) => isFaster).length / trials,
    pairs: median(ends.map(({ pairs }) => pairs)),
  };
}

const NOISY = { noise: 0.05, drift: 0.2 };

export const SLICE_SCENARIOS = {
  "1% noise": { noise: 0.01 },
  "5% noise, 20% drift": NOISY,
  "The same, and 10% of slices stall": { ...NOISY, stalls: 0.1 },
  "The same, and the second slice is 10% slower": { ...NOISY, orderEffect: 0.1 },
  "The same, and each side wanders 5%, correlation 0.5": { ...NOISY, wander: { size: 0.05, correlation: 0.5 } },
  "The same, and each side wanders 3%, correlation 0.8": { ...NOISY, wander: { size: 0.03, correlation: 0.8 } },
  "All of these": { ...NOISY, stalls: 0.1, orderEffect: 0.1, wander: { size: 0.05, correlation: 0.5 } },
  "30% noise": { noise: 0.3 },
} satisfies Record<string, SliceScenario>;
