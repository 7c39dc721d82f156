// A sweep for a terminal and a spreadsheet.
import { type CsvCell, type CsvRun, csvCells, RUN_COLUMNS } from "../report/csv.ts";
import { textTable } from "../text-table.ts";
import { groupedOrDash } from "../words.ts";
import { describeSlo, findingRows, isOpenEnded } from "./conclude.ts";
import type { Axis, Point, Sweep } from "./types.ts";

export const SWEEP_COLUMNS = [...RUN_COLUMNS, "rate", "meets_slo", "misses"];

export function sweepCsvCells(axis: Axis, { load, meets, misses }: Point, run: CsvRun): CsvCell[] {
  return [...csvCells(run), axis === "rate" ? load : undefined, meets?.toString(), misses.join("; ")];
}

export function axisHeading({ axis, points }: Sweep): string {
  if (axis === "concurrency") return "Concurrency";
  return points[0]?.result.settings?.multiTurn ? "Conversations/s" : "Rate";
}

function pointTable(sweep: Sweep): string {
  const { points, objective, knee, best } = sweep;
  const statistic = objective?.percentile ?? "p99";
  const rows = points.map(({ load, meets, misses, result }) => [
    `${load}`,
    groupedOrDash(result.rps, 2),
    groupedOrDash(result.outputTokensPerS),
    ...[result.ttftMs, result.tpotMs, result.e2eMs].map((latency) => groupedOrDash(latency?.[statistic])),
    ...(objective ? [groupedOrDash(result.goodput?.rps, 2)] : []),
    [
      result.verdict,
      objective ? (meets ? "meets" : "misses") : misses.length > 0 && result.verdict !== "invalid" && "falls behind",
      load === knee && "the knee",
      load === best && (isOpenEnded(sweep) ? "the limit is at least this" : "the answer"),
    ]
      .filter(Boolean)
      .join(", "),
  ]);
  const latencies = ["TTFT", "TPOT", "E2E"].map((name) => `${name} ${statistic} ms`);
  const goodput = objective ? ["Goodput"] : [];
  return textTable([[axisHeading(sweep), "RPS", "Tokens/s", ...latencies, ...goodput, "Verdict"], ...rows]);
}

export function sweepText(sweep: Sweep): string {
  const setup = [
    ["Target", sweep.subject],
    ["Workload", sweep.workload],
    ...(sweep.objective ? [["SLO", describeSlo(sweep.objective)]] : []),
  ];
  const findings = findingRows(sweep).map(([code, words]) => `${code}: ${words.replaceAll("\n", "\n  ")}`);
  const sections = [textTable(setup), pointTable(sweep), findings.join("\n"), sweep.summary];
  return `${sections.filter(Boolean).join("\n\n")}\n`;
}
