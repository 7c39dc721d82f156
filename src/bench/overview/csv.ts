// Runs side by side for a spreadsheet: a row for each run, and for each that gave no result.
import { type CsvCell, csvCells, RUN_COLUMNS, rounded } from "../report/csv.ts";
import { fromJsonResult, type JsonResult } from "../saved/run-result.ts";
import { costPerMillion } from "../sweep/cost.ts";
import type { Overview } from "./types.ts";

export const OVERVIEW_COLUMNS = [
  ...RUN_COLUMNS,
  "server",
  "workload",
  "load",
  "within_slo",
  "best",
  "cost_per_million_tokens",
  "reason",
];

export function overviewCsvRows({ workloads, servers, runs, failures, objective }: Overview): CsvCell[][] {
  const rows: CsvCell[][] = [];
  for (const { name, settings, best } of workloads) {
    for (const [place, { server, load, misses, runs: repeats }] of settings.entries()) {
      const price = servers.find((each) => each.name === server)?.pricePerHour;
      for (const at of repeats) {
        const result = runs[at] as JsonResult;
        const cost = costPerMillion(price, result.outputTokensPerS || result.totalTokensPerS);
        const outcome = [objective ? `${misses.length === 0}` : undefined, `${place === best}`];
        rows[at] = [
          ...csvCells(fromJsonResult(result)),
          server,
          name,
          load,
          ...outcome,
          rounded(cost),
          misses.join("; "),
        ];
      }
    }
  }
  for (const failure of failures) {
    const cells: Record<string, string> = { ...failure, label: failure.server, verdict: "failed", best: "false" };
    rows.push(OVERVIEW_COLUMNS.map((name) => cells[name]));
  }
  return rows;
}
