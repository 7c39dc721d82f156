import type { RequestRecord } from "../record.ts";
import { Samples } from "./samples.ts";

export const LATENCY_LABELS = { ttft: "TTFT", tpot: "TPOT", itl: "ITL", e2e: "End-to-end" };

export type Latency = keyof typeof LATENCY_LABELS;

export const LATENCIES = Object.keys(LATENCY_LABELS) as Latency[];

export function addGaps(samples: Pick<Samples, "add">, chunksMs: number[]): void {
  for (let chunk = 1; chunk < chunksMs.length; chunk++)
    samples.add((chunksMs[chunk] as number) - (chunksMs[chunk - 1] as number));
}

export class LatencySamples {
  readonly ttft = new Samples();
  readonly tpot = new Samples();
  readonly itl = new Samples();
  readonly e2e = new Samples();

  /** Takes a completed request with at least one chunk, and gives its own latencies. */
  add({ dueMs, chunksMs, outputTokens, run }: RequestRecord) {
    const [first, last] = [chunksMs[0] as number, chunksMs.at(-1) as number];
    const streamed = run.streamed !== false;
    const [ttftMs, e2eMs] = [first - dueMs, last - dueMs];
    const tpotMs = streamed && outputTokens > 1 ? (last - first) / (outputTokens - 1) : undefined;
    this.e2e.add(e2eMs);
    if (tpotMs !== undefined) this.tpot.add(tpotMs);
    if (streamed) {
      this.ttft.add(ttftMs);
      addGaps(this.itl, chunksMs);
    }
    return { ttftMs, tpotMs, e2eMs };
  }
}
