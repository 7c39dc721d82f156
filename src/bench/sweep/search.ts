// The first stage of a sweep: short runs that step through the listed loads, or bracket the limit.
import type { Pricing } from "./cost.ts";
import { byLoad, clearlyMisses, holds } from "./point.ts";
import type { Axis, MeasuredPoint, Point, SloTarget } from "./types.ts";

/** A search begins at `start`, or else at `from`. */
export interface Range {
  from: number;
  to: number;
  start?: number;
}

export type Loads = number[] | Range;

export interface SweepPlan {
  axis: Axis;
  loads: Loads;
  objective: SloTarget | null;
  /** The number of requests at every point, if the user set it. */
  requests?: number | undefined;
  /** The length of every point, if the user set it. */
  durationS?: number | undefined;
  /** No run starts that is expected to end later than this. */
  maxTimeS?: number | undefined;
  pricing?: Pricing;
}

export const DEFAULT_RANGES: Record<Axis, Range> = {
  concurrency: { from: 1, to: 1024 },
  rate: { from: 0.01, to: 4096, start: 1 },
};

/** The time limit of a search that chooses the length of its runs. */
export const DEFAULT_MAX_TIME_S = 3600;

/** A search ends when the most load that held is within this share of the least that did not. */
const PRECISION = 0.05;
/** Short runs at a rate are too noisy to come closer than this, so longer runs take over there. */
const RATE_PRECISION = 0.35;
/** Throughput has levelled off when two doublings in a row have each added less than this share. */
const LEAST_GAIN = 0.1;
/** With fewer requests in flight on average, most ran alone, and a lower rate would make them no quicker. */
const ALONE = 0.5;

export function rounded(axis: Axis, load: number): number {
  return axis === "concurrency" ? Math.floor(load) : Number(load.toPrecision(3));
}

function hasLevelledOff(points: Point[]): boolean {
  const rates = points.slice(-3).map(({ result }) => result.outputTokensPerS || result.rps || 0);
  return (
    rates.length === 3 &&
    rates.slice(1).every((rate, at) => rate < (1 + LEAST_GAIN) * Math.max(...rates.slice(0, at + 1)))
  );
}

/** Whether the sweep searches for the highest sustainable load. A concurrency sweep with no SLO only finds the knee. */
export function seeksLimit({ axis, objective }: SweepPlan): boolean {
  return objective !== null || axis === "rate";
}

/** Whether `-n` or `--duration` sets the length of every run. */
export function hasFixedLength({ requests, durationS }: SweepPlan): boolean {
  return (requests ?? durationS) !== undefined;
}

/** Doubles until a load fails, then bisects. With no limit to seek it only doubles, until throughput levels off. */
function nextInRange(plan: SweepPlan, { from, to, start = from }: Range, points: MeasuredPoint[]) {
  if (points.length === 0) return start;
  const { axis } = plan;
  // Where longer runs will follow, they settle a near miss.
  const fails = (point: MeasuredPoint) => (hasFixedLength(plan) ? !holds(point) : clearlyMisses(plan.objective, point));
  const held = points.findLast((point) => !fails(point));
  const failed = points.find(fails);
  if (!failed) {
    const { load } = held as Point;
    return load >= to || (!seeksLimit(plan) && hasLevelledOff(points)) ? undefined : Math.min(2 * load, to);
  }
  if (!seeksLimit(plan)) return undefined;
  if (!held) {
    const isHopeless = failed.load <= from || (failed.result.inFlight?.mean ?? 0) < ALONE;
    return isHopeless ? undefined : Math.max(from, rounded(axis, failed.load / 2));
  }
  const middle = rounded(axis, (held.load + failed.load) / 2);
  const precision = axis === "rate" && !hasFixedLength(plan) ? RATE_PRECISION : PRECISION;
  return middle > held.load && failed.load > (1 + precision) * held.load ? middle : undefined;
}

/** How far past the limit a search of rates goes to find where the server saturates. */
const FURTHEST = 8;

/** The next rate that may overload the server, if none has yet. */
function nextTowardSaturation({ to }: Range, points: MeasuredPoint[]): number | undefined {
  const [held, top] = [points.findLast(holds), points.at(-1) as MeasuredPoint];
  if (!held || top.load >= Math.min(to, FURTHEST * held.load)) return undefined;
  const isBeyond = top.counts.overloaded || top.result.verdict === "invalid";
  return isBeyond ? undefined : Math.min(2 * top.load, to);
}

/** Undefined when this stage is complete. */
export function nextLoad(plan: SweepPlan, measured: MeasuredPoint[]): number | undefined {
  const { axis, loads } = plan;
  if (Array.isArray(loads)) return loads[measured.length];
  const points = byLoad(measured);
  const seeksSaturation = axis === "rate" && !hasFixedLength(plan) && points.length > 0;
  return (seeksSaturation ? nextTowardSaturation(loads, points) : undefined) ?? nextInRange(plan, loads, points);
}

const RATE_SECONDS = 20;
const SPARE_REQUESTS = 32;

/** A run at a rate lasts at least this many times as long as an answer, so that the server has filled. */
const LEAST_STAYS = 6;

/**
 * The default number of requests at a point. For a concurrency it is DeepSpeed-FastGen's: four rounds, plus some for
 * low loads. `stayS` is how long a request or a session takes.
 */
export function requestsAt(axis: Axis, load: number, stayS = 0): number {
  if (axis === "concurrency") return 4 * load + SPARE_REQUESTS;
  return Math.max(SPARE_REQUESTS, Math.ceil(Math.max(RATE_SECONDS, LEAST_STAYS * stayS) * load));
}
