// How much a figure changed between two sets of runs. It works on logarithms, since noise and change are both relative.
import jStat from "jstat";
import { mean, sampleVariance } from "simple-statistics";

/** Each end of an interval is wrong one time in twenty. */
export const CONFIDENCE = 0.9;
/** Of unchanged code being called a regression, over all the figures of a comparison, whatever the threshold. */
const FALSE_ALARM_RATE = 0.01;
/** Of every so many runs, the highest and the lowest are set aside. With fewer, that would cost too much power. */
const RUNS_PER_TRIM = 10;
/** Planned runs should settle the question four times in five: this is the normal quantile of 0.8. */
const PLANNING_MARGIN = 0.84;
export const MOST_RUNS_PLANNED = 200;

export type Decision = "pass" | "regression" | "inconclusive";

/** The logarithm of candidate over baseline. */
export interface Estimate {
  value: number;
  /** Absent with one run a side. */
  noise?: {
    standardError: number;
    degreesOfFreedom: number;
    /** With n runs a side, the standard error would be this over the root of n. */
    spread: number;
    paired: boolean;
  };
}

/** A trimmed mean, and its variance by Yuen's method. With nothing trimmed they are the ordinary ones. */
function summarise(values: number[]) {
  const trimmed = Math.floor(values.length / RUNS_PER_TRIM);
  const kept = values.toSorted((a, b) => a - b).slice(trimmed, values.length - trimmed);
  const winsorised = values.map((value) => Math.min(Math.max(value, Math.min(...kept)), Math.max(...kept)));
  const degrees = kept.length - 1;
  const variance = degrees > 0 ? (sampleVariance(winsorised) * (values.length - 1)) / (kept.length * degrees) : 0;
  return { centre: mean(kept), variance, degrees, runVariance: variance * values.length };
}

/** For runs made apart. Each side has its own noise (Welch), except that a lone run is given the other side's. */
export function independentChange(baseline: number[], candidate: number[]): Estimate {
  const before = summarise(baseline.map(Math.log));
  const after = summarise(candidate.map(Math.log));
  const value = after.centre - before.centre;
  if (before.degrees + after.degrees === 0) return { value };

  if (before.degrees === 0 || after.degrees === 0) {
    const { variance, runVariance, degrees } = before.degrees > 0 ? before : after;
    const [standardError, spread] = [Math.sqrt(variance + runVariance), Math.sqrt(2 * runVariance)];
    return { value, noise: { standardError, degreesOfFreedom: degrees, spread, paired: false } };
  }
  const variance = before.variance + after.variance;
  const doubt = before.variance ** 2 / before.degrees + after.variance ** 2 / after.degrees;
  const degreesOfFreedom = doubt > 0 ? variance ** 2 / doubt : before.degrees + after.degrees;
  const spread = Math.sqrt(before.runVariance + after.runVariance);
  return { value, noise: { standardError: Math.sqrt(variance), degreesOfFreedom, spread, paired: false } };
}

/** For runs made in turns. Whatever both runs of a pair suffered cancels. */
export function pairedChange(baseline: number[], candidate: number[]): Estimate {
  const ratios = summarise(candidate.map((value, index) => Math.log(value / (baseline[index] as number))));
  if (ratios.degrees === 0) return { value: ratios.centre };
  const [standardError, spread] = [Math.sqrt(ratios.variance), Math.sqrt(ratios.runVariance)];
  return { value: ratios.centre, noise: { standardError, degreesOfFreedom: ratios.degrees, spread, paired: true } };
}

export interface Gate {
  /** The share by which a figure may worsen. */
  threshold: number;
  higherIsBetter: boolean;
  /** How many figures the comparison judges. */
  figureCount: number;
}

/** Changes are shares of the baseline: 0.1 is a tenth more. */
export interface Change {
  decision: Decision;
  change: number;
  interval?: [low: number, high: number];
}

function marginOf(error: number, degrees: number, risk = (1 - CONFIDENCE) / 2): number {
  return error * jStat.studentt.inv(1 - risk, degrees);
}

/** `caution` widens the margins by so many standard errors. */
function decide(logRatio: number, error: number, degrees: number, gate: Gate, caution = 0): Decision {
  const worsening = gate.higherIsBetter ? -logRatio : logRatio;
  const allowed = gate.higherIsBetter ? -Math.log1p(-gate.threshold) : Math.log1p(gate.threshold);
  const margin = marginOf(error, degrees) + caution * error;
  if (worsening + margin <= allowed) return "pass";
  // Where noise dwarfs the threshold, the interval alone would cry wolf once in twenty for each figure.
  const real = worsening > marginOf(error, degrees, FALSE_ALARM_RATE / gate.figureCount) + caution * error;
  return real && worsening - margin > allowed ? "regression" : "inconclusive";
}

export function judgeChange({ value, noise }: Estimate, gate: Gate): Change {
  const change = Math.expm1(value);
  if (!noise) return { decision: "inconclusive", change };
  const margin = marginOf(noise.standardError, noise.degreesOfFreedom);
  return {
    decision: decide(value, noise.standardError, noise.degreesOfFreedom, gate),
    change,
    interval: [Math.expm1(value - margin), Math.expm1(value + margin)],
  };
}

/** About how many runs a side would settle it, if the change and the noise are as seen. Undefined if too many. */
export function runsToSettle({ value, noise }: Estimate, gate: Gate): number | undefined {
  for (let runs = 2; noise && runs <= MOST_RUNS_PLANNED; runs++) {
    const degrees = (noise.paired ? 1 : 2) * (runs - 1);
    if (decide(value, noise.spread / Math.sqrt(runs), degrees, gate, PLANNING_MARGIN) !== "inconclusive") return runs;
  }
  return undefined;
}
