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
    const top = Math.max(...points.map(({ load, result }) => (result.verdict === "invalid" ? 0 : load)));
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

/** A point, and the share of its steady-state misses that it is expected to show, given that it starts empty. */
type Evidence = MeasuredPoint & { settled: number };

/** A queue at utilization u takes some multiple of 1 / (1 - u)^2 arrivals to forget its empty start. */
export function arrivalsToSettle(utilization: number): number {
  return 8 / (1 - utilization) ** 2;
}

/** How the share of requests that are over a limit rises with the load. At `limit`, it is the allowed share. */
interface Curve {
  limit: number;
  /** The rise in log odds for each unit of log load. */
  slope: number;
  /** The share that is over at any load, as the longest answers may be. */
  floor: number;
}

function logLikelihood(axis: Axis, allowed: number, point: Evidence, { limit, slope, floor }: Curve): number {
  const { load, counts, result, settled } = point;
  const requests = result.requests.completed;
  const shift = slope * Math.log(load / limit);
  const logOdds = Math.log((allowed - floor) / (1 - allowed)) + shift;
  const excess = settled / (1 + Math.exp(-Math.min(12, Math.max(-16, logOdds))));
  const share = floor + (1 - floor) * excess;
  // A steep slope means that a chance burst of arrivals makes many requests miss together.
  const near = Math.min(0.5, Math.max(excess, allowed));
  const bursts = axis === "rate" ? (0.9 * slope ** 2 * (near * (1 - near)) ** 0.6) / counts.arrivals : 0;
  // The curve is only roughly logistic, so points far from the limit are trusted less.
  const misfit = excess * (1 - excess) * (0.05 + 0.2 * Math.abs(shift)) ** 2 + 0.1 * floor;
  const correlation = 1 / requests + (bursts * excess) / share + misfit;
  return logBetaBinomial(counts.overLimit, requests, share, Math.min(0.7, correlation));
}

/** From the slope of a one-slot server under a tight SLO, about 1, to a cliff. Random arrivals blur a cliff. */
const SLOPES = {
  rate: [0.8, 1.3, 2, 3.2, 5, 8, 13, 21, 34, 55, 90, 140],
  concurrency: [0.8, 1.5, 2.5, 4, 7, 12, 20, 40, 80, 200, 800],
};
/** As parts of the allowed share. */
const FLOORS = [0, 0.25, 0.6];
const GRID_STEPS = 32;

/** The posterior's quantile function, under a prior that is flat in the logs of the limit and of the slope. */
function fitLimit(axis: Axis, allowed: number, points: Evidence[], from: number, to: number) {
  const at = (step: number) => from * (to / from) ** (step / GRID_STEPS);
  const shapes = SLOPES[axis].flatMap((slope) => FLOORS.map((part) => ({ slope, floor: part * allowed })));
  const logs = Array.from({ length: GRID_STEPS }, (_, step) =>
    shapes.map(({ slope, floor }) => {
      const curve = { limit: at(step + 0.5), slope, floor };
      return points.reduce((total, point) => total + logLikelihood(axis, allowed, point, curve), 0);
    }),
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
  const evidence = steady.map((point) => {
    const { arrivals, meanStayS } = point.counts;
    const settling = axis === "rate" ? arrivalsToSettle(point.load / saturation) + 2 * point.load * meanStayS : 0;
    return { ...point, settled: arrivals / (arrivals + settling) };
  });
  const fit = (from: number, to: number) => fitLimit(axis, allowedShare(objective), evidence, from, to);
  const highest = Math.min(2 * Math.max(...loads), saturation, ...failing);
  let quantile = fit(Math.min(highest, ...loads) / 4, highest);
  // Each further grid covers only the loads that the last left possible.
  for (let pass = 0; pass < 2; pass++) quantile = fit(quantile(0.0005), quantile(0.9995));
  return { low: quantile(0.1), middle: quantile(0.5), high: quantile(0.9) };
}
