import { grouped } from "../words.ts";
import { type Distribution, STATISTICS } from "./figures.ts";
import type { Report } from "./report.ts";

export type Row = [label: string, value: string];

const LABEL_WIDTH = 16;
const ABSENT = "-";

function rate(value: number | null, decimals: number): string {
  return value === null ? ABSENT : grouped(value, decimals);
}

function labelled(rows: Row[]): string {
  return rows.map(([label, value]) => label.padEnd(LABEL_WIDTH) + value).join("\n");
}

function totals({ requests, tokens, durationS, rps, outputTokensPerS, totalTokensPerS }: Report): Row[] {
  const interrupted = requests.interrupted > 0 ? `, ${grouped(requests.interrupted)} interrupted` : "";
  const cached = tokens.cached > 0 ? ` (${grouped(tokens.cached)} from the prefix cache)` : "";
  return [
    ["Requests", `${grouped(requests.completed)} completed, ${grouped(requests.failed)} failed${interrupted}`],
    ["Tokens", `${grouped(tokens.input)} in${cached}, ${grouped(tokens.output)} out`],
    ["Duration", `${grouped(durationS, 2)} s`],
    ["RPS", `${rate(rps, 3)} (${rate(rps && 60 * rps, 1)} a minute)`],
    ["Throughput", `${rate(outputTokensPerS, 1)} output tokens/s, ${rate(totalTokensPerS, 1)} total tokens/s`],
  ];
}

function latencies(report: Report): Row[] {
  const cells = (distribution: Distribution | null) => STATISTICS.map((name) => rate(distribution?.[name] ?? null, 1));
  const table: [string, readonly string[]][] = [
    ["Latency (ms)", STATISTICS],
    ["TTFT", cells(report.ttftMs)],
    ["TPOT", cells(report.tpotMs)],
    ["ITL", cells(report.itlMs)],
    ["End-to-end", cells(report.e2eMs)],
  ];
  const width = Math.max(...table.flatMap(([, row]) => row.map((cell) => cell.length)));
  return table.map(([label, row]) => [label, row.map((cell) => cell.padStart(width)).join("  ")]);
}

function judgement({ verdict, findings, interrupted }: Report): string {
  const lines = findings.map(({ code, message }) => `  ${code}: ${message.replaceAll("\n", "\n    ")}`);
  if (interrupted)
    lines.unshift("  The run was interrupted. Figures count only the requests that finished, so rates read low.");
  return [labelled([["Verdict", verdict]]), ...lines].join("\n");
}

/** `setup` says what ran, and `target` what the target counted for itself. */
export function reportText(report: Report, setup: Row[], target: Row[]): string {
  const sections = [setup, totals(report), latencies(report), target].map(labelled);
  return `${[...sections, judgement(report)].join("\n\n")}\n`;
}
