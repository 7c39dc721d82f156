/** Saved records must stay readable. Adding an optional field keeps the version; any other change raises it. */
export const RECORD_VERSION = 1;

/** Repeated in every record, so that any subset of the lines of any files can be told apart and merged. */
export interface RunIdentity {
  id: string;
  /** The wall-clock time of the run's zero, in milliseconds since 1970. */
  originMs: number;
  /** The workload's fingerprint. */
  workload: string;
  /** How many requests the run meant to send. */
  planned: number;
  concurrency: number;
}

export interface Failure {
  /** A short code to group by, such as `engine` or `short-output`. */
  cause: string;
  /** The target's own words. */
  message: string;
}

export type Outcome = { outcome: "completed" | "interrupted" } | { outcome: "failed"; error: Failure };

export interface TokenCounts {
  inputTokens: number;
  outputTokens: number;
  /** Those of the input that came from a prefix cache, where the target says. */
  cachedTokens?: number;
  /** Who counted. */
  tokenSource: "engine";
}

/** Times are milliseconds from the run's zero, on a monotonic clock, to the microsecond. */
export type RequestRecord = {
  v: typeof RECORD_VERSION;
  run: RunIdentity;
  /** The request's place in the workload. */
  index: number;
  /** When it should have been sent. Latency counts from here. */
  dueMs: number;
  sentMs: number;
  endMs: number;
  /** When each chunk of generated text arrived. */
  chunksMs: number[];
  askedTokens: number;
} & TokenCounts &
  Outcome;
