/**
 * Drafts from the request's own context. Three sources vote on each token:
 *
 * - Prompt lookup: what followed the last tokens when they occurred before, in the prompt or the output.
 * - Rejected drafts, as in lookahead decoding. The model samples after every draft token, even a wrong one. That token
 *   often comes a little later, and its sample is then a good guess at the next.
 * - Where the last token is new, what has most often followed a new token.
 *
 * The weights were fitted to SmolLM2-135M's answers to ShareGPT prompts. `Acceptance` corrects for other models and texts.
 */
import type { Context, Draft, Proposer } from "./proposer.ts";

/** The n-gram lengths that are indexed, longest first. A long one finds a match that many short ones would hide. */
const ORDERS = [4, 2, 1];
/** How many of an n-gram's latest occurrences are looked at. With `MAX_MATCH`, it bounds the work for a draft token. */
const MAX_OCCURRENCES = 12;
const MAX_MATCH = 32;
/** The same bounds for rejected draft tokens. */
const MAX_REJECTIONS = 6;
const MAX_REJECTED_MATCH = 4;

/** A vote's weight grows with the length of its match, and falls with its age in tokens. */
const weighOccurrence = (length: number, age: number) => 2 * length ** 2.25 * age ** -0.2;
const weighRejection = (length: number, age: number) => 7 * length ** 1.8 * age ** -0.6;
/** For the last step's sample at the same position, though it followed other tokens. */
const SAME_POSITION_WEIGHT = 0.6;
const AFTER_NEW_WEIGHT = 7;
/** The weight of all the tokens that get no vote. */
const UNSEEN_WEIGHT = 7;

const NONE = -1;

/** How many tokens are equal before the two ends, up to `limit`. */
function measureMatch(a: Int32Array, aEnd: number, b: Int32Array, bEnd: number, limit: number): number {
  const most = Math.min(limit, aEnd, bEnd);
  let length = 0;
  while (length < most && a[aEnd - length - 1] === b[bEnd - length - 1]) length++;
  return length;
}

class Votes {
  winner = NONE;
  readonly #weights = new Map<number, number>();
  #most = 0;
  #total = UNSEEN_WEIGHT;

  get winnerShare(): number {
    return this.#most / this.#total;
  }

  add(tokenId: number, weight: number): void {
    const sum = (this.#weights.get(tokenId) ?? 0) + weight;
    this.#weights.set(tokenId, sum);
    this.#total += weight;
    if (sum <= this.#most) return;
    this.#most = sum;
    this.winner = tokenId;
  }
}

/** Hash chains, as in LZ77: for each n-gram of a sequence, the positions that follow it, latest first. */
class NgramIndex {
  readonly #order: number;
  /** A match of this length is found by the index of the next longer order. */
  readonly #longerOrder: number | undefined;
  #heads = new Int32Array();
  #earlier = new Int32Array();
  #end = 0;

  constructor(order: number, longerOrder: number | undefined) {
    this.#order = order;
    this.#longerOrder = longerOrder;
  }

  update(tokens: Int32Array, length: number): void {
    if (length > this.#earlier.length) {
      const capacity = 2 ** Math.ceil(Math.log2(length + 256));
      this.#heads = new Int32Array(capacity).fill(NONE);
      this.#earlier = new Int32Array(capacity);
      this.#end = this.#order;
    }
    for (; this.#end < length; this.#end++) {
      const bucket = this.#hash(tokens, this.#end);
      this.#earlier[this.#end] = this.#heads[bucket] as number;
      this.#heads[bucket] = this.#end;
    }
  }

  vote(votes: Votes, tokens: Int32Array, end: number): void {
    let position = end < this.#order ? NONE : (this.#heads[this.#hash(tokens, end)] as number);
    for (let seen = 0; position !== NONE && seen < MAX_OCCURRENCES; seen++) {
      const length = measureMatch(tokens, position, tokens, end, this.#longerOrder ?? MAX_MATCH);
      if (length >= this.#order && length !== this.#longerOrder) {
        votes.add(tokens[position] as number, weighOccurrence(length, end - position));
      }
      position = this.#earlier[position] as number;
    }
  }

  #hash(tokens: Int32Array, end: number): number {
    let hash = 0;
    for (let at = end - this.#order; at < end; at++) hash = Math.imul(hash + (tokens[at] as number) + 1, 0x9e3779b1);
    return hash >>> (Math.clz32(this.#heads.length) + 1);
  }
}

/** Counts what follows the first occurrence of each token. */
class AfterNewTokens {
  readonly #seen = new Set<number>();
  readonly #counts = new Map<number, number>();
  /** It must have followed at least two different tokens. */
  #commonest = { tokenId: NONE, count: 2 };

  add(before: number, tokenId: number): void {
    if (this.#seen.has(before)) return;
    this.#seen.add(before);
    const count = (this.#counts.get(tokenId) ?? 0) + 1;
    this.#counts.set(tokenId, count);
    if (count >= this.#commonest.count) this.#commonest = { tokenId, count };
  }

  vote(votes: Votes, last: number): void {
    const { tokenId, count } = this.#commonest;
    if (tokenId !== NONE && !this.#seen.has(last)) votes.add(tokenId, (AFTER_NEW_WEIGHT * count) / this.#seen.size);
  }
}

/** What the model sampled after a draft token that was not accepted. */
interface Rejection {
  /** That token, with the few before it. */
  before: Int32Array;
  sampled: number;
  /** Where `sampled` would have stood. */
  position: number;
  /** Where the draft went wrong. */
  rejectedAt: number;
}

/** What is known of one sequence. */
class SequenceHistory {
  /** Its `#length` verified tokens, and then its latest draft. */
  #tokens = new Int32Array();
  #length = 0;
  readonly #ngrams = ORDERS.map((order, level) => new NgramIndex(order, ORDERS[level - 1]));
  readonly #afterNew = new AfterNewTokens();
  /** By the draft token, oldest first. */
  readonly #rejections = new Map<number, Rejection[]>();
  #latestRejections: Rejection[] = [];

  update({ tokens, length }: Context): void {
    for (; this.#length < length; this.#length++) {
      const tokenId = tokens[this.#length] as number;
      this.#write(this.#length, tokenId);
      if (this.#length > 0) this.#afterNew.add(this.#tokens[this.#length - 1] as number, tokenId);
    }
    for (const index of this.#ngrams) index.update(this.#tokens, length);
  }

  fill(draft: Draft): void {
    for (let end = this.#length; ; end++) {
      const { winner, winnerShare } = this.#vote(end);
      if (winner === NONE) return;
      this.#write(end, winner);
      if (!draft.add(winner, winnerShare)) return;
    }
  }

  addRejections(accepted: number, samples: readonly number[]): void {
    const rejectedAt = this.#length + accepted;
    this.#latestRejections = samples.map((sampled, at) => {
      const position = rejectedAt + at + 1;
      const before = this.#tokens.slice(Math.max(position - MAX_REJECTED_MATCH, 0), position);
      const rejection = { before, sampled, position, rejectedAt };
      const last = this.#tokens[position - 1] as number;
      this.#rejections.set(last, [...(this.#rejections.get(last) ?? []).slice(1 - MAX_REJECTIONS), rejection]);
      return rejection;
    });
  }

  /** On the token at `end`. */
  #vote(end: number): Votes {
    const votes = new Votes();
    const last = this.#tokens[end - 1] as number;
    for (const index of this.#ngrams) index.vote(votes, this.#tokens, end);
    for (const { before, sampled, rejectedAt } of this.#rejections.get(last) ?? []) {
      const length = measureMatch(before, before.length, this.#tokens, end, MAX_REJECTED_MATCH);
      votes.add(sampled, weighRejection(length, end - rejectedAt));
    }
    for (const { sampled, position } of this.#latestRejections) {
      if (position === end) votes.add(sampled, SAME_POSITION_WEIGHT);
    }
    this.#afterNew.vote(votes, last);
    return votes;
  }

  #write(position: number, tokenId: number): void {
    if (position === this.#tokens.length) {
      const grown = new Int32Array(2 * position + 256);
      grown.set(this.#tokens);
      this.#tokens = grown;
    }
    this.#tokens[position] = tokenId;
  }
}

export class NgramProposer implements Proposer {
  readonly rejectionValue = 0.05;
  readonly #histories = new Map<Context, SequenceHistory>();

  catchUp(drafts: readonly Draft[]): readonly Draft[] {
    for (const { context } of drafts) {
      if (this.#histories.has(context)) continue;
      const history = new SequenceHistory();
      this.#histories.set(context, history);
      history.update(context);
    }
    return drafts;
  }

  propose(drafts: readonly Draft[]): void {
    for (const draft of drafts) {
      const history = this.#histories.get(draft.context) as SequenceHistory;
      history.update(draft.context);
      history.fill(draft);
    }
  }

  observeRejected(context: Context, accepted: number, samples: readonly number[]): void {
    this.#histories.get(context)?.addRejections(accepted, samples);
  }

  release(context: Context): void {
    this.#histories.delete(context);
  }
}
