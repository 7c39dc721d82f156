/** Saved records must stay readable. Adding an optional field keeps the version; any other change raises it. */
export const RECORD_VERSION = 1;
/** How each saved line begins. */
export const RECORD_START = '{"v":';

export interface Rate {
  kind: "rate";
  perS: number;
  /** The gamma shape of the inter-arrival times: 1 is Poisson, less is burstier, and null is a constant rate. */
  burstiness: number | null;
  /** The rate that a ramp ends at. */
  rampToPerS?: number;
}

/** The load pattern. Under a rate or a trace (open loop), each request has a due time that the server cannot move. */
export type LoadPattern = { kind: "concurrency"; staggerMs: number } | Rate | { kind: "trace" };

/** Shard `index` (from 0) takes the requests and clients whose number modulo `count` is `index`. */
export interface Shard {
  index: number;
  count: number;
}

/** Repeated in every record, so that any subset of the lines of any files can be told apart and merged. */
export interface RunIdentity {
  id: string;
  /** The wall-clock time of the run's zero, in milliseconds since 1970. */
  originMs: number;
  /** The workload's fingerprint. */
  workload: string;
  /** How many requests the run meant to send. 0 where time bounds it, so that nobody knew. */
  planned: number;
  /** The most requests in flight at once. 0 where a schedule runs with no such limit. */
  concurrency: number;
  load: LoadPattern;
  /** No request is due after this. Those that were due before are waited for. */
  durationMs?: number;
  /** False where each answer was asked for in one piece, and so has one chunk. */
  streamed?: boolean;
  /** The workload repeats prompts or shares prefixes on purpose. */
  expectsCacheHits?: boolean;
  /** The user let answers end before `askedTokens`, at a stop word or the end token. */
  expectsShortOutput?: boolean;
  /** `planned` and `concurrency` are then this shard's part, and add up over the shards. `load` is the whole's. */
  shard?: Shard;
  /** The start time that `--start-at` asked for. A shard that was not ready in time has a later `originMs`. */
  startAtMs?: number;
  /** Bounds on how far the server's clock was ahead of this shard's. Shards whose bounds don't meet are skewed. */
  serverClockAheadMs?: { min: number; max: number };
}

export type FailureCause =
  /** The in-process engine failed the request, or gave another length than was asked for. */
  | "engine"
  | "short-output"
  | "long-output"
  /** No connection could be made, or it broke before any text. */
  | "connect"
  | "connection"
  /** An error status, such as `http-503` or `grpc-UNAVAILABLE`. */
  | `http-${number}`
  | `grpc-${string}`
  /** An error inside a reply whose status was good. */
  | "server"
  /** A reply with no generated text, or one that is not of the protocol. */
  | "empty"
  | "malformed"
  /** No text came within the timeout. */
  | "timeout"
  /** Text came, then the stream hung or closed with no finish. */
  | "lost-final"
  /** This client ran out of file descriptors. */
  | "fd-limit";

/** The causes that mean a missing or wrong API key. */
export const KEY_REFUSED = /^(http-40[13]|grpc-(UNAUTHENTICATED|PERMISSION_DENIED))$/;

export interface Failure {
  /** A short code to group by. */
  cause: FailureCause;
  /** The error message, as the server or the engine gave it. */
  message: string;
  /** The client gave up waiting: true of every `timeout`, and of a `lost-final` that hung. */
  timedOut?: boolean;
}

export type Outcome = { outcome: "completed" | "interrupted" } | { outcome: "failed"; error: Failure };

export interface TokenCounts {
  inputTokens: number;
  outputTokens: number;
  /** Those of the input that came from a prefix cache, where the target says. */
  cachedTokens?: number;
  /** The workload's own count of the prompt, given beside cache hits: the rest of the input is a chat template. */
  ownTokens?: number;
  /** Where the output count came from. `usage` is the server's own count. */
  tokenSource: "engine" | "usage" | "tokenizer" | "chunks";
  /** Where the input count came from, if it differs. `workload` is our own estimate. */
  inputSource?: "usage" | "tokenizer" | "workload";
}

/** How late this client was, through no fault of the server's. */
export interface ClientLag {
  /** From when the request could have left until it did. It leaves out a wait for a free slot. */
  sendMs: number;
  /** An estimate of how long the first chunk lay unread, which is in TTFT. */
  firstReadMs: number;
  /** The longest time that any chunk lay unread. */
  worstReadMs: number;
}

/** What a server's reply adds to a record. */
export interface ServerFacts {
  /** In the server's own word, such as `length` or `stop`. */
  finishReason?: string;
  /** The time to connect, where that is part of the latency. It starts at `sentMs`. */
  connectMs?: number;
}

/** Times are milliseconds from the run's zero, on a monotonic clock, to the microsecond. */
export type RequestRecord = {
  v: typeof RECORD_VERSION;
  run: RunIdentity;
  /** The request's place in the workload. The turns of a conversation share it. */
  index: number;
  /** From 0, in a conversation of several turns. */
  turn?: number;
  /** When it should have been sent. Latency counts from here. */
  dueMs: number;
  sentMs: number;
  endMs: number;
  /** When each chunk of generated text arrived. */
  chunksMs: number[];
  askedTokens: number;
  lag?: ClientLag;
} & ServerFacts &
  TokenCounts &
  Outcome;

export function toMicrosecond(ms: number): number {
  return Math.round(ms * 1000) / 1000;
}
