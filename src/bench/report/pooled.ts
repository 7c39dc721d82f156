import type { Report, Verdict } from "./report.ts";

const WORST_FIRST: Verdict[] = ["invalid", "suspect", "valid"];

/**
 * Several runs as one: latencies over all their requests, rates over the sum of their durations, the worst verdict.
 * `overlaid` is the report of all their records together, in which the runs share one time axis.
 */
export function pooledReport(overlaid: Report, runs: Report[]): Report {
  const durationS = runs.reduce((sum, run) => sum + run.durationS, 0);
  const stretch = overlaid.durationS / durationS;
  const spread = (rate: number | null) => rate && rate * stretch;
  const attained = <T extends { rps: number }>(level: T): T => ({ ...level, rps: level.rps * stretch });
  const { inFlight, goodput, effectiveThroughput } = overlaid;
  return {
    ...overlaid,
    verdict: WORST_FIRST.find((verdict) => runs.some((run) => run.verdict === verdict)) ?? "invalid",
    findings: runs.flatMap(({ findings }, at) =>
      findings.map((finding) => ({ ...finding, message: `Run ${at + 1}: ${finding.message}` })),
    ),
    interrupted: runs.some((run) => run.interrupted),
    durationS,
    rps: spread(overlaid.rps),
    outputTokensPerS: spread(overlaid.outputTokensPerS),
    totalTokensPerS: spread(overlaid.totalTokensPerS),
    inFlight: inFlight && {
      mean: inFlight.mean * stretch,
      peak: Math.max(...runs.map((run) => run.inFlight?.peak ?? 0)),
    },
    goodput: goodput && attained(goodput),
    effectiveThroughput: effectiveThroughput?.map(attained) ?? null,
    serverMetrics: null,
  };
}
