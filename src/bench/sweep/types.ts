// A sweep as `--json` saves it.

import type { Report } from "../report/report.ts";
import type { Slo } from "../report/slo.ts";
import type { Deployment } from "./cost.ts";

export type Axis = "concurrency" | "rate";

export const PERCENTILES = ["mean", "p50", "p90", "p95", "p99", "max"] as const;

/** A load meets the SLO when each latency, at the percentile, is within its limit. */
export interface SloTarget {
  slo: Slo;
  percentile: (typeof PERCENTILES)[number];
}

/** A search brackets the limit with short runs, refines it with longer ones, and confirms a load just below it. */
export type Stage = "search" | "refine" | "confirm";

/** What a point's records show beyond its result. An arrival is a request, or a session of several. */
export interface PointCounts {
  arrivals: number;
  /** From when an arrival was due until its last answer ended. */
  meanStayS: number;
  /** The most requests that exceeded any one limit of the SLO. */
  overLimit: number;
  /** Arrivals completed a second, in the middle of the run. */
  servedPerS: number;
  /** The run was at a rate that the server fell behind. */
  overloaded?: boolean;
}

export interface Point {
  /** A concurrency, or requests a second. */
  load: number;
  /** This and `counts` are absent from sweeps that an earlier version saved. */
  stage?: Stage;
  counts?: PointCounts;
  /** Null with no SLO. */
  meets: boolean | null;
  /** What went wrong at this load, such as "TTFT p99 is 612 ms". Empty if nothing did. */
  misses: string[];
  /** All that `--json` saves of a single run. */
  result: Report & { settings?: { multiTurn?: boolean }; skippedRecords?: Record<string, number> };
}

/** A point that this version measured. */
export type MeasuredPoint = Required<Point>;

/** A sweep's answer: the most load that one replica should take. */
export interface Capacity {
  /** The load of one of the points. A higher point may have met the SLO too, by luck or in a short run. */
  load: number;
  /** The load in arrivals a second. For a concurrency, it is the requests a second that were measured. */
  rate: number;
  /** The load held in a run that was long enough for the percentile, and for a queue to settle. */
  confirmed: boolean;
  /** The estimated load at which the SLO is only just met. Null where the sweep made no estimate. */
  limit: number | null;
  /** The most arrivals a second that were served. Unless `reached`, the server may be able to serve more. */
  saturation: { rate: number; reached: boolean };
}

export interface Sweep {
  schema: 1;
  kind: "sweep";
  axis: Axis;
  /** The answer in one short sentence, and then what it rests on. */
  summary: string;
  /** What was measured, and with what workload, in a few words each. */
  subject: string;
  workload: string;
  objective: SloTarget | null;
  /** The load past which latency grows and throughput hardly does. Null if the points show none. */
  knee: number | null;
  /** The answer under an SLO: the same as `capacity.load`. */
  best: number | null;
  /** Null where no load held, or none was sought. This and `deployment` are absent from older sweeps. */
  capacity?: Capacity | null;
  /** Null without `--target-rate` and `--price-per-hour`. */
  deployment?: Deployment | null;
  interrupted: boolean;
  /** By rising load. */
  points: Point[];
}
