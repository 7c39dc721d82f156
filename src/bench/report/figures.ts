import { mean, quantileSorted } from "simple-statistics";
import type { RequestRecord } from "../record.ts";

export const STATISTICS = ["mean", "min", "p50", "p90", "p95", "p99", "max"] as const;
export type Distribution = Record<(typeof STATISTICS)[number], number>;

/** A figure with nothing to rest on is null, never zero. */
export interface Figures {
  requests: { sent: number; completed: number; failed: number; interrupted: number };
  /** Of completed requests. `cached` is the part of `input` that came from a prefix cache. */
  tokens: { input: number; output: number; cached: number };
  durationS: number;
  rps: number | null;
  outputTokensPerS: number | null;
  totalTokensPerS: number | null;
  ttftMs: Distribution | null;
  tpotMs: Distribution | null;
  itlMs: Distribution | null;
  e2eMs: Distribution | null;
}

/** Sorts `samples` in place: a long run has millions of gaps. */
function distributionOf(samples: number[]): Distribution | null {
  if (samples.length === 0) return null;
  samples.sort((a, b) => a - b);
  const at = (share: number) => quantileSorted(samples, share);
  return { mean: mean(samples), min: at(0), p50: at(0.5), p90: at(0.9), p95: at(0.95), p99: at(0.99), max: at(1) };
}

function latenciesOf(completed: readonly RequestRecord[]) {
  const ttft: number[] = [];
  const tpot: number[] = [];
  const itl: number[] = [];
  const e2e: number[] = [];
  for (const { dueMs, chunksMs, outputTokens } of completed) {
    const [first, ...later] = chunksMs;
    if (first === undefined) continue;
    let last = first;
    for (const time of later) {
      itl.push(time - last);
      last = time;
    }
    ttft.push(first - dueMs);
    e2e.push(last - dueMs);
    if (outputTokens > 1) tpot.push((last - first) / (outputTokens - 1));
  }
  return {
    ttftMs: distributionOf(ttft),
    tpotMs: distributionOf(tpot),
    itlMs: distributionOf(itl),
    e2eMs: distributionOf(e2e),
  };
}

function durationMsOf(records: readonly RequestRecord[]): number {
  if (records.length === 0) return 0;
  const start = records.reduce((earliest, { dueMs }) => Math.min(earliest, dueMs), Number.POSITIVE_INFINITY);
  return records.reduce((latest, { endMs }) => Math.max(latest, endMs), start) - start;
}

export function figuresOf(records: readonly RequestRecord[]): Figures {
  const withOutcome = (outcome: RequestRecord["outcome"]) => records.filter((record) => record.outcome === outcome);
  const completed = withOutcome("completed");
  const tokens = { input: 0, output: 0, cached: 0 };
  for (const record of completed) {
    tokens.input += record.inputTokens;
    tokens.output += record.outputTokens;
    tokens.cached += record.cachedTokens ?? 0;
  }
  const durationS = durationMsOf(records) / 1000;
  const perSecond = (count: number) => (completed.length > 0 && durationS > 0 ? count / durationS : null);
  return {
    requests: {
      sent: records.length,
      completed: completed.length,
      failed: withOutcome("failed").length,
      interrupted: withOutcome("interrupted").length,
    },
    tokens,
    durationS,
    rps: perSecond(completed.length),
    outputTokensPerS: perSecond(tokens.output),
    totalTokensPerS: perSecond(tokens.input + tokens.output),
    ...latenciesOf(completed),
  };
}
