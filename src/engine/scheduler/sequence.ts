import { BlockTable, findPrefixHit, type KvCache } from "../cache/block-table.ts";
import type { Prefix, PrefixKey } from "../cache/prefix-cache.ts";
import type { BlockCopy } from "../executor.ts";

export interface SequenceContext extends KvCache {
  readonly hasSlidingWindow: boolean;
  /** LongRoPE's original context length; Infinity for other models. */
  readonly longRopeAfter: number;
}

/** A prompt with the tokens generated after it, and a block table for each cache group. */
export class Sequence {
  /** Valid up to `length`. */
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

  constructor(
    prompt: Int32Array,
    salt: number,
    context: SequenceContext,
    imageKeys: readonly PrefixKey["images"][] = [],
  ) {
    this.tokens = prompt;
    this.length = prompt.length;
    this.tables = context.groups.map((layout) => new BlockTable(context.pool, layout));
    this.blockTables = this.tables.map(({ blocks }) => blocks);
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

  /** How many of the uncomputed tokens have a slot in every group. */
  get schedulable(): number {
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

  /** The longest hit within the first `length` tokens. */
  findPrefixHit(length: number): Prefix[] {
    const tokens = this.tokens.subarray(0, this.countShareableBlocks(length) * this.#context.blockSize);
    return findPrefixHit(this.#context, { tokens, salt: this.#salt, longRope: this.needsLongRope }, this.#imageKeys);
  }

  startFromPrefixHit(hit: readonly Prefix[]): void {
    this.#startFrom(hit.length, (group, index) => hit[index]?.entries[group]?.block as number);
    this.#cachedBlocks = hit.length;
    this.#prefix = hit.at(-1);
  }

  /** The full blocks within the first `length` tokens. The last token is left out, as it must run to give logits. */
  countShareableBlocks(length: number): number {
    return Math.floor(Math.min(length, this.length - 1) / this.#context.blockSize);
  }

  /** Whether `lender` has computed the first `blockCount` blocks as this sequence needs them, and still holds them. */
  canBorrow(lender: Sequence, blockCount: number): boolean {
    const position = blockCount * this.#context.blockSize;
    const isComputed = lender.computed >= position && lender.longRope === this.needsLongRope;
    return isComputed && lender.tables.every((table) => table.holdsWindowAt(position));
  }

  /** Shares the first `blockCount` blocks of a sequence with the same tokens there. The lender must be computed first. */
  borrow(lender: Sequence, blockCount: number): void {
    this.#startFrom(blockCount, (group, index) => (lender.tables[group] as BlockTable).lendBlock(index));
    this.#cachedBlocks = 0;
    this.#prefix = undefined;
  }

  /** The length of the common prefix with a sequence of the same length. The first `from` tokens are known to match. */
  findCommonLength(other: Sequence, from: number): number {
    let length = from;
    while (length < this.length && this.tokens[length] === other.tokens[length]) length++;
    return length;
  }

  /** Makes a copy of this fully computed beam that shares its blocks. Reusing another beam copies only what differs. */
  fork(child = new Sequence(new Int32Array(), this.#salt, this.#context, this.#imageKeys)): Sequence {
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
  }

  releaseOutOfWindowBlocks(): void {
    for (const table of this.tables) table.releaseBefore(this.computed);
  }

  /** Releases from the end, in all groups together, so that eviction shortens a cached prefix and leaves it usable. */
  releaseBlocks(): void {
    for (let length = Math.ceil(this.length / this.#context.blockSize) - 1; length >= 0; length--) {
      for (const table of this.tables) table.truncate(length);
    }
    this.computed = 0;
    this.#copyOnWrite = false;
  }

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
      this.#prefix = pool.prefixCache.add(key, blocks);
    }
  }
}
