import type { RequestRecord } from "../record.ts";
import { classifyDelivery } from "./delivery.ts";
import { Samples } from "./samples.ts";

export const LATENCY_LABELS = { ttft: "TTFT", tpot: "TPOT", itl: "ITL", e2e: "End-to-end" };

export type Latency = keyof typeof LATENCY_LABELS;

export const LATENCIES = Object.keys(LATENCY_LABELS) as Latency[];

/** One request's latencies. Those that it did not show are undefined. */
export interface RequestLatencies {
  ttftMs?: number;
  tpotMs?: number;
  e2eMs: number;
}

export function addGaps(samples: Pick<Samples, "add">, chunksMs: number[]): void {
  for (let chunk = 1; chunk < chunksMs.length; chunk++)
    samples.add((chunksMs[chunk] as number) - (chunksMs[chunk - 1] as number));
}

export class LatencySamples {
  readonly ttft = new Samples();
  readonly tpot = new Samples();
  readonly itl = new Samples();
  readonly e2e = new Samples();

  /** Adds a completed request, and returns its own latencies. */
  add(record: RequestRecord): RequestLatencies {
    const { dueMs, endMs, chunksMs, outputTokens, firstChunkTokens = 1, uncounted, run } = record;
    const [firstMs, lastMs = endMs] = [chunksMs[0], chunksMs.at(-1)];
    const e2eMs = lastMs - dueMs;
    this.e2e.add(e2eMs);
    if (firstMs === undefined || run.streamed === false) return { e2eMs };

    const ttftMs = firstMs - dueMs;
    // An answer that was held back and came all at once says nothing of the pace of its tokens.
    const laterTokens = uncounted || classifyDelivery(record).kind === "whole" ? 0 : outputTokens - firstChunkTokens;
    const tpotMs = laterTokens > 0 ? (lastMs - firstMs) / laterTokens : undefined;
    this.ttft.add(ttftMs);
    if (tpotMs !== undefined) this.tpot.add(tpotMs);
    addGaps(this.itl, chunksMs);
    return { ttftMs, tpotMs, e2eMs };
  }
}
