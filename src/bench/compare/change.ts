// How much a metric changed between two sets of runs. It works on logarithms, since noise and change are both relative.
import { mean, sampleVariance } from "simple-statistics";
import { criticalT } from "../student-t.ts";
import { outliersIn } from "./outliers.ts";
import type { Decision, Measured } from "./types.ts";

/** Each end of an interval is wrong one time in twenty. */
export const CONFIDENCE = 0.9;
/**
 * The chance that unchanged code is called a regression, over all the metrics and at any threshold. The aim is 1%.
 * This is lower because dropping outliers, and choosing whether to pair the runs, both understate the noise a little.
 */
const FALSE_ALARM_RATE = 0.006;
/** Two starts of the same server can differ by about this share, so a smaller gain is not called one. */
export const LEAST_GAIN = 0.01;
/** Planned runs should settle the question four times in five: this is the normal quantile of 0.8. */
const PLANNING_MARGIN = 0.84;
export const MOST_RUNS_PLANNED = 200;

interface Noise {
  standardError: number;
  degreesOfFreedom: number;
  /** With n runs a side, the standard error would be this over the root of n. */
  spread: number;
  paired: boolean;
}

export interface Estimate {
  /** The logarithm of candidate over baseline. */
  value: number;
  baseline: Measured;
  candidate: Measured;
  /** Absent with one run a side. */
  noise: Noise | undefined;
}

function without(values: number[], places: number[]): number[] {
  return values.filter((_, place) => !places.includes(place));
}

function summarise(values: number[]) {
  const degrees = values.length - 1;
  const runVariance = degrees > 0 ? sampleVariance(values) : 0;
  return { variance: runVariance / values.length, degrees, runVariance };
}

/** Each side has its own noise (Welch), except that a lone run is given the other side's. */
export function independentNoise(baseline: number[], candidate: number[]): Noise | undefined {
  const [before, after] = [summarise(baseline), summarise(candidate)];
  if (before.degrees + after.degrees === 0) return undefined;
  if (before.degrees === 0 || after.degrees === 0) {
    const { variance, runVariance, degrees } = before.degrees > 0 ? before : after;
    const [standardError, spread] = [Math.sqrt(variance + runVariance), Math.sqrt(2 * runVariance)];
    return { standardError, degreesOfFreedom: degrees, spread, paired: false };
  }
  const variance = before.variance + after.variance;
  const doubt = before.variance ** 2 / before.degrees + after.variance ** 2 / after.degrees;
  const degreesOfFreedom = doubt > 0 ? variance ** 2 / doubt : before.degrees + after.degrees;
  const spread = Math.sqrt(before.runVariance + after.runVariance);
  return { standardError: Math.sqrt(variance), degreesOfFreedom, spread, paired: false };
}

function logRatios(baseline: number[], candidate: number[]): number[] {
  return candidate.map((value, place) => value - (baseline[place] as number));
}

function pairedNoise(baseline: number[], candidate: number[]): Noise | undefined {
  const { variance, runVariance, degrees } = summarise(logRatios(baseline, candidate));
  if (degrees === 0) return undefined;
  const [standardError, spread] = [Math.sqrt(variance), Math.sqrt(runVariance)];
  return { standardError, degreesOfFreedom: degrees, spread, paired: true };
}

type Sides = [baseline: number[], candidate: number[]];

function estimateLogRatio(runs: Sides, setAside: Sides, noiseOf: typeof pairedNoise): Estimate {
  const kept = runs.map((values, side) => without(values, setAside[side] as number[]).map(Math.log)) as Sides;
  const measured = (side: 0 | 1) => ({ value: Math.exp(mean(kept[side])), runs: runs[side], setAside: setAside[side] });
  return {
    value: mean(kept[1]) - mean(kept[0]),
    baseline: measured(0),
    candidate: measured(1),
    noise: noiseOf(...kept),
  };
}

/** Estimates the change between runs that were not interleaved. */
export function independentChange(...runs: Sides): Estimate {
  return estimateLogRatio(runs, outliersIn(runs.map((values) => values.map(Math.log))) as Sides, independentNoise);
}

/**
 * For runs made in turns. Whatever both runs of a pair suffered cancels, but pairs cost half the degrees of freedom.
 * So they are used only where they remove noise, as in a mixed model whose variance between pairs can't be negative.
 */
export function interleavedChange(...runs: Sides): Estimate {
  const apart = independentChange(...runs);
  const spoilt = [...new Set([...apart.baseline.setAside, ...apart.candidate.setAside])].sort((a, b) => a - b);
  const paired = estimateLogRatio(runs, [spoilt, spoilt], pairedNoise);
  const reach = ({ noise }: Estimate) => (noise ? computeMargin(noise.standardError, noise.degreesOfFreedom) : 0);
  return reach(paired) < reach(apart) ? paired : apart;
}

export interface Gate {
  /** The share by which a metric may worsen. */
  threshold: number;
  higherIsBetter: boolean;
  /** How many metrics the comparison judges. */
  metricCount: number;
}

/** Changes are shares of the baseline: 0.1 is a tenth more. */
export interface Change {
  decision: Decision;
  change: number;
  interval?: [low: number, high: number];
  /** The candidate is better, by more than chance explains. */
  isFaster?: boolean;
}

/** The threshold, as the logarithm of a ratio of times. */
export function allowedWorsening({ threshold, higherIsBetter }: Gate): number {
  return higherIsBetter ? -Math.log1p(-threshold) : Math.log1p(threshold);
}

export function computeMargin(error: number, degrees: number, risk = (1 - CONFIDENCE) / 2): number {
  return error * criticalT(risk, degrees);
}

/** `caution` widens the margins by so many standard errors. */
function decide(logRatio: number, error: number, degrees: number, gate: Gate, caution = 0): Decision {
  const worsening = gate.higherIsBetter ? -logRatio : logRatio;
  const allowed = allowedWorsening(gate);
  const margin = computeMargin(error, degrees) + caution * error;
  if (worsening + margin <= allowed) return "pass";
  // Where noise dwarfs the threshold, the interval alone would give each metric a false alarm one time in twenty.
  const real = worsening > computeMargin(error, degrees, FALSE_ALARM_RATE / gate.metricCount) + caution * error;
  return real && worsening - margin > allowed ? "regression" : "inconclusive";
}

export function judgeChange({ value, noise }: Estimate, gate: Gate): Change {
  const change = Math.expm1(value);
  if (!noise) return { decision: "inconclusive", change };
  const margin = computeMargin(noise.standardError, noise.degreesOfFreedom);
  const strictMargin = computeMargin(noise.standardError, noise.degreesOfFreedom, FALSE_ALARM_RATE / gate.metricCount);
  return {
    decision: decide(value, noise.standardError, noise.degreesOfFreedom, gate),
    isFaster: (gate.higherIsBetter ? value : -value) > Math.max(strictMargin, LEAST_GAIN),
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
