import { stringify } from "csv-stringify/sync";
import type { Report } from "./report.ts";

export interface CsvRun {
  report: Report;
  concurrency: number;
  model: string;
  dataset: string;
}

type Cell = (run: CsvRun) => string | number | undefined;

function figure(value: number | null | undefined): number | undefined {
  return typeof value === "number" ? Number(value.toPrecision(6)) : undefined;
}

function latencyColumns(name: "ttft" | "tpot" | "itl" | "e2e"): [string, Cell][] {
  return (["mean", "p50", "p99"] as const).map((statistic) => [
    `${name}_${statistic}_ms`,
    ({ report }) => figure(report[`${name}Ms`]?.[statistic]),
  ]);
}

/** The first six are lmdeploy's, spelling included, because scripts read them. */
const COLUMNS: [string, Cell][] = [
  ["batch", (run) => run.concurrency],
  ["num_promts", ({ report }) => report.requests.sent],
  ["RPS", ({ report }) => figure(report.rps)],
  ["RPM", ({ report }) => figure(report.rps && 60 * report.rps)],
  ["throughput(out tok/s)", ({ report }) => figure(report.outputTokensPerS)],
  ["throughput(total tok/s)", ({ report }) => figure(report.totalTokensPerS)],
  ...latencyColumns("ttft"),
  ...latencyColumns("tpot"),
  ...latencyColumns("itl"),
  ...latencyColumns("e2e"),
  ["errors", ({ report }) => report.requests.failed],
  ["verdict", ({ report }) => report.verdict],
  ["model", (run) => run.model],
  ["dataset", (run) => run.dataset],
];

export const CSV_HEADER = stringify([COLUMNS.map(([name]) => name)]);

export function csvRow(run: CsvRun): string {
  return stringify([COLUMNS.map(([, cell]) => cell(run))], { escape_formulas: true });
}
