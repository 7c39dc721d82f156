// Chooses a sweep's next run. Short runs bracket the limit, longer ones refine it, and a last one confirms a load a
// little below it.
import { sum } from "simple-statistics";
import { arrivalsToSettle, estimateLimit, estimateSaturation, type LimitEstimate } from "./limit.ts";
import { allowedShare, byLoad, clearlyMisses, holds } from "./point.ts";
import {
  DEFAULT_MAX_TIME_S,
  hasFixedLength,
  nextLoad,
  type Range,
  requestsAt,
  rounded,
  type SweepPlan,
  seeksLimit,
} from "./search.ts";
import type { Capacity, MeasuredPoint, Stage } from "./types.ts";

export interface Step {
  stage: Stage;
  load: number;
  /** How many requests or sessions to send. Undefined where the user set the length of every run. */
  arrivals: number | undefined;
  /** Undefined for the first run. */
  expectedS: number | undefined;
}

/** Refining ends when the estimate's bounds are within a factor that grows from `first` to `last` as time runs out. */
const SPREAD = { first: 1.07, last: 1.17 };
/** A rate is confirmed this far below the limit. At the limit itself, half of all runs would miss. */
const MARGIN = 0.91;
/** Each confirming run that fails lowers the load by at least this factor. */
const STEP_DOWN = 0.96;
const MOST_CONFIRMING_RUNS = 5;
/** Saturation is measured at a rate this much above it. */
const OVERLOAD = 1.2;
const NEAR_SATURATION = 0.8;

/** A confirming run is long enough for this many requests to lie beyond the percentile. */
const TAIL_REQUESTS = 10;
/** It is also this many times as long as a request or a session. */
const STAYS = { concurrency: 10, rate: 20 };
const LEAST_RATE_S = 60;

/** How long a request or a session takes at the highest load up to `load` that the server kept up with. */
function expectStayS(points: MeasuredPoint[], load: number): number {
  const keptUp = byLoad(points).filter(({ counts }) => !counts.overloaded && counts.arrivals > 0);
  return (keptUp.findLast((point) => point.load <= load) ?? keptUp[0])?.counts.meanStayS ?? 0;
}

function expectArrivalsPerS({ axis }: SweepPlan, points: MeasuredPoint[], load: number): number {
  if (axis === "concurrency") return load / (expectStayS(points, load) || Number.MIN_VALUE);
  const { rate, reached } = estimateSaturation(axis, points);
  return reached ? Math.min(load, rate) : load;
}

/** The fewest arrivals with which a run at `load` says what a long one would. */
export function arrivalsToConfirm(plan: SweepPlan, points: MeasuredPoint[], load: number): number {
  const { axis, objective } = plan;
  const total = (of: (point: MeasuredPoint) => number) => sum(points.map(of));
  const requestsEach = total(({ result }) => result.requests.completed) / total(({ counts }) => counts.arrivals);
  const forPercentile = TAIL_REQUESTS / allowedShare(objective) / requestsEach;
  if (axis === "concurrency") return Math.ceil(Math.max(forPercentile, STAYS.concurrency * load, 100));
  const { rate, reached } = estimateSaturation(axis, points);
  const forQueue = arrivalsToSettle(Math.min(MARGIN, reached ? load / rate : 0.8));
  const forTime = load * Math.max(LEAST_RATE_S, STAYS.rate * expectStayS(points, load));
  return Math.ceil(Math.max(forPercentile, forQueue, forTime, 100));
}

/** The load to confirm. A concurrency needs no margin for bursts, since its clients wait for their answers. */
function chooseSafeLoad({ axis }: SweepPlan, { from, to }: Range, { low, middle }: LimitEstimate): number {
  const load = axis === "rate" ? Math.min(MARGIN * middle, Math.max(low, 0.87 * middle)) : low;
  return Math.max(from, Math.min(to, rounded(axis, load)));
}

function makeStep(plan: SweepPlan, points: MeasuredPoint[], stage: Stage, load: number, count: number): Step {
  const { requests = Number.POSITIVE_INFINITY, durationS = Number.POSITIVE_INFINITY } = plan;
  const arrivals = hasFixedLength(plan) ? undefined : Math.ceil(count);
  if (points.length === 0) return { stage, load, arrivals, expectedS: undefined };
  const sendingS = Math.min(durationS, (arrivals ?? requests) / expectArrivalsPerS(plan, points, load));
  return { stage, load, arrivals, expectedS: sendingS + expectStayS(points, load) };
}

/** `spread` is how far apart the estimate's bounds may stay. */
function nextRefining(plan: SweepPlan, range: Range, points: MeasuredPoint[], estimate: LimitEstimate, spread: number) {
  const { axis } = plan;
  const { low, middle, high } = estimate;
  if (low >= range.to || high < range.from) return undefined;
  const inRange = (load: number) => Math.max(range.from, Math.min(range.to, rounded(axis, load)));
  const load = inRange(axis === "rate" ? middle : Math.round(middle));
  const needed = arrivalsToConfirm(plan, points, load);
  const refining = points.filter(({ stage }) => stage === "refine");

  // Where the limit may be saturation itself, a short run's measure of that is too rough.
  const { rate, reached } = estimateSaturation(axis, points);
  const isMeasured = points.some(({ counts }) => counts.overloaded && counts.arrivals >= needed / 2);
  const overload = inRange(OVERLOAD * rate);
  const isTried = refining.some((point) => point.load >= STEP_DOWN * overload);
  if (axis === "rate" && reached && middle > NEAR_SATURATION * rate && !isMeasured && !isTried)
    return { load: overload, arrivals: needed };

  const sofar = sum(refining.flatMap(({ counts }) => (counts.overloaded ? [] : counts.arrivals)));
  const isPlaced =
    axis === "rate" ? high <= spread * low && sofar >= 3 * needed : Math.floor(high) <= spread * Math.floor(low);
  // Each run adds half as much again to what is known, so the early ones, which are aimed worst, are short.
  return isPlaced ? undefined : { load, arrivals: Math.max(axis === "rate" ? needed : needed / 2, sofar / 2) };
}

/** A concurrency at which no request missed, just below one at which many did, as when a server's slots are full. */
function findCliff({ axis, objective }: SweepPlan, measured: MeasuredPoint[]): number | undefined {
  if (axis === "rate" || measured.some(({ stage }) => stage !== "search")) return undefined;
  const points = byLoad(measured);
  const at = points.findIndex((point) => !holds(point) || point.counts.overLimit > 0);
  const [below, above] = [points[at - 1], points[at]];
  if (!below || !above || !clearlyMisses(objective, above)) return undefined;
  return above.load <= Math.max(below.load + 1, SPREAD.first * below.load) ? below.load : undefined;
}

/** The long runs, which follow the search of a range. */
function nextLongRun(plan: SweepPlan, range: Range, points: MeasuredPoint[], leftS: number): Step | undefined {
  const { axis, objective, maxTimeS = DEFAULT_MAX_TIME_S } = plan;
  const confirming = points.filter(({ stage }) => stage === "confirm");
  if (confirming.some(holds) || confirming.length === MOST_CONFIRMING_RUNS) return undefined;
  if (points.every((point) => clearlyMisses(objective, point))) return undefined;
  const estimate = estimateLimit(axis, objective, points);
  const ceiling = Math.min(...confirming.map(({ load }) => rounded(axis, STEP_DOWN * load)));
  const cliff = findCliff(plan, points);
  const load = cliff ?? Math.min(chooseSafeLoad(plan, range, estimate), ceiling);
  if (load < range.from) return undefined;
  const needed = arrivalsToConfirm(plan, points, load);
  const confirm = makeStep(plan, points, "confirm", load, needed);
  const confirmS = confirm.expectedS as number;
  if (hasFixedLength(plan)) {
    const longest = Math.max(...points.map(({ counts }) => counts.arrivals));
    return Math.min(longest, (plan.durationS ?? confirmS) * expectArrivalsPerS(plan, points, load)) >= needed
      ? confirm
      : undefined;
  }

  const spread = SPREAD.last - ((SPREAD.last - SPREAD.first) * leftS) / maxTimeS;
  const refining = confirming.length === 0 && !cliff ? nextRefining(plan, range, points, estimate, spread) : undefined;
  // If there is time, some is kept for a second confirming run, in case the first fails.
  const spareS = leftS - confirmS * (maxTimeS > 8 * confirmS ? 2.2 : 1.2);
  if (refining) {
    const fits = spareS * expectArrivalsPerS(plan, points, refining.load);
    if (fits >= needed / 4) return makeStep(plan, points, "refine", refining.load, Math.min(refining.arrivals, fits));
  }
  if (confirmS <= leftS) return confirm;
  // A run that is too short to confirm the load is still the best check that there is time for.
  const arrivals = (0.9 * leftS - expectStayS(points, load)) * expectArrivalsPerS(plan, points, load);
  return arrivals >= requestsAt(axis, load) ? makeStep(plan, points, "confirm", load, arrivals) : undefined;
}

/** `points` are in the order in which they were measured. Gives undefined when the sweep is complete. */
export function nextStep(plan: SweepPlan, points: MeasuredPoint[], elapsedS: number): Step | "out of time" | undefined {
  const { axis, loads, maxTimeS = Number.POSITIVE_INFINITY } = plan;
  const load = points.every(({ stage }) => stage === "search") ? nextLoad(plan, points) : undefined;
  let step: Step | undefined;
  if (load !== undefined) {
    // At a rate that is too high, requests stay long in the queue, which says nothing of how long the server takes to fill.
    const stayS = Array.isArray(loads) ? 0 : expectStayS(points.filter(holds), load);
    step = makeStep(plan, points, "search", load, requestsAt(axis, load, stayS));
  } else if (!Array.isArray(loads) && seeksLimit(plan)) step = nextLongRun(plan, loads, points, maxTimeS - elapsedS);
  return step?.expectedS !== undefined && elapsedS + step.expectedS > maxTimeS ? "out of time" : step;
}

/** The sweep's answer, and the point that measured it. */
export function findCapacity(plan: SweepPlan, points: MeasuredPoint[]): [Capacity, MeasuredPoint] | undefined {
  const { axis, objective, loads } = plan;
  if (!seeksLimit(plan)) return undefined;
  const longRuns = points.filter(({ stage }) => stage !== "search");
  const estimate = longRuns.length > 0 ? estimateLimit(axis, objective, points) : undefined;
  const missed = longRuns.filter((point) => point.stage === "confirm" && !holds(point)).map(({ load }) => load);
  const safeLoad = estimate ? chooseSafeLoad(plan, loads as Range, estimate) : Number.POSITIVE_INFINITY;
  const held = byLoad(points).filter((point) => holds(point) && point.load < Math.min(...missed));
  const point = held.find(({ stage }) => stage === "confirm") ?? held.findLast(({ load }) => load <= safeLoad);
  if (!point) return undefined;
  const { load, stage, counts, result } = point;
  // The length that a confirming run needed was worked out before it ran.
  const needed = arrivalsToConfirm(plan, stage === "confirm" ? points.slice(0, points.indexOf(point)) : points, load);
  const rate = axis === "rate" ? load : (result.rps ?? 0);
  const saturation = estimateSaturation(axis, points);
  const capacity = {
    load,
    rate,
    confirmed: stage === "confirm" && (hasFixedLength(plan) || counts.arrivals + result.requests.failed >= needed),
    limit: estimate && !points.every(holds) ? Number(Math.max(load, estimate.middle).toPrecision(3)) : null,
    saturation: { ...saturation, rate: Math.max(rate, saturation.rate) },
  };
  return [capacity, point];
}
