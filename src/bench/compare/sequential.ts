// How much a metric changed, from pairs of short slices. The interval is a confidence sequence: it holds at every look
// at once, so a comparison may stop as soon as it is sure.
import { mean, median, medianAbsoluteDeviation, sum } from "simple-statistics";
import { allowedWorsening, type Change, CONFIDENCE, type Gate, LEAST_GAIN } from "./change.ts";

/**
 * The chance of a false regression over all the metrics, even if each is worse by exactly the threshold. The aim is 1%,
 * and this leaves a margin for correlation between slices.
 */
const FALSE_ALARM_RATE = 0.003;
/** The chance that an unchanged candidate is called faster, over all the metrics. */
const FALSE_GAIN_RATE = 0.01;
/** Fewer pairs say too little of the correlation between them. */
export const LEAST_PAIRS = 20;
/**
 * A log ratio is clipped this far from the median: the larger of a fixed distance and so many standard deviations. The
 * narrow clip shows a steady slowdown sooner on a machine that stalls. Only the wide one may pass a candidate, since
 * the stalls could be its own.
 */
const CLIPS = { wide: { least: Math.log(1.5), deviations: 3 }, narrow: { least: 0.02, deviations: 1.5 } };
const DEVIATIONS_PER_MAD = 1.4826;

/** The squared standard error of the mean of `values`, by the scatter of the means of all runs of `size` neighbours. */
function batchVariance(values: number[], size: number): number {
  const { length } = values;
  const centre = mean(values);
  let [batchSum, squares] = [0, 0];
  for (const [at, value] of values.entries()) {
    batchSum += value - (values[at - size] ?? 0);
    if (at + 1 >= size) squares += (batchSum / size - centre) ** 2;
  }
  return (squares * size) / ((length - size + 1) * (length - size));
}

/** The winsorized mean. Its standard error comes from overlapping batch means, which allow for autocorrelation. */
function summarize(logRatios: number[], { least, deviations }: typeof CLIPS.wide) {
  const { length } = logRatios;
  const middle = median(logRatios);
  const reach = Math.max(least, deviations * DEVIATIONS_PER_MAD * medianAbsoluteDeviation(logRatios));
  const clipped = logRatios.map((value) => Math.min(middle + reach, Math.max(middle - reach, value)));
  const shareInside = logRatios.filter((value) => Math.abs(value - middle) <= reach).length / length;
  const size = Math.round(Math.sqrt(length));
  return {
    value: mean(clipped),
    standardError: Math.sqrt(Math.max(batchVariance(clipped, size), batchVariance(clipped, 1))) / shareInside,
    // Overlapping batches tell as much of the variance as one and a half times as many separate ones.
    batches: (1.5 * length) / size,
  };
}

/**
 * What takes the place of Student's critical t when one may look after each of `count` values. Past it, the t-test's
 * likelihood ratio, averaged over a standard normal prior on the effect size, exceeds 1 / `risk`. That ratio is a
 * martingale, so with no effect the chance that it ever does is at most `risk` (Ville's inequality).
 */
export function criticalSequentialT(count: number, risk: number): number {
  const total = count + 1;
  const bound = (risk ** 2 / total) ** (1 / count);
  const room = bound * total - 1;
  return room > 0 ? Math.sqrt(((count - 1) * total * (1 - bound)) / room) : Number.POSITIVE_INFINITY;
}

type Summary = ReturnType<typeof summarize>;

/** `risk` is for both ends together. */
function marginOf({ standardError, batches }: Summary, risk: number): number {
  return standardError * criticalSequentialT(batches, risk);
}

function describe(summary: Summary): Pick<Change, "change" | "interval"> {
  const [{ value }, margin] = [summary, marginOf(summary, 1 - CONFIDENCE)];
  return { change: Math.expm1(value), interval: [Math.expm1(value - margin), Math.expm1(value + margin)] };
}

export interface SliceChange extends Change {
  /** The interval is within the threshold, but without clipping the candidate is worse than that. */
  hasSlowSlices?: boolean;
  /** It seems faster by more than the threshold, and more pairs could confirm that. */
  mayBeFaster?: boolean;
}

/** `baseline` and `candidate` have a metric's value in each slice, and the slices of a pair are at the same place. */
export function judgeSlices(baseline: number[], candidate: number[], gate: Gate): SliceChange {
  const logRatios = candidate.map((value, at) => Math.log(value / (baseline[at] as number)));
  const wide = summarize(logRatios, CLIPS.wide);
  if (logRatios.length < LEAST_PAIRS) return { decision: "inconclusive", change: Math.expm1(wide.value) };

  const sign = gate.higherIsBetter ? -1 : 1;
  const allowed = allowedWorsening(gate);
  const totalTime = (values: number[]) => sum(gate.higherIsBetter ? values.map((rate) => 1 / rate) : values);
  const totalWorsening = Math.log(totalTime(candidate) / totalTime(baseline));
  // Each of the two clips raises an alarm at one end of its interval, so together they take one two-sided risk.
  const alarmRisk = FALSE_ALARM_RATE / gate.metricCount;
  const proof = [wide, summarize(logRatios, CLIPS.narrow)].find(
    (estimate) => sign * estimate.value - marginOf(estimate, alarmRisk) > allowed,
  );
  if (proof && totalWorsening > 0) return { decision: "regression", ...describe(proof) };

  const worsening = sign * wide.value;
  if (worsening + marginOf(wide, 1 - CONFIDENCE) > allowed) return { decision: "inconclusive", ...describe(wide) };
  // Clipping would hide a candidate that stalls now and then, so its total time must be within the threshold too.
  if (totalWorsening > allowed) return { decision: "inconclusive", ...describe(wide), hasSlowSlices: true };
  const gainMargin = marginOf(wide, (2 * FALSE_GAIN_RATE) / gate.metricCount);
  const isFaster = totalWorsening < 0 && -worsening > Math.max(gainMargin, LEAST_GAIN);
  const mayBeFaster = !isFaster && -Math.max(worsening, totalWorsening) > Math.max(allowed, LEAST_GAIN);
  return { decision: "pass", ...describe(wide), isFaster, mayBeFaster };
}

/** One regression settles a comparison, while a pass needs every metric. */
export function isSettled(changes: SliceChange[]): boolean {
  return (
    changes.some(({ decision }) => decision === "regression") ||
    changes.every(({ decision, mayBeFaster }) => decision === "pass" && !mayBeFaster)
  );
}

/** A look costs time in proportion to the pairs so far, so looks thin out as they grow. */
export function pairsAtNextLook(pairs: number): number {
  return Math.max(LEAST_PAIRS, Math.ceil(1.03 * pairs));
}
