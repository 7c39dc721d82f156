import { describeAnswers, describeConcurrency, describeLoadPattern } from "../load-words.ts";
import type { RequestRecord, RunIdentity } from "../record.ts";
import type { Definitions } from "../report/definitions.ts";
import { identifyServer } from "../report/labels.ts";
import { mergeChecksNotMade, type Report, type ReportOptions } from "../report/report.ts";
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
export interface JsonResult extends Report {
  run: RunIdentity;
  settings: RunDescription["settings"] & { multiTurn?: boolean };
  environment?: object;
  engine?: { info: object };
  skippedRecords?: Record<string, number>;
  /** The shards that `report` merged into it. */
  shards?: RunIdentity[];
}

export function toJsonResult({ report, context, skippedRecords }: RunResult): JsonResult {
  return { ...report, skippedRecords, ...context } as JsonResult;
}

/** A saved result has no rows for people, so they are made again from its settings. */
export function fromJsonResult(saved: JsonResult): RunResult {
  const { run, settings, skippedRecords } = saved;
  const { label, url, software, version, model = "" } = identifyServer(settings);
  const dataset = String(settings.dataset ?? "");
  const program = [software, version].filter(Boolean).join(" ");
  const load = [
    dataset,
    describeAnswers(settings.maxTokens as number),
    run.load.kind !== "concurrency" && describeLoadPattern(run.load, settings.multiTurn),
    run.concurrency > 0 && describeConcurrency(run.concurrency, run.planned || Infinity),
  ];
  const setup: Row[] = [
    ["Label", label],
    ["Server", url ? `${url} (${[program, settings.protocol].filter(Boolean).join(", ")})` : "in this process"],
    ["Model", model || "not named"],
    ["Workload", load.filter(Boolean).join(", ")],
  ];
  // Results of earlier versions don't list the checks that were not made.
  const report = { ...saved, checksNotMade: mergeChecksNotMade([saved]) };
  const context = { run, settings, environment: saved.environment };
  const options = { maxErrorRate: 0 };
  return {
    model,
    dataset,
    concurrency: run.concurrency,
    setup,
    settings,
    skippedRecords,
    options,
    target: [],
    context,
    report,
  };
}

/**
 * A line of a record file. A file has only requests, so whatever else a report needs is added to a run's first and
 * last. A run that has an opening and no closing was cut off. `records` is how many it had.
 */
export type SavedRecord = RequestRecord & { opening?: RunDescription; closing?: RunClosing & { records: number } };
