import { uniformAt } from "../../random.ts";
import type { PrefixHit } from "../cache/block-table.ts";
import { findTurnPosition } from "../cache/hit-points.ts";
import type { Linked } from "../cache/linked-list.ts";
import type { BlockCopy, PromptLogprobsRequest, SampleRequest, SamplingParams } from "../executor.ts";
import type { TokenConstraint } from "../sampling/constraint.ts";
import { type BeamContinuation, BeamSearch, type BeamSearchParams } from "./beam-search.ts";
import { ImageSpans } from "./image-spans.ts";
import { type ImageSpec, RequestImages } from "./request-images.ts";
import { Sequence, type SequenceContext } from "./sequence.ts";

/** A request as the scheduler takes it: validated, with every default filled in. */
export interface RequestSpec {
  id: number;
  /** How many outputs it has (`n`). Their ids count up from `id`. Default 1. */
  choices?: number;
  prompt: Int32Array;
  /** The embeddings of the prompt's token ids that lie past the vocabulary. */
  embeddings?: Float32Array | undefined;
  images?: readonly ImageSpec[] | undefined;
  /** Report each prompt token's log-probability, with this many of the likeliest tokens. */
  promptLogprobs?: number | undefined;
  /** Infinity means as many as the context length and the pool allow. With 0, only the prompt is run. */
  maxTokens: number;
  minTokens: number;
  /** Includes EOS, unless EOS is ignored. */
  stopTokenIds: readonly number[];
  /** Token sequences that the output may not complete. */
  badWords?: readonly (readonly number[])[] | undefined;
  /** Called for each choice when it first needs a token. A beam search cannot have one. */
  createConstraint?: (() => TokenConstraint) | undefined;
  /** If so, the listener may stop the output at any token. */
  hasStopStrings: boolean;
  params: SamplingParams;
  /** If set, the choices are the best outputs of a beam search. */
  beams?: BeamSearchParams | undefined;
  /** The seed of the first choice. Choice `i` uses `seed + i`. */
  seed: number;
  /** Requests share cached prefixes only if their salts are equal. */
  prefixSalt: number;
}

/** How a choice finished. Only a beam has a score. */
export type Outcome = { reason: "stop" | "length" | "aborted"; score?: number } | { reason: "error"; error: string };

export const ABORTED: Outcome = { reason: "aborted" };

export function choiceIds({ id, choices = 1 }: Pick<RequestSpec, "id" | "choices">): number[] {
  return choices === 1 ? [id] : Array.from({ length: choices }, (_, choice) => id + choice);
}

/** A `stop-token` ends the output, and a token `below-minimum` cannot. At an `ordinary` one the listener decides. */
export type TokenRole = "stop-token" | "below-minimum" | "ordinary";

/** `outputLength` includes the token itself. */
export function classifyToken(spec: RequestSpec, outputLength: number, tokenId: number): TokenRole {
  if (outputLength <= spec.minTokens) return "below-minimum";
  return spec.stopTokenIds.includes(tokenId) ? "stop-token" : "ordinary";
}

const NOTHING_BANNED: readonly number[] = [];

/** Bans a word's last token wherever the preceding tokens, those of the prompt included, are the rest of the word. */
class BadWords {
  readonly #singleTokens: number[] = [];
  readonly #bySecondLastToken = new Map<number, (readonly number[])[]>();

  constructor(words: readonly (readonly number[])[]) {
    for (const word of words) {
      const secondLast = word.at(-2);
      if (secondLast === undefined) this.#singleTokens.push(...word);
      else if (this.#bySecondLastToken.has(secondLast)) this.#bySecondLastToken.get(secondLast)?.push(word);
      else this.#bySecondLastToken.set(secondLast, [word]);
    }
  }

  get hasMultiTokenWords(): boolean {
    return this.#bySecondLastToken.size > 0;
  }

  findBannedTokens(tokens: Int32Array, length: number): readonly number[] {
    const words = this.#bySecondLastToken.get(tokens[length - 1] as number);
    if (!words) return this.#singleTokens;
    const begun = words.filter((word) => {
      const start = length - (word.length - 1);
      return word.every((token, at) => at === word.length - 1 || tokens[start + at] === token);
    });
    return [...this.#singleTokens, ...begun.map((word) => word.at(-1) as number)];
  }
}

/** What is admitted and preempted as a unit: one sampled choice, or a whole beam search. */
export class Request implements Linked<Request> {
  readonly spec: RequestSpec;
  /** The id of the submitted request. Its sampled choices are siblings, and share their prompt's blocks. */
  readonly parentId: number;
  readonly isLastSibling: boolean;
  /** `maxTokens`, cut to fit the context length and the pool. */
  readonly outputLimit: number;
  /** The most sequences that it can have. */
  readonly batchSlots: number;
  readonly beamSearch: BeamSearch | undefined;
  readonly images: RequestImages | undefined;
  /** They all have the same length. Beams are best first. */
  sequences: readonly [Sequence, ...Sequence[]];
  /** A `finishing` request has its last token in flight, and has already released its blocks and batch slots. */
  status: "waiting" | "running" | "finishing" | "finished" = "waiting";
  /** For each cache group, how many of the blocks that it started from were already held by another request. */
  borrowedBlocks: readonly number[] = [];
  /** During prefill, how many blocks beyond its window each sliding-window table may hold, for the next chunk. */
  chunkBlocks = 0;
  /** How many prompt tokens hit the prefix cache when it was first admitted. */
  cachedTokens: number | undefined;
  constraint: TokenConstraint | undefined;
  previous: Request | undefined;
  next: Request | undefined;
  /** The positions before this one need no more scoring. Infinity if the prompt is not scored, or has been. */
  #scored: number;
  readonly #badWords: BadWords | undefined;
  readonly #context: SequenceContext;

  /**
   * A beam search is one request, but each sampled choice is a request of its own. Choices can then outnumber the
   * batch slots, and a small cache runs them in turn instead of cutting them short.
   */
  static split(parent: RequestSpec, outputLimit: number, context: SequenceContext): Request[] {
    const badWords = parent.badWords && new BadWords(parent.badWords);
    // Turning prefix caching off also stops requests from sharing encoder output.
    const scope = context.pool.prefixCache ? `salt ${parent.prefixSalt}` : `request ${parent.id}`;
    const images = parent.images?.length ? new RequestImages(parent.images, scope, context.blockSize) : undefined;
    const specs =
      parent.beams || (parent.choices ?? 1) === 1
        ? [parent]
        : choiceIds(parent).map((id, choice) => ({ ...parent, id, choices: 1, seed: parent.seed + choice }));
    return specs.map((spec) => new Request(spec, parent, outputLimit, badWords, images, context));
  }

  private constructor(
    spec: RequestSpec,
    parent: RequestSpec,
    outputLimit: number,
    badWords: BadWords | undefined,
    images: RequestImages | undefined,
    context: SequenceContext,
  ) {
    this.spec = spec;
    this.parentId = parent.id;
    this.isLastSibling = spec === parent || spec.id === parent.id + (parent.choices as number) - 1;
    this.outputLimit = outputLimit;
    this.batchSlots = spec.beams?.width ?? 1;
    this.beamSearch = spec.beams && new BeamSearch(spec.beams, spec, outputLimit);
    this.images = images;
    const spans = ImageSpans.of(spec.images, context);
    this.sequences = [new Sequence(spec.prompt, spec.prefixSalt, context, spans, images?.blockKeys)];
    // The first choice scores the prompt for its siblings, which never run before it has.
    const scores = spec.promptLogprobs !== undefined && spec.id === parent.id;
    this.#scored = scores ? 0 : Number.POSITIVE_INFINITY;
    this.#badWords = badWords;
    this.#context = context;
  }

  get choiceCount(): number {
    return this.spec.choices ?? 1;
  }

  get outputLength(): number {
    return this.sequences[0].length - this.spec.prompt.length;
  }

  get isPrefilling(): boolean {
    const imagesEnd = this.images?.end ?? 0;
    return this.sequences.some(({ uncomputed, computed }) => uncomputed > 1 || computed < imagesEnd);
  }

  /** Where its next chunk starts. For a waiting request, that is after the prefix cache hit that it would get now. */
  findPrefillPosition(): number {
    if (this.status === "waiting") return this.findPrefixHit().prefixes.length * this.#context.blockSize;
    return (this.sequences.find(({ uncomputed }) => uncomputed > 0) ?? this.sequences[0]).computed;
  }

  /** Whether its prefill may yet read the encoder cache. Other beams than the first may go back to the prompt's last block. */
  needsEncoder(): boolean {
    const { images, sequences } = this;
    if (!images) return false;
    if (this.status !== "waiting") return sequences.some(({ computed }) => computed < images.end);
    return sequences.length > 1 || this.findPrefillPosition() < images.end;
  }

  /** Whether its next step cannot be scheduled while one of its samples is in flight. */
  get needsSampledToken(): boolean {
    return this.beamSearch !== undefined || this.#badWords?.hasMultiTokenWords || this.sequences[0].switchesRopeNext;
  }

  /** How many draft tokens may follow its last. Beams fork at every token, so they take none. */
  get maxDraftLength(): number {
    const { outputLength, outputLimit, sequences } = this;
    if (this.beamSearch || outputLength === 0) return 0;
    // Past the switch to LongRoPE's long factors, a token needs every position computed again.
    const untilSwitch = this.#context.longRopeAfter - sequences[0].length;
    return Math.min(outputLimit - outputLength - 1, untilSwitch < 0 ? outputLimit : untilSwitch);
  }

  /** Asks for the token after the sequence and the first `drafted` tokens of its draft. */
  createSampleRequest(sequence: Sequence, drafted = 0): SampleRequest {
    const { params, seed, minTokens, stopTokenIds } = this.spec;
    const outputLength = this.outputLength + drafted;
    this.constraint ??= this.spec.createConstraint?.();
    const badTokens = this.#badWords?.findBannedTokens(sequence.tokens, sequence.length + drafted) ?? NOTHING_BANNED;
    return {
      params: this.beamSearch?.samplingParams ?? params,
      uniform: uniformAt(seed, outputLength),
      banned: outputLength < minTokens ? [...stopTokenIds, ...badTokens] : badTokens,
      bitmask: this.constraint?.bitmask,
    };
  }

  /** The positions of a chunk that have yet to be scored. Each is scored once, even if it is later recomputed. */
  takePromptLogprobs(chunkEnd: number): PromptLogprobsRequest | undefined {
    const first = this.#scored;
    if (first >= chunkEnd) return undefined;
    // The last position's logits are for the first output token.
    const last = this.spec.prompt.length - 1;
    this.#scored = chunkEnd < last ? chunkEnd : Number.POSITIVE_INFINITY;
    const count = Math.min(chunkEnd, last) - first;
    return count > 0 ? { first, count, top: this.spec.promptLogprobs as number } : undefined;
  }

  /** The prefix cache hit of the first sequence. A cached position has no logits, so a hit stops where scoring must go on. */
  findPrefixHit(): PrefixHit {
    const [first, ...beams] = this.sequences;
    const limit = Math.min(first.length, this.#scored);
    // The other beams start from the state at the prompt's last block.
    if (first.state && beams.length > 0) return first.findPrefixHit(Math.min(limit, this.spec.prompt.length));
    if (!this.#context.hasSlidingWindow) return first.findPrefixHit(limit);
    // Other beams borrow the window at the point where they diverge. A hit beyond that point would not include it.
    const common = beams.map((beam) => first.findCommonLength(beam, this.spec.prompt.length));
    return first.findPrefixHit(Math.min(limit, ...common));
  }

  /** The blocks of the prompt that its siblings can borrow. With recurrent layers, they end at the prompt's snapshot. */
  countSiblingBlocks(): number {
    const [first] = this.sequences;
    const { length } = this.spec.prompt;
    return first.countShareableBlocks(first.state ? findTurnPosition(length, this.#context.blockSize) : length);
  }

  /**
   * Allocates the blocks for a prefill, once the first sequence has its shared prefix. Each later beam borrows what it
   * can from an earlier one, so the beams must be computed in order. With recurrent layers, they all borrow the prompt.
   */
  allocatePrefillBlocks(): void {
    const [first, second] = this.sequences;
    const promptLength = this.spec.prompt.length;
    if (second) {
      first.state?.holdForkPoint(first.countShareableBlocks(promptLength) * this.#context.blockSize, first.computed);
    }
    for (const [beam, sequence] of this.sequences.entries()) {
      const earlier = this.sequences.slice(0, beam);
      const common = earlier.map((other) =>
        first.state ? promptLength : sequence.findCommonLength(other, promptLength),
      );
      const longest = Math.max(...common);
      const lender = earlier[common.indexOf(longest)];
      if (lender) sequence.borrow(lender, sequence.countShareableBlocks(longest));
      sequence.allocateBlocks(this.chunkBlocks, []);
    }
  }

  countMissingBlocks(): number {
    let missing = 0;
    for (const sequence of this.sequences) missing += sequence.countMissingBlocks(this.chunkBlocks);
    return missing;
  }

  countMissingStateSlots(): number {
    let missing = 0;
    for (const { state } of this.sequences) if (state?.lacksSlot) missing++;
    return missing;
  }

  /** The most state slots that starting a prefill takes: one for each sequence, a snapshot, and the beams' fork point. */
  countPrefillStateSlots(): number {
    const { length } = this.sequences;
    return this.#context.states ? length + (length > 1 ? 2 : 1) : 0;
  }

  allocateMissingBlocks(copies: BlockCopy[]): void {
    for (const sequence of this.sequences) sequence.allocateBlocks(this.chunkBlocks, copies);
  }

  releaseBlocks(): void {
    for (const sequence of this.sequences) sequence.releaseBlocks();
  }

  /** A beam's first child keeps its sequence. Its other children reuse the sequences of beams that have no child. */
  continueBeams(continuations: readonly BeamContinuation[]): void {
    const parents = continuations.map(({ parent }) => this.sequences[parent] as Sequence);
    const childless = this.sequences.filter((sequence) => !parents.includes(sequence));
    const children = parents.map((parent, beam) =>
      parents.indexOf(parent) === beam ? parent : parent.fork(childless.pop()),
    );
    for (const sequence of childless) sequence.releaseBlocks();
    for (const [beam, { tokenId }] of continuations.entries()) children[beam]?.acceptToken(tokenId);
    this.sequences = children as [Sequence];
  }
}
