// The rows and tables for `TrafficMetrics`, which the terminal and the page share.
import { counted, grouped, groupedOrDash, percent, type Row } from "../words.ts";
import type { GroupMetrics } from "./breakdown.ts";
import type { Report } from "./report.ts";
import type { SchemaCounts } from "./traffic.ts";

function describeSchemaCounts({ matched, mismatched, cutOff, unchecked }: SchemaCounts): string {
  const checked = matched + mismatched;
  return [
    checked > 0 && `${grouped(matched)} of ${grouped(checked)} match the schema (${percent(matched / checked)})`,
    cutOff > 0 && `${grouped(cutOff)} cut off by the output limit`,
    unchecked > 0 && `${grouped(unchecked)} not checked`,
  ]
    .filter(Boolean)
    .join("; ");
}

function describeReasoning({ tokens, answerTokens, unanswered }: NonNullable<Report["reasoning"]>): string {
  const split = `${counted(tokens, "token")} (${percent(tokens / (tokens + answerTokens))}), and ${grouped(answerTokens)} of answer`;
  return unanswered > 0 ? `${split}; ${counted(unanswered, "response")} ended before any answer` : split;
}

export function trafficRows({ images, reasoning, toolCalls, jsonAnswers, hitRate }: Report): Row[] {
  const seen = typeof hitRate?.seen === "number" ? percent(hitRate.seen) : "not reported";
  const rows: [string, string | undefined][] = [
    ["Images", images === undefined ? undefined : grouped(images)],
    ["Reasoning", reasoning && describeReasoning(reasoning)],
    ["Tool calls", toolCalls && describeSchemaCounts(toolCalls)],
    ["JSON answers", jsonAnswers && describeSchemaCounts(jsonAnswers)],
    ["Cache hit rate", hitRate && `${seen}; the workload allows ${percent(hitRate.allowed)}`],
  ];
  return rows.filter((row): row is Row => Boolean(row[1]));
}

const COLUMNS: [heading: string, cell: (group: GroupMetrics) => number | null | undefined, decimals: number][] = [
  ["requests", ({ requests }) => requests, 0],
  ["tokens in", ({ meanInputTokens }) => meanInputTokens, 0],
  ["cached %", ({ cachedShare }) => cachedShare && 100 * cachedShare, 1],
  ["TTFT p50", ({ ttftMs }) => ttftMs?.p50, 1],
  ["TTFT p99", ({ ttftMs }) => ttftMs?.p99, 1],
  ["TPOT p50", ({ tpotMs }) => tpotMs?.p50, 1],
  ["E2E p50", ({ e2eMs }) => e2eMs?.p50, 1],
];

/** A table by turn and one by model, where the run has several. Each is a header and a row for each group. */
export function breakdownTables({ byTurn, byModel }: Report): string[][][] {
  const table = (title: string, groups: GroupMetrics[]) => [
    [title, ...COLUMNS.map(([heading]) => heading)],
    ...groups.map((group) => [
      group.name || "(default)",
      ...COLUMNS.map(([, cell, decimals]) => groupedOrDash(cell(group), decimals)),
    ]),
  ];
  return [byTurn && table("By turn", byTurn), byModel && table("By model", byModel)].filter(
    (each) => each !== undefined,
  );
}
