// A sweep for a terminal and a spreadsheet.
import { stringify } from "csv-stringify/sync";
import { CSV_COLUMNS, type CsvRun, csvCells } from "../report/csv.ts";
import { textTable } from "../text-table.ts";
import { grouped } from "../words.ts";
import { describeObjective, loadName } from "./conclude.ts";
import type { Axis, Point, Sweep } from "./types.ts";

export const SWEEP_CSV_HEADER = stringify([[...CSV_COLUMNS, "rate", "meets_slo", "misses"]]);

export function sweepCsvRow(axis: Axis, { load, meets, misses }: Point, run: CsvRun): string {
  const own = [axis === "rate" ? load : undefined, meets?.toString(), misses.join("; ")];
  return stringify([[...csvCells(run), ...own]], { escape_formulas: true });
}

function pointTable({ axis, points, objective, knee, best }: Sweep): string {
  const statistic = objective?.percentile ?? "p99";
  const cell = (value: number | null | undefined, decimals = 1) =>
    typeof value === "number" ? grouped(value, decimals) : "-";
  const rows = points.map(({ load, meets, misses, result }) => [
    `${load}`,
    cell(result.rps, 2),
    cell(result.outputTokensPerS),
    ...[result.ttftMs, result.tpotMs, result.e2eMs].map((latency) => cell(latency?.[statistic])),
    ...(objective ? [cell(result.goodput?.rps, 2)] : []),
    [
      result.verdict,
      objective ? (meets ? "meets" : "misses") : misses.length > 0 && result.verdict !== "invalid" && "falls behind",
      load === knee && "the knee",
      load === best && "the answer",
    ]
      .filter(Boolean)
      .join(", "),
  ]);
  const latencies = ["TTFT", "TPOT", "E2E"].map((name) => `${name} ${statistic} ms`);
  const goodput = objective ? ["Goodput"] : [];
  return textTable([
    [axis === "rate" ? "Rate" : "Concurrency", "RPS", "Tokens/s", ...latencies, ...goodput, "Verdict"],
    ...rows,
  ]);
}

/** Each finding once, in the words of the highest load that had it. */
function findingLines({ axis, points }: Sweep): string[] {
  const seen = new Map<string, { loads: number[]; message: string }>();
  for (const { load, result } of points) {
    for (const { code, message } of result.findings) {
      seen.set(code, { loads: [...(seen.get(code)?.loads ?? []), load], message });
    }
  }
  return [...seen].map(([code, { loads, message }]) => {
    const others = loads.length > 1 ? ` (also at ${loads.slice(0, -1).join(", ")})` : "";
    return `${code} at ${loadName(axis, loads.at(-1) as number)}${others}: ${message.replaceAll("\n", "\n  ")}`;
  });
}

export function sweepText(sweep: Sweep): string {
  const setup = [
    ["Subject", sweep.subject],
    ["Workload", sweep.workload],
    ...(sweep.objective ? [["Objective", describeObjective(sweep.objective)]] : []),
  ];
  const sections = [textTable(setup), pointTable(sweep), findingLines(sweep).join("\n"), sweep.summary];
  return `${sections.filter(Boolean).join("\n\n")}\n`;
}
