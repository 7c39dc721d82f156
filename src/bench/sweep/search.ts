// Which load to try next, from the points so far.
import { byLoad, holds } from "./point.ts";
import type { Axis, Point, SloTarget } from "./types.ts";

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
}

export const DEFAULT_RANGES: Record<Axis, Range> = {
  concurrency: { from: 1, to: 1024 },
  rate: { from: 0.01, to: 4096, start: 1 },
};

/** A search ends when the most load that held is within this share of the least that did not. */
const PRECISION = 0.05;
/** Throughput has levelled off when two doublings in a row have each added less than this share. */
const LEAST_GAIN = 0.1;
/** With fewer requests in flight on average, most ran alone, and a lower rate would make them no quicker. */
const ALONE = 0.5;

function rounded(axis: Axis, load: number): number {
  return axis === "concurrency" ? Math.floor(load) : Number(load.toPrecision(3));
}

function hasLevelledOff(points: Point[]): boolean {
  const rates = points.slice(-3).map(({ result }) => result.outputTokensPerS ?? result.rps ?? 0);
  return (
    rates.length === 3 &&
    rates.slice(1).every((rate, at) => rate < (1 + LEAST_GAIN) * Math.max(...rates.slice(0, at + 1)))
  );
}

/** Whether the sweep searches for the highest sustainable load. A concurrency sweep with no SLO only finds the knee. */
export function seeksEdge({ axis, objective }: SweepPlan): boolean {
  return objective !== null || axis === "rate";
}

/** Doubles until a load fails, then bisects. With no edge to seek it only doubles, until throughput levels off. */
function nextInRange(plan: SweepPlan, { from, to, start = from }: Range, points: Point[]) {
  if (points.length === 0) return start;
  const { axis } = plan;
  const held = points.findLast(holds);
  const failed = points.find((point) => !holds(point));
  if (!failed) {
    const { load } = held as Point;
    return load >= to || (!seeksEdge(plan) && hasLevelledOff(points)) ? undefined : Math.min(2 * load, to);
  }
  if (!seeksEdge(plan)) return undefined;
  if (!held) {
    const isHopeless = failed.load <= from || (failed.result.inFlight?.mean ?? 0) < ALONE;
    return isHopeless ? undefined : Math.max(from, rounded(axis, failed.load / 2));
  }
  const middle = rounded(axis, (held.load + failed.load) / 2);
  return middle > held.load && failed.load > (1 + PRECISION) * held.load ? middle : undefined;
}

/** Undefined when the sweep is complete. */
export function nextLoad(plan: SweepPlan, points: Point[]): number | undefined {
  const { loads } = plan;
  return Array.isArray(loads) ? loads[points.length] : nextInRange(plan, loads, byLoad(points));
}

const RATE_SECONDS = 20;
const SPARE_REQUESTS = 32;

/**
 * The default number of requests at a point. For a concurrency it is DeepSpeed-FastGen's: four rounds, plus some for
 * low loads.
 */
export function requestsAt(axis: Axis, load: number): number {
  return axis === "concurrency" ? 4 * load + SPARE_REQUESTS : Math.max(SPARE_REQUESTS, Math.ceil(RATE_SECONDS * load));
}
