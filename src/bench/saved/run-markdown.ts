import { markdownDocument, markdownRows, markdownTable, markdownText } from "../markdown.ts";
import { labelOf } from "../report/labels.ts";
import type { Report } from "../report/report.ts";
import { STATISTICS } from "../report/samples.ts";
import { INTERRUPTED_NOTE, listLatencies, type Shown, serverRows, totals } from "../report/text.ts";
import { breakdownTables } from "../report/traffic-text.ts";
import { splitTables, verificationRows } from "../report/verification/text.ts";
import { amount, type Row } from "../words.ts";
import type { RunResult } from "./run-result.ts";

/** `report` is of the one run, or of its repeats pooled. */
export function runMarkdown(results: RunResult[], report: Report, shown: Shown): string {
  const { settings, setup, target } = results[0] as RunResult;
  const findings = report.findings.map(({ code, message }): Row => [code, message]);
  if (report.interrupted) findings.unshift(["interrupted", INTERRUPTED_NOTE]);
  if (report.checksNotMade.length > 0)
    findings.push(["Not checked", report.checksNotMade.map(({ code }) => code).join(", ")]);
  const latencies = listLatencies(report).flatMap(([label, ms]) =>
    ms ? [[label, ...STATISTICS.map((statistic) => amount(ms[statistic]))]] : [],
  );
  const own: Row[] = results.length > 1 ? [["Runs", `${results.length}, pooled`]] : target;
  return markdownDocument([
    `### llmbench: ${markdownText(labelOf(settings))}`,
    markdownRows([
      ...setup.filter(([label]) => label !== "Label"),
      ...totals(report, shown),
      ...own,
      ...serverRows(report),
      ...verificationRows(report.verification),
    ]),
    latencies.length > 0 && markdownTable([["Latency (ms)", ...STATISTICS], ...latencies]),
    ...[...breakdownTables(report), ...splitTables(report.verification)].map((rows) => markdownTable(rows)),
    `Verdict: **${report.verdict}**`,
    markdownRows(findings),
  ]);
}
