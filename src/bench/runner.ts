import { randomBytes } from "node:crypto";
import { type Outcome, RECORD_VERSION, type RequestRecord, type RunIdentity } from "./record.ts";
import type { Reply, Target } from "./targets/target.ts";
import type { BenchRequest, Workload } from "./workload/types.ts";

export interface RunOptions {
  concurrency: number;
  /** Stops sending, and interrupts the requests in flight. */
  signal: AbortSignal;
  /** Hears of each request as it ends. */
  onRecord(record: RequestRecord): void;
}

function toMicrosecond(ms: number): number {
  return Math.round(ms * 1000) / 1000;
}

/** An answer of another length is other work than was asked for, so it can't count as a success. */
function checkedOutcome(reply: Reply, askedTokens: number): Outcome {
  if (reply.outcome === "failed") return { outcome: "failed", error: reply.error };
  if (reply.outcome === "interrupted" || reply.outputTokens === askedTokens) return { outcome: reply.outcome };
  const cause = reply.outputTokens < askedTokens ? "short-output" : "long-output";
  return {
    outcome: "failed",
    error: { cause, message: `${reply.outputTokens} of the ${askedTokens} tokens asked for` },
  };
}

function recordOf(run: RunIdentity, zeroMs: number, request: BenchRequest, reply: Reply): RequestRecord {
  const sinceZero = (ms: number) => toMicrosecond(ms - zeroMs);
  return {
    v: RECORD_VERSION,
    run,
    index: request.index,
    ...checkedOutcome(reply, request.outputTokens),
    inputTokens: reply.inputTokens,
    cachedTokens: reply.cachedTokens,
    askedTokens: request.outputTokens,
    outputTokens: reply.outputTokens,
    tokenSource: reply.tokenSource,
    // A closed loop has no schedule to fall behind.
    dueMs: sinceZero(reply.sentMs),
    sentMs: sinceZero(reply.sentMs),
    endMs: sinceZero(reply.endMs),
    chunksMs: reply.chunksMs.map(sinceZero),
  };
}

/** Keeps `concurrency` requests in flight until the workload is spent. Records come in the order that they ended. */
export async function runClosedLoop(workload: Workload, target: Target, options: RunOptions): Promise<RequestRecord[]> {
  const { concurrency, signal, onRecord } = options;
  const zeroMs = performance.now();
  const run: RunIdentity = {
    id: randomBytes(6).toString("hex"),
    originMs: toMicrosecond(performance.timeOrigin + zeroMs),
    workload: workload.fingerprint,
    planned: workload.count,
    concurrency,
  };
  const records: RequestRecord[] = [];
  let next = 0;
  async function client(): Promise<void> {
    while (next < workload.count && !signal.aborted) {
      const request = workload.requestAt(next++);
      const record = recordOf(run, zeroMs, request, await target.send(request, signal));
      records.push(record);
      onRecord(record);
    }
  }
  await Promise.all(Array.from({ length: Math.min(concurrency, workload.count) }, client));
  return records;
}
