import { stringify } from "csv-stringify/sync";
import { FASTGEN_SPEEDS } from "./objectives.ts";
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
const FIRST_COLUMNS: [string, Cell][] = [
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

const COLUMNS: [string, Cell][] = [
  ...FIRST_COLUMNS,
  ["mean_output_tokens", ({ report }) => figure(report.meanOutputTokens)],
  ["error_share", ({ report }) => figure(report.shares?.error)],
  ["timeout_share", ({ report }) => figure(report.shares?.timeout)],
  ["slow_share", ({ report }) => figure(report.shares?.slow)],
  ["in_flight_mean", ({ report }) => figure(report.inFlight?.mean)],
  ["in_flight_peak", ({ report }) => report.inFlight?.peak],
  ["goodput_rps", ({ report }) => figure(report.goodput?.rps)],
  ...FASTGEN_SPEEDS.map((speed, at): [string, Cell] => [
    `effective_rps_${speed}`,
    ({ report }) => figure(report.effectiveThroughput?.[at]?.rps),
  ]),
  ["token_source", ({ report }) => Object.keys(report.tokenSources.output).sort().join(" ")],
  ["findings", ({ report }) => report.findings.map(({ code }) => code).join(" ")],
];

export const CSV_COLUMNS = COLUMNS.map(([name]) => name);
export const CSV_HEADER = stringify([CSV_COLUMNS]);

/** How many columns a file with this header takes, if it is ours. Older files end at `dataset`. */
export function csvWidth(header: string): number | undefined {
  const names = header.replaceAll('"', "").split(",");
  const isOurs = names.length >= FIRST_COLUMNS.length && names.every((name, at) => name === COLUMNS[at]?.[0]);
  return isOurs ? names.length : undefined;
}

export function csvCells(run: CsvRun): ReturnType<Cell>[] {
  return COLUMNS.map(([, cell]) => cell(run));
}

export function csvRow(run: CsvRun, width = COLUMNS.length): string {
  return stringify([csvCells(run).slice(0, width)], { escape_formulas: true });
}
