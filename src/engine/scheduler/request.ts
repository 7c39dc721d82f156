import type { SamplingRule } from "../executor.ts";
import type { Linked } from "./linked-list.ts";
import type { Sequence } from "./sequence.ts";

/** A request as the scheduler takes it: already checked, with every default filled in. */
export interface RequestSpec {
  id: number;
  prompt: Int32Array;
  /** Infinity for whatever the session and the pool leave. */
  maxTokens: number;
  minTokens: number;
  /** EOS included, unless it is ignored. */
  stopTokenIds: readonly number[];
  /** Whether the listener may end it, as a stop string does. */
  listenerMayStop: boolean;
  rule: SamplingRule;
  seed: number;
  /** Requests share cached prefixes only if their salts are equal. */
  prefixSalt: number;
}

export type Outcome = { reason: "stop" | "length" | "aborted" } | { reason: "error"; error: string };

/** A `finishing` request has its last token in flight, and has given up its blocks and its place in the batch. */
export type RequestState = "waiting" | "running" | "finishing" | "ended";

export interface Request extends Linked<Request> {
  readonly spec: RequestSpec;
  /** `maxTokens`, cut to fit the session and the pool. */
  readonly outputLimit: number;
  /** Admitted, preempted and ended together. */
  readonly sequences: readonly Sequence[];
  state: RequestState;
  /** The prompt's tokens that the prefix cache gave at the first admission. */
  cachedTokens: number | undefined;
}

export function outputLength(request: Request, sequence: Sequence): number {
  return sequence.length - request.spec.prompt.length;
}
