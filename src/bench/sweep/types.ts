// A sweep as `--json` saves it.

import type { Report } from "../report/report.ts";
import type { Slo } from "../report/slo.ts";

export type Axis = "concurrency" | "rate";

export const PERCENTILES = ["mean", "p50", "p90", "p95", "p99", "max"] as const;

/** A load meets the SLO when each latency, at the percentile, is within its limit. */
export interface SloTarget {
  slo: Slo;
  percentile: (typeof PERCENTILES)[number];
}

export interface Point {
  /** A concurrency, or requests a second. */
  load: number;
  /** Null with no SLO. */
  meets: boolean | null;
  /** What went wrong at this load, such as "TTFT p99 is 612 ms". Empty if nothing did. */
  misses: string[];
  /** All that `--json` saves of a single run. */
  result: Report & { settings?: { multiTurn?: boolean }; skippedRecords?: Record<string, number> };
}

export interface Sweep {
  schema: 1;
  kind: "sweep";
  axis: Axis;
  /** The knee and the answer, in a sentence. */
  summary: string;
  /** What was measured, and with what workload, in a few words each. */
  subject: string;
  workload: string;
  objective: SloTarget | null;
  /** The load past which latency grows and throughput hardly does. Null if the points show none. */
  knee: number | null;
  /** The most load that met the SLO. */
  best: number | null;
  interrupted: boolean;
  /** By rising load. */
  points: Point[];
}
