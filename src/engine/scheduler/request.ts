import type { Linked } from "../cache/linked-list.ts";
import type { SamplingParams } from "../executor.ts";
import type { BadWords } from "./bad-words.ts";
import type { BeamRule, BeamSearch } from "./beam-search.ts";
import type { Sequence } from "./sequence.ts";

/** A request as the scheduler takes it: already checked, with every default filled in. */
export interface RequestSpec {
  id: number;
  /** How many answers it has, each under an id of its own, counting up from `id`. Default 1. */
  choices?: number;
  prompt: Int32Array;
  /** What the prompt's tokens past the vocabulary stand for. */
  embeddings?: Float32Array | undefined;
  /** Infinity for whatever the session and the pool leave. */
  maxTokens: number;
  minTokens: number;
  /** EOS included, unless it is ignored. */
  stopTokenIds: readonly number[];
  /** Runs of tokens that may not be completed. */
  badWords?: readonly (readonly number[])[] | undefined;
  /** Whether the listener may end it, as a stop string does. */
  listenerMayStop: boolean;
  params: SamplingParams;
  /** With it, the answers are the best that a beam search finds. */
  beams?: BeamRule | undefined;
  /** The first answer's; each further one takes the next. */
  seed: number;
  /** Requests share cached prefixes only if their salts are equal. */
  prefixSalt: number;
}

/** Only a beam has a score. */
export type Outcome = { reason: "stop" | "length" | "aborted"; score?: number } | { reason: "error"; error: string };

export const ABORTED: Outcome = { reason: "aborted" };

/** A `stop-token` ends an answer; a token `below-minimum` may not; at an `ordinary` one the listener decides. */
export type TokenRole = "stop-token" | "below-minimum" | "ordinary";

/** A `finishing` request has its last token in flight, and has given up its blocks and its place in the batch. */
type RequestState = "waiting" | "running" | "finishing" | "ended";

/** What is admitted and preempted as one: a sampled answer, or a whole beam search. */
export interface Request extends Linked<Request> {
  readonly spec: RequestSpec;
  /** Equal for the sampled answers to one prompt. */
  readonly family: number;
  /** `maxTokens`, cut to fit the session and the pool. */
  readonly outputLimit: number;
  /** Its places in the batch: the most sequences that it can have. */
  readonly seats: number;
  readonly search: BeamSearch | undefined;
  readonly badWords: BadWords | undefined;
  /** All of one length. Beams are in the order of their search. */
  sequences: readonly [Sequence, ...Sequence[]];
  state: RequestState;
  /** The blocks at its start that another request held first. */
  borrowedBlocks: number;
  /** The prompt's tokens that the prefix cache gave at the first admission. */
  cachedTokens: number | undefined;
}

export function choiceIds({ id, choices = 1 }: Pick<RequestSpec, "id" | "choices">): number[] {
  return choices === 1 ? [id] : Array.from({ length: choices }, (_, choice) => id + choice);
}

export function answerCount({ spec }: Request): number {
  return spec.choices ?? 1;
}

export function outputLength({ spec, sequences }: Request): number {
  return sequences[0].length - spec.prompt.length;
}

/** `produced` counts the token itself. */
export function roleOf({ minTokens, stopTokenIds }: RequestSpec, produced: number, tokenId: number): TokenRole {
  return produced <= minTokens ? "below-minimum" : stopTokenIds.includes(tokenId) ? "stop-token" : "ordinary";
}
