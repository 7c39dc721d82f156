import type { RequestRecord } from "../record.ts";
import type { Definitions } from "../report/definitions.ts";
import type { Report, ReportOptions } from "../report/report.ts";
import type { Row } from "../words.ts";

/** What is known of a run before its first request. */
export interface RunDescription {
  model: string;
  dataset: string;
  concurrency: number;
  /** What ran, for people. */
  setup: Row[];
  settings: { label?: string; [name: string]: unknown };
  /** The dataset's records that could not be sent, by reason. */
  skippedRecords?: Record<string, number>;
  options: ReportOptions;
}

/** What is known once it has ended. */
export interface RunClosing {
  /** What the target counted for itself, for people. */
  target: Row[];
  options: ReportOptions;
  /** What `--json` holds beside the report. */
  context: { settings?: object; environment?: object; definitions?: Definitions; [key: string]: unknown };
}

export interface RunResult extends RunDescription, RunClosing {
  report: Report;
}

/** A run as `--json` saves it. */
export function toJsonResult({ report, context, skippedRecords }: RunResult): Report {
  return { ...report, skippedRecords, ...context } as Report;
}

/**
 * A line of a record file. A file has only requests, so what a report needs beyond them rides on a run's first and
 * last. A run that has an opening and no closing was cut off. `records` is how many it had.
 */
export type SavedRecord = RequestRecord & { opening?: RunDescription; closing?: RunClosing & { records: number } };
