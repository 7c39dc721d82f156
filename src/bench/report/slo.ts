import { InputError } from "../../errors.ts";
import type { RequestRecord } from "../record.ts";

export const DEFAULT_SLOW_AFTER_MS = 10_000;

/** The limits that a request must keep to count toward goodput. */
export interface Slo {
  ttftMs?: number;
  tpotMs?: number;
  e2eMs?: number;
}

/** The latencies that an SLO can limit. */
export const SLO_LATENCIES = ["ttft", "tpot", "e2e"] as const;
export const SLO_LABELS = { ttftMs: "TTFT", tpotMs: "TPOT", e2eMs: "end-to-end" };

/** A latency that was not measured misses its limit. Only an output of one token has no TPOT to measure. */
export function meetsSlo(latencies: Slo, outputTokens: number, slo: Slo): boolean {
  const { tpotMs = outputTokens === 1 ? 0 : undefined } = latencies;
  const measured = { ...latencies, tpotMs };
  return (Object.keys(slo) as (keyof Slo)[]).every((name) => (measured[name] ?? Infinity) <= (slo[name] as number));
}

/** Refuses limits on the latencies that an unstreamed run cannot measure, since they could never be met. */
export function checkUnstreamedSlo(slo: Slo | undefined): void {
  if ((slo?.ttftMs ?? slo?.tpotMs) === undefined) return;
  throw new InputError(
    "Responses that are not streamed have no TTFT or TPOT to limit. Give --slo only e2e, or stream.",
  );
}

/** The reading speeds of DeepSpeed-FastGen's effective throughput, in tokens a second. */
export const FASTGEN_SPEEDS = [2, 4, 6];
export const PROMPT_TOKENS_PER_S = 512;
/** An exponential mean of span 16. */
const DECAY = 15 / 17;

/** The lowest smoothed token rate of the stream, or 0 if its TTFT missed FastGen's limit for its prompt length. */
export function fastGenSpeed({ dueMs, chunksMs, inputTokens }: RequestRecord): number {
  let previous = chunksMs[0] as number;
  if (previous - dueMs > (1000 * inputTokens) / PROMPT_TOKENS_PER_S) return 0;
  let sum = 0;
  let weight = 0;
  let slowestMs = 0;
  for (let chunk = 1; chunk < chunksMs.length; chunk++) {
    const time = chunksMs[chunk] as number;
    sum = DECAY * sum + time - previous;
    weight = DECAY * weight + 1;
    if (sum > slowestMs * weight) slowestMs = sum / weight;
    previous = time;
  }
  return 1000 / slowestMs;
}
