import type { Outcome, TokenCounts } from "../record.ts";
import type { BenchRequest } from "../workload/types.ts";

/** What became of one request. Times are on the clock of `performance.now()`. */
export type Reply = { sentMs: number; chunksMs: number[]; endMs: number } & TokenCounts & Outcome;

export interface Target {
  /** Never rejects: a failure is a reply. After `signal` aborts, it resolves promptly as `interrupted`. */
  send(request: BenchRequest, signal: AbortSignal): Promise<Reply>;
}

/** What a target counted for itself over the timed run. */
export interface TargetCounters {
  preemptions: number;
  recomputedTokens: number;
}
