import type { RequestRecord } from "../record.ts";
import type { TargetCounters } from "../targets/target.ts";
import { type Figures, figuresOf } from "./figures.ts";
import { doubtsFigures, type Finding, findingsOf } from "./findings.ts";

export type Verdict = "valid" | "suspect" | "invalid";

export interface Report extends Figures {
  schema: 1;
  verdict: Verdict;
  findings: Finding[];
  /** The run stopped before every planned request had ended. */
  interrupted: boolean;
}

export interface ReportOptions {
  /** The share of requests that may fail in a run that is not `invalid`. */
  maxErrorRate: number;
  counters?: TargetCounters;
}

export function reportOf(records: readonly RequestRecord[], { maxErrorRate, counters }: ReportOptions): Report {
  const figures = figuresOf(records);
  const findings = findingsOf({ records, figures, counters });
  const { completed, failed } = figures.requests;
  const ended = completed + failed;
  const interrupted = records[0] === undefined || ended < records[0].run.planned;

  let verdict: Verdict = "valid";
  if (completed === 0 || failed / ended > maxErrorRate) verdict = "invalid";
  else if (interrupted || findings.some(doubtsFigures)) verdict = "suspect";
  return { schema: 1, verdict, findings, interrupted, ...figures };
}
