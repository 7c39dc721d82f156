import { grouped } from "../words.ts";
import { makesSuspect } from "./findings/findings.ts";
import type { Report } from "./report.ts";
import type { Distribution } from "./samples.ts";

export interface KnownTiming {
  ttftMs: number;
  gapMs: number;
}

/** The client's error at one concurrency: measured minus true. Null where nothing completed. */
export interface Calibration {
  concurrency: number;
  ttftErrorMs: { p50: number; p99: number } | null;
  /** Of the median, as a share of the true gap. */
  tpotError: number | null;
  /** How late the mock says that it was, at the median: with first tokens, and with all. */
  mockLateMs: { first: number; all: number } | null;
  verdict: Report["verdict"];
  /** The codes that make the verdict what it is. */
  findings: string[];
}

/** Errors within these tolerances are below the precision that anyone quotes. */
const TOLERANCE = { ttftMs: 5, tpot: 0.01 };

function less(distribution: Distribution | null, ms: number) {
  return distribution && { p50: distribution.p50 - ms, p99: distribution.p99 - ms };
}

export interface MockLateness {
  firstTokenMs: Distribution | null;
  everyWriteMs: Distribution | null;
}

export function computeCalibration(concurrency: number, report: Report, truth: KnownTiming, mock: MockLateness) {
  const { firstTokenMs: first, everyWriteMs: all } = mock;
  return {
    concurrency,
    ttftErrorMs: less(report.ttftMs, truth.ttftMs),
    tpotError: report.tpotMs && report.tpotMs.p50 / truth.gapMs - 1,
    mockLateMs: first && all && { first: first.p50, all: all.p50 },
    verdict: report.verdict,
    findings: report.findings.filter(makesSuspect).map(({ code }) => code),
  } satisfies Calibration;
}

function isAccurate({ verdict, ttftErrorMs, tpotError }: Calibration): boolean {
  if (verdict !== "valid" || !ttftErrorMs || tpotError === null) return false;
  return ttftErrorMs.p50 <= TOLERANCE.ttftMs && Math.abs(tpotError) <= TOLERANCE.tpot;
}

const HEADER = ["Streams", "TTFT error p50", "p99", "TPOT error", "Mock late: first", "all"];
const WIDTHS = [7, 16, 9, 12, 18, 9];

const line = (cells: string[], last: string) =>
  `${cells.map((cell, at) => cell.padStart(WIDTHS[at] as number)).join("")}  ${last}\n`;

export function calibrationHeading({ ttftMs, gapMs }: KnownTiming, tokens: number): string {
  const truth = `The mock's TTFT is ${ttftMs} ms, and its ${grouped(tokens)} tokens come ${gapMs} ms apart.`;
  return `${truth}\nErrors are in ms. They include the mock's own lateness, with first tokens and with all.\n\n${line(HEADER, "Verdict")}`;
}

export function calibrationLine({ concurrency, ttftErrorMs, tpotError, mockLateMs, verdict, findings }: Calibration) {
  const pair = (ms: Record<string, number> | null) =>
    ms ? Object.values(ms).map((each) => grouped(each, 2)) : ["-", "-"];
  const tpot = tpotError === null ? "-" : `${grouped(100 * Math.abs(tpotError), 2)}%`;
  return line(
    [grouped(concurrency), ...pair(ttftErrorMs), tpot, ...pair(mockLateMs)],
    [verdict, ...findings].join(" "),
  );
}

/** `rows` are in rising order of concurrency. */
export function calibrationSummary(rows: Calibration[], { gapMs }: KnownTiming): string {
  const firstBad = rows.findIndex((row) => !isAccurate(row));
  const best = firstBad < 0 ? rows.at(-1) : rows[firstBad - 1];
  const claim = `median TTFT is within ${TOLERANCE.ttftMs} ms and TPOT within ${100 * TOLERANCE.tpot}%`;
  if (!best) return `\nEven at the lowest concurrency it does not hold that ${claim}. Is the machine busy?\n`;
  const chunks = grouped((1000 * best.concurrency) / gapMs);
  return `\nUp to a concurrency of ${grouped(best.concurrency)} (${chunks} chunks/s), ${claim}.\n`;
}
