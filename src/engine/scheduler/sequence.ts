import { BlockTable, findPrefixHit, type GroupLayout, type KvCache, type PrefixHit } from "../cache/block-table.ts";
import { listHitPoints } from "../cache/hit-points.ts";
import type { Prefix, PrefixKey } from "../cache/prefix-cache.ts";
import { SequenceState } from "../cache/sequence-state.ts";
import type { BlockCopy, ChunkState } from "../executor.ts";
import { findLargestFit } from "./capacity.ts";
import type { ImageSpanConfig, ImageSpans } from "./image-spans.ts";

export interface SequenceContext extends KvCache, ImageSpanConfig {
  readonly hasSlidingWindow: boolean;
  /** LongRoPE's original context length; Infinity for other models. */
  readonly longRopeAfter: number;
}

/** Sliding windows stay cached at every position up to this one, which covers most system prompts. */
const ALWAYS_CACHED_TOKENS = 2048;

/** A draft runs in one chunk, so a sliding-window table gets blocks for all of it, however far past its window. */
const DRAFT_CHUNK_BLOCKS = Number.POSITIVE_INFINITY;

/** A prompt with the tokens generated after it, and a block table for each cache group. */
export class Sequence {
  /** Valid up to `length`. A draft follows that, until it is verified. */
  tokens: Int32Array;
  length: number;
  /** While the last token is in flight, its index among that step's samples. `tokens` holds a placeholder for it. */
  pendingSample: number | undefined;
  /** How many positions have their keys and values in the cache, once the steps in flight are done. */
  computed = 0;
  /** Whether those keys use LongRoPE's long factors. */
  longRope = false;
  readonly tables: readonly BlockTable[];
  /** The tables' arrays, as a chunk takes them. */
  readonly blockTables: readonly (readonly number[])[];
  /** Only in a model with recurrent layers. */
  readonly state: SequenceState | undefined;
  readonly spans: ImageSpans;
  readonly #context: SequenceContext;
  readonly #salt: number;
  /** One for each block, as far as the last that has an image. */
  readonly #imageKeys: readonly PrefixKey["images"][];
  /** The first `#cachedBlocks` blocks have been added to the prefix cache, and end in `#prefix`. */
  #cachedBlocks = 0;
  #prefix: Prefix | undefined;
  /** The furthest that `computed` has been. Positions before it count as recomputed. */
  #maxComputed = 0;
  /** The last block is partly full and shared with another beam, so it is copied before it is written. */
  #copyOnWrite = false;
  /** Where the prefill started and its hit points, in blocks and last first. The windows before these stay cached. */
  #hitBlocks: readonly number[] = [0];

  constructor(
    prompt: Int32Array,
    salt: number,
    context: SequenceContext,
    spans: ImageSpans,
    imageKeys: readonly PrefixKey["images"][] = [],
  ) {
    this.tokens = prompt;
    this.length = prompt.length;
    this.tables = context.groups.map((layout) => new BlockTable(context.pool, layout));
    this.blockTables = this.tables.map(({ blocks }) => blocks);
    this.state = context.states && new SequenceState(context.states, context.blockSize);
    this.spans = spans;
    this.#context = context;
    this.#salt = salt;
    this.#imageKeys = imageKeys;
  }

  get uncomputed(): number {
    return this.length - this.computed;
  }

  get needsLongRope(): boolean {
    return this.length > this.#context.longRopeAfter;
  }

  /** Whether one more token would make it switch to LongRoPE's long factors. */
  get switchesRopeNext(): boolean {
    return this.length === this.#context.longRopeAfter;
  }

  /** How many of the uncomputed tokens have a slot in every group, and a recurrent state to start from. */
  get schedulable(): number {
    if (this.state?.isReady === false) return 0;
    let end = this.length;
    for (const table of this.tables) end = Math.min(end, table.end * this.#context.blockSize);
    return end - this.computed;
  }

  /** Appends a token that the step in flight has yet to return. `acceptToken` fills it in. */
  appendPendingToken(sample: number): void {
    this.#append(0);
    this.pendingSample = sample;
  }

  acceptToken(tokenId: number): void {
    if (this.pendingSample === undefined) {
      this.#append(tokenId);
      return;
    }
    this.tokens[this.length - 1] = tokenId;
    this.pendingSample = undefined;
    this.#cacheFullBlocks();
  }

  /**
   * Counts the next positions as computed, and returns how many of them are being recomputed.
   * The blocks that they fill are cached at once, so that a later chunk of the same step can hit them.
   */
  advance(count: number): number {
    const start = this.computed;
    this.computed += count;
    if (this.pendingSample === undefined) this.#cacheFullBlocks();
    const recomputed = Math.max(0, Math.min(this.computed, this.#maxComputed) - start);
    this.#maxComputed = Math.max(this.#maxComputed, this.computed);
    return recomputed;
  }

  /** The state slots for the chunk that `advance` has just counted, which began at `start`. */
  advanceState(start: number): ChunkState | undefined {
    return this.state?.advance(start, this.computed, this.length, (position) => this.#findCachedPrefix(position));
  }

  /** How many of `count` draft tokens the pools have room for, without preempting any request. */
  fitDraft(count: number): number {
    const { pool, states, blockSize } = this.#context;
    return findLargestFit(Math.min(count, states?.available ?? count), (length) => {
      const blockCount = Math.ceil((this.length + length) / blockSize);
      const missing = this.tables.reduce((sum, table) => sum + table.countMissing(blockCount, DRAFT_CHUNK_BLOCKS), 0);
      return missing <= pool.available;
    });
  }

  /** Gives a draft its blocks. It is not part of `length` or `computed`, so none of it can enter the prefix cache. */
  setDraft(draft: readonly number[]): void {
    const end = this.length + draft.length;
    this.#growTokens(end);
    this.tokens.set(draft, this.length);
    for (const table of this.tables) table.allocate(Math.ceil(end / this.#context.blockSize), DRAFT_CHUNK_BLOCKS);
  }

  /** The token that was just appended is the draft's next, so the step has computed it already. */
  acceptDraftToken(): void {
    const position = this.computed;
    this.advance(1);
    this.state?.acceptDraftToken(position, this.length, (end) => this.#findCachedPrefix(end));
  }

  /** Gives back what the rest of the draft holds. Later tokens overwrite its keys and values. */
  dropDraft(): void {
    for (const table of this.tables) table.truncate(Math.ceil(this.length / this.#context.blockSize));
    this.state?.dropDraft();
  }

  /** The longest hit within the first `length` tokens. */
  findPrefixHit(length: number): PrefixHit {
    const tokens = this.tokens.subarray(0, this.countShareableBlocks(length) * this.#context.blockSize);
    const key = { tokens, salt: this.#salt, longRope: this.needsLongRope };
    return findPrefixHit(this.#context, key, this.#imageKeys, (end) => !this.spans.findSplit(end));
  }

  startFromPrefixHit(hit: readonly Prefix[], promptLength: number): void {
    this.#startFrom(hit.length, (group, index) => hit[index]?.entries[group]?.block as number);
    this.#cachedBlocks = hit.length;
    this.#prefix = hit.at(-1);
    if (this.#prefix) this.state?.startFromSnapshot(this.#prefix, this.computed, promptLength);
  }

  /** Decides where the prefill that has just started leaves what a later prompt needs to hit. */
  planHitPoints(promptLength: number, matchedBlocks: number, isFirstChoice: boolean): void {
    const { blockSize, hasSlidingWindow } = this.#context;
    if (!this.state && !hasSlidingWindow) return;
    const points = listHitPoints(promptLength, this.computed, matchedBlocks * blockSize, blockSize);
    const positions = [...points.map(({ position }) => position), this.computed];
    this.#hitBlocks = positions.map((position) => this.spans.countWholeBlocks(position, blockSize));
    this.state?.planSnapshots(points, this.computed, isFirstChoice);
  }

  /** The full blocks within the first `length` tokens. The last token is left out, as it must run to give logits. */
  countShareableBlocks(length: number): number {
    return this.spans.countWholeBlocks(Math.min(length, this.length - 1), this.#context.blockSize);
  }

  /** Whether `lender` has computed the first `blockCount` blocks as this sequence needs them, and still holds them. */
  canBorrow(lender: Sequence, blockCount: number): boolean {
    const position = blockCount * this.#context.blockSize;
    const isComputed = lender.computed >= position && lender.longRope === this.needsLongRope;
    const hasState = !lender.state || lender.state.forkPosition === position;
    return isComputed && hasState && lender.tables.every((table) => table.holdsWindowAt(position));
  }

  /**
   * Shares the first `blockCount` blocks of a sequence with the same tokens there. The lender must be computed first.
   * With recurrent layers, the blocks end at its fork point.
   */
  borrow(lender: Sequence, blockCount: number): void {
    this.#startFrom(blockCount, (group, index) => (lender.tables[group] as BlockTable).lendBlock(index));
    this.#cachedBlocks = 0;
    this.#prefix = undefined;
    if (lender.state) this.state?.startFromForkPoint(lender.state);
  }

  /** The length of the common prefix with a sequence of the same length. The first `from` tokens are known to match. */
  findCommonLength(other: Sequence, from: number): number {
    let length = from;
    while (length < this.length && this.tokens[length] === other.tokens[length]) length++;
    return length;
  }

  /** Makes a copy of this fully computed beam that shares its blocks. Reusing another beam copies only what differs. */
  fork(child = new Sequence(new Int32Array(), this.#salt, this.#context, this.spans, this.#imageKeys)): Sequence {
    const { blockSize } = this.#context;
    let common = 0;
    child.tables.forEach((table, group) => {
      common = Math.max(common, table.forkFrom(this.tables[group] as BlockTable) * blockSize);
    });
    child.#growTokens(this.length + 1);
    child.tokens.set(this.tokens.subarray(common, this.length), common);
    child.length = child.computed = child.#maxComputed = this.length;
    child.longRope = this.longRope;
    child.#cachedBlocks = this.#cachedBlocks;
    child.#prefix = this.#prefix;
    child.#copyOnWrite = this.length % blockSize !== 0;
    if (this.state) child.state?.forkFrom(this.state);
    return child;
  }

  /** How many blocks `allocateBlocks` would take from the pool. */
  countMissingBlocks(chunkBlocks: number): number {
    const blockCount = Math.ceil(this.length / this.#context.blockSize);
    let missing = this.#copyOnWrite ? this.tables.length : 0;
    for (const table of this.tables) missing += table.countMissing(blockCount, chunkBlocks);
    return missing;
  }

  /** Full-attention groups get blocks for every token. Sliding-window groups get their window and `chunkBlocks` more. */
  allocateBlocks(chunkBlocks: number, copies: BlockCopy[]): void {
    const blockCount = Math.ceil(this.length / this.#context.blockSize);
    for (const table of this.tables) {
      if (this.#copyOnWrite) copies.push(table.copyLastBlock());
      table.allocate(blockCount, chunkBlocks);
    }
    this.#copyOnWrite = false;
    this.state?.allocate();
  }

  releaseOutOfWindowBlocks(): void {
    for (const table of this.tables) table.releaseBefore(this.computed, this.#isWorthCaching);
  }

  /** Releases from the end, in all groups together, so that eviction shortens a cached prefix and leaves it usable. */
  releaseBlocks(): void {
    this.state?.release();
    for (let length = Math.ceil(this.length / this.#context.blockSize) - 1; length >= 0; length--) {
      for (const table of this.tables) table.truncate(length);
    }
    this.computed = 0;
    this.#copyOnWrite = false;
  }

  /** A long prompt would fill the prefix cache with blocks that have left their window, so most are freed at once. */
  readonly #isWorthCaching = (index: number, { firstNeededBlock }: GroupLayout): boolean => {
    const { blockSize } = this.#context;
    if (index * blockSize < ALWAYS_CACHED_TOKENS || index >= (this.#hitBlocks[0] as number)) return true;
    return this.#hitBlocks.some((end) => index < end && index >= firstNeededBlock(end * blockSize));
  };

  #startFrom(blockCount: number, getBlock: (group: number, index: number) => number): void {
    this.computed = blockCount * this.#context.blockSize;
    this.longRope = this.needsLongRope;
    this.tables.forEach((table, group) => {
      table.startFrom(this.computed, blockCount, (index) => getBlock(group, index));
    });
  }

  /** The prompt's array has no spare capacity, so it is never written, and parallel samples can share it. */
  #growTokens(length: number): void {
    if (length <= this.tokens.length) return;
    const grown = new Int32Array(length + (length >> 1) + 16);
    grown.set(this.tokens);
    this.tokens = grown;
  }

  #append(tokenId: number): void {
    this.#growTokens(this.length + 1);
    this.tokens[this.length++] = tokenId;
  }

  #cacheFullBlocks(): void {
    const { pool, blockSize } = this.#context;
    while (pool.prefixCache && (this.#cachedBlocks + 1) * blockSize <= this.computed) {
      const index = this.#cachedBlocks++;
      const tokens = this.tokens.subarray(index * blockSize, (index + 1) * blockSize);
      const images = this.#imageKeys[index];
      const key = { salt: this.#salt, longRope: this.longRope, parent: this.#prefix, tokens, images };
      const blocks = this.blockTables.map((table) => table[index] as number);
      this.#prefix = pool.cache(key, blocks);
    }
  }

  #findCachedPrefix(position: number): Prefix | undefined {
    const blocks = position / this.#context.blockSize;
    let prefix = blocks <= this.#cachedBlocks ? this.#prefix : undefined;
    for (let index = this.#cachedBlocks; index > blocks; index--) prefix = prefix?.parent;
    return prefix?.refCount ? prefix : undefined;
  }
}
