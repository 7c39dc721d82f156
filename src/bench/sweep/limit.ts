// Estimates the limit, which is the load at which the SLO is only just met, from all of a sweep's points together.
// One run cannot place it: requests miss in bursts, so runs near the limit pass or fail by luck.
import { gammaln, sum } from "simple-statistics";
import { allowedShare } from "./point.ts";
import type { Axis, Capacity, MeasuredPoint, SloTarget } from "./types.ts";

/** A concurrency has reached saturation when a load this much higher gains under a quarter as much throughput. */
const HIGHER = 1.2;

/** The overloaded points, less those that a longer run at the same rate or a higher one kept up with. */
function findOverloaded(points: MeasuredPoint[]): MeasuredPoint[] {
  const keptUp = points.filter(({ counts, result }) => !counts.overloaded && result.verdict !== "invalid");
  return points.filter(
    ({ load, counts }) =>
      counts.overloaded && !keptUp.some((other) => other.load >= load && other.counts.arrivals >= counts.arrivals),
  );
}

export function estimateSaturation(axis: Axis, points: MeasuredPoint[]): Capacity["saturation"] {
  if (axis === "concurrency") {
    const rps = ({ result }: MeasuredPoint) => result.rps ?? 0;
    const rate = Math.max(...points.map(rps));
    const top = Math.max(...points.map(({ load }) => load));
    const reached = points.some(
      (point) => top >= HIGHER * point.load && rate < rps(point) * (top / point.load) ** 0.25,
    );
    return { rate, reached };
  }
  const overloaded = findOverloaded(points).map(({ counts }) => counts);
  const served = ({ load, counts }: MeasuredPoint) => Math.min(load, counts.servedPerS);
  if (overloaded.length === 0) return { rate: Math.max(...points.map(served)), reached: false };
  // Short runs read low, so long ones count for more than their length alone would give them.
  const weights = overloaded.map(({ arrivals }) => arrivals ** 2);
  const rate = sum(overloaded.map(({ servedPerS }, at) => servedPerS * (weights[at] as number))) / sum(weights);
  return { rate, reached: true };
}

/** The log of the chance of `count` in `trials` under a beta-binomial, less a term that depends on neither model. */
function logBetaBinomial(count: number, trials: number, share: number, correlation: number): number {
  const total = 1 / correlation - 1;
  const [a, b] = [share * total, (1 - share) * total];
  const logBeta = (x: number, y: number) => gammaln(x) + gammaln(y) - gammaln(x + y);
  return logBeta(count + a, trials - count + b) - logBeta(a, b);
}

/** The model: the log odds that a request is over its limit rise by `slope` for each unit of log load. */
function logLikelihood(axis: Axis, allowed: number, point: MeasuredPoint, limit: number, slope: number): number {
  const { load, counts, result } = point;
  const requests = result.requests.completed;
  const shift = slope * Math.log(load / limit);
  const share = 1 / (1 + Math.exp(-Math.min(12, Math.max(-16, Math.log(allowed / (1 - allowed)) + shift))));
  // A steep slope means that a chance burst of arrivals makes many requests miss together.
  const nearShare = Math.min(0.5, Math.max(share, allowed));
  const bursts = axis === "rate" ? (0.9 * slope ** 2 * (nearShare * (1 - nearShare)) ** 0.6) / counts.arrivals : 0;
  // The curve is only roughly logistic, so points far from the limit are trusted less.
  const misfit = share * (1 - share) * (0.05 + 0.2 * Math.abs(shift)) ** 2;
  return logBetaBinomial(counts.overLimit, requests, share, Math.min(0.7, 1 / requests + bursts + misfit));
}

/** From the slope of a one-slot server under a tight SLO, about 1, to a cliff. */
const SLOPES = Array.from({ length: 18 }, (_, at) => 0.8 * 1.5 ** at);
const GRID_STEPS = 48;

/** The posterior's quantile function, under a prior that is flat in the logs of the limit and of the slope. */
function fitLimit(axis: Axis, allowed: number, points: MeasuredPoint[], from: number, to: number) {
  const at = (step: number) => from * (to / from) ** (step / GRID_STEPS);
  const logs = Array.from({ length: GRID_STEPS }, (_, step) =>
    SLOPES.map((slope) => sum(points.map((point) => logLikelihood(axis, allowed, point, at(step + 0.5), slope)))),
  );
  const peak = Math.max(...logs.flat());
  const weights = logs.map((row) => sum(row.map((log) => Math.exp(log - peak))));
  return (share: number): number => {
    let left = share * sum(weights);
    for (const [step, weight] of weights.entries()) {
      if (left <= weight) return at(step + left / weight);
      left -= weight;
    }
    return to;
  };
}

/** The limit is between `low` and `high` with a chance of 80%. */
export interface LimitEstimate {
  low: number;
  middle: number;
  high: number;
}

/** Above this share of saturation a queue is still growing when a run ends, so the run understates its misses. */
const STEADY = 0.97;

export function estimateLimit(axis: Axis, objective: SloTarget | null, points: MeasuredPoint[]): LimitEstimate {
  const loads = points.map(({ load }) => load);
  const { rate, reached } = estimateSaturation(axis, points);
  const saturation = axis === "rate" && reached ? rate : Number.POSITIVE_INFINITY;
  const failing = points.filter(({ result }) => result.verdict === "invalid").map(({ load }) => load);
  const steady = points.filter(({ load, result }) => result.verdict !== "invalid" && load < STEADY * saturation);
  const fit = (from: number, to: number) => fitLimit(axis, allowedShare(objective), steady, from, to);
  const highest = Math.min(2 * Math.max(...loads), saturation, ...failing);
  const coarse = fit(Math.min(highest, ...loads) / 4, highest);
  // The second grid covers only the loads that the first left possible.
  const quantile = fit(coarse(0.0001), coarse(0.9999));
  return { low: quantile(0.1), middle: quantile(0.5), high: quantile(0.9) };
}
