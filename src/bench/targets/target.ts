import type { ClientLag, RecordOutcome, ServerFacts, TokenCounts } from "../record.ts";
import type { BenchRequest } from "../workload/types.ts";
import type { OutputEvidence } from "./reconcile.ts";

/** What became of one request. Times are on the clock of `performance.now()`. */
export type Reply = {
  sentMs: number;
  chunksMs: number[];
  endMs: number;
  readLag?: Omit<ClientLag, "sendMs">;
  /** The answer, where the target was told to keep it. */
  text?: string;
  /** Included with `text` where a tokenizer could improve or check the output count. */
  evidence?: OutputEvidence;
  /** The answer, where prompts are ids. */
  tokenIds?: number[];
} & ServerFacts &
  TokenCounts &
  RecordOutcome;

/** Where requests go: a server, or the engine in this process. */
export interface Target {
  /**
   * Does the untimed work, such as connecting, and returns a function that starts the clock and sends the request.
   * Neither step rejects: a failure is a reply. After `signal` aborts, a request that was sent resolves promptly as
   * `interrupted`, and one that was not may be dropped.
   */
  prepare(request: BenchRequest, signal: AbortSignal): Promise<() => Promise<Reply>>;
}
