// A sweep for a terminal, a spreadsheet and a pull request.

import { markdownDocument, markdownRows, markdownTable, markdownText } from "../markdown.ts";
import { type CsvCell, type CsvRun, csvCells, RUN_COLUMNS } from "../report/csv.ts";
import { LATENCY_LABELS } from "../report/latencies.ts";
import type { Report } from "../report/report.ts";
import { SLO_LATENCIES } from "../report/slo.ts";
import { readAgreement } from "../report/verification/text.ts";
import { textTable } from "../text-table.ts";
import { amount, grouped, groupedOrDash, type Row } from "../words.ts";
import { describeSlo, findingRows, splitSummary } from "./conclude.ts";
import type { Axis, Point, Sweep } from "./types.ts";

export const SWEEP_COLUMNS = [...RUN_COLUMNS, "rate", "meets_slo", "misses", "stage"];

export function sweepCsvCells(axis: Axis, { load, meets, misses, stage }: Point, run: CsvRun): CsvCell[] {
  return [...csvCells(run), axis === "rate" ? load : undefined, meets?.toString(), misses.join("; "), stage];
}

export function axisHeading({ axis, points }: Sweep): string {
  if (axis === "concurrency") return "Concurrency";
  return points[0]?.result.settings?.multiTurn ? "Conversations/s" : "Rate";
}

function describeOutcome(sweep: Sweep, point: Point): string {
  const { points, objective, knee, best, capacity } = sweep;
  const { load, meets, misses, result } = point;
  // Of several runs at one load, the last is the longest.
  const isAt = (wanted: number | null) => point === points.findLast((each) => each.load === wanted);
  return [
    result.verdict,
    objective ? (meets ? "meets" : "misses") : misses.length > 0 && result.verdict !== "invalid" && "falls behind",
    isAt(knee) && "the knee",
    isAt(capacity?.load ?? best) && (load === points.at(-1)?.load ? "the limit is at least this" : "the answer"),
  ]
    .filter(Boolean)
    .join(", ");
}

function pointTable(sweep: Sweep): string {
  const { points, objective } = sweep;
  const statistic = objective?.percentile ?? "p99";
  const all: [heading: string, read: (result: Report) => number | null | undefined, decimals?: number][] = [
    ["RPS", ({ rps }) => rps, 2],
    ["Inputs/s", ({ inputsPerS }) => inputsPerS],
    ["Tokens/s", ({ outputTokensPerS }) => outputTokensPerS],
    ["Agreement %", readAgreement],
    ["Per user", ({ outputTokensPerSPerUser }) => outputTokensPerSPerUser],
    // Embeddings have only input tokens.
    ["Per GPU", ({ gpu }) => gpu?.outputTokensPerSPerGpu ?? gpu?.totalTokensPerSPerGpu],
    ["J/token", ({ gpu }) => gpu?.joulesPerOutputToken ?? gpu?.joulesPerTotalToken, 3],
    [`TTFT ${statistic} ms`, ({ ttftMs }) => ttftMs?.[statistic]],
    [`TPOT ${statistic} ms`, ({ tpotMs }) => tpotMs?.[statistic]],
    [`E2E ${statistic} ms`, ({ e2eMs }) => e2eMs?.[statistic]],
    ["Goodput", ({ goodput }) => goodput?.rps, 2],
  ];
  const columns = all.filter(([, read]) => points.some(({ result }) => typeof read(result) === "number"));
  const rows = points.map((point) => [
    `${point.load}`,
    grouped(point.result.requests.sent),
    ...columns.map(([, read, decimals]) => groupedOrDash(read(point.result), decimals)),
    describeOutcome(sweep, point),
  ]);
  return textTable([[axisHeading(sweep), "Requests", ...columns.map(([heading]) => heading), "Verdict"], ...rows]);
}

export function sweepText(sweep: Sweep): string {
  const setup = [
    ["Target", sweep.subject],
    ["Workload", sweep.workload],
    ...(sweep.objective ? [["SLO", describeSlo(sweep.objective)]] : []),
  ];
  const findings = findingRows(sweep).map(([code, words]) => `${code}: ${words.replaceAll("\n", "\n  ")}`);
  const gpuNotes = sweep.points.at(-1)?.result.gpu?.telemetry?.notes.map((note) => `gpu: ${note}`) ?? [];
  const sentences = splitSummary(sweep).join("\n");
  const sections = [sentences, textTable(setup), pointTable(sweep), [...findings, ...gpuNotes].join("\n")];
  return `${sections.filter(Boolean).join("\n\n")}\n`;
}

export function sweepMarkdown(sweep: Sweep): string {
  const { points, objective, subject, workload } = sweep;
  const percentile = objective?.percentile ?? "p99";
  const latencies = SLO_LATENCIES.filter((name) => points.some(({ result }) => result[`${name}Ms`]));
  const header = latencies.map((name) => `${LATENCY_LABELS[name]} ${percentile} ms`);
  const agreement = points.some(({ result }) => result.verification) ? ["Agreement %"] : [];
  const rows = points.map(({ load, meets, misses, result }) => [
    `${load}`,
    grouped(result.requests.sent),
    amount(result.rps),
    amount(result.outputTokensPerS),
    ...agreement.map(() => amount(readAgreement(result))),
    ...latencies.map((name) => amount(result[`${name}Ms`]?.[percentile])),
    [result.verdict, ...(meets ? ["meets the SLO"] : misses)].join("; "),
  ]);
  const [answer, ...notes] = splitSummary(sweep);
  const slo: Row[] = objective ? [["SLO", describeSlo(objective)]] : [];
  return markdownDocument([
    "### llmbench: sweep",
    `**${markdownText(answer)}**`,
    markdownText(notes.join(" ")),
    markdownRows([["Target", subject], ["Workload", workload], ...slo]),
    markdownTable([[axisHeading(sweep), "Requests", "RPS", "Tokens/s", ...agreement, ...header, "Verdict"], ...rows]),
    markdownRows(findingRows(sweep)),
  ]);
}
