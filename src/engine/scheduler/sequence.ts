import type { BlockPool, PrefixMatch } from "../cache/block-pool.ts";
import { EMPTY_PREFIX } from "../cache/prefix-cache.ts";
import type { BlockCopy } from "../executor.ts";

/** A prompt with what was generated after it, and the blocks that hold its keys and values. */
export class Sequence {
  /** Valid up to `length`. */
  tokens: Int32Array;
  length: number;
  /** While the last token is in flight, which sample of its step it is. `tokens` holds a stand-in meanwhile. */
  awaitedSample: number | undefined;
  /** Positions whose keys and values are in `blocks`, or will be once the steps in flight are done. */
  computed = 0;
  readonly blocks: number[] = [];
  readonly #pool: BlockPool;
  readonly #blockSize: number;
  readonly #salt: number;
  #prefix = EMPTY_PREFIX;
  #publishedBlocks = 0;
  #mostComputed = 0;
  /** Its last block is another beam's and not full, so it must be copied before it is written. */
  #borrowsTail = false;

  constructor(prompt: Int32Array, salt: number, pool: BlockPool, blockSize: number) {
    this.tokens = prompt;
    this.length = prompt.length;
    this.#salt = salt;
    this.#pool = pool;
    this.#blockSize = blockSize;
  }

  get uncomputed(): number {
    return this.length - this.computed;
  }

  get missingBlocks(): number {
    return Math.ceil(this.length / this.#blockSize) - this.blocks.length + Number(this.#borrowsTail);
  }

  /** Grows by a token that the step in flight has yet to give. */
  awaitToken(sample: number): void {
    this.#append(0);
    this.awaitedSample = sample;
  }

  acceptToken(tokenId: number): void {
    if (this.awaitedSample === undefined) {
      this.#append(tokenId);
      return;
    }
    this.tokens[this.length - 1] = tokenId;
    this.awaitedSample = undefined;
    this.#publishFullBlocks();
  }

  /** Leaves out the last token, which has to run to give logits. */
  matchPrefix(): PrefixMatch {
    return this.#pool.match(this.tokens.subarray(0, this.length - 1), this.#salt);
  }

  adoptPrefix({ blocks, prefix }: PrefixMatch): void {
    this.#startWith(blocks);
    this.#prefix = prefix;
    this.#publishedBlocks = blocks.length;
  }

  /** The full blocks among its first `length` tokens, leaving the last token to run. */
  sharableBlocks(length: number): number {
    return Math.floor(Math.min(length, this.length - 1) / this.#blockSize);
  }

  /** Starts on the blocks of a sequence whose first `length` tokens are the same, and which is computed first. */
  borrow(other: Sequence, length: number): void {
    this.#startWith(other.blocks.slice(0, this.sharableBlocks(length)));
    this.#prefix = EMPTY_PREFIX;
    this.#publishedBlocks = 0;
  }

  /** Where it parts from a sequence of the same length, with which it agrees up to `from` at least. */
  commonLength(other: Sequence, from: number): number {
    let length = from;
    while (length < this.length && this.tokens[length] === other.tokens[length]) length++;
    return length;
  }

  /** An empty sequence on the same pool. */
  blank(): Sequence {
    return new Sequence(new Int32Array(), this.#salt, this.#pool, this.#blockSize);
  }

  /** Becomes a twin of a computed beam, on its blocks. The cost is that of the part in which the two differ. */
  follow(parent: Sequence): this {
    const kept = this.blocks.findLastIndex((block, at) => block === parent.blocks[at]) + 1;
    this.#releaseFrom(kept);
    for (const block of parent.blocks.slice(kept)) this.#share(block);
    this.#reserve(parent.length + 1);
    this.tokens.set(parent.tokens.subarray(kept * this.#blockSize, parent.length), kept * this.#blockSize);
    this.length = this.computed = this.#mostComputed = parent.length;
    this.#prefix = parent.#prefix;
    this.#publishedBlocks = parent.#publishedBlocks;
    this.#borrowsTail = parent.length % this.#blockSize !== 0;
    return this;
  }

  allocateMissingBlocks(copies: BlockCopy[]): void {
    if (this.#borrowsTail) {
      const copy = { from: this.blocks.pop() as number, to: this.#pool.allocate() };
      this.#pool.release(copy.from);
      this.blocks.push(copy.to);
      copies.push(copy);
      this.#borrowsTail = false;
    }
    for (let missing = this.missingBlocks; missing > 0; missing--) this.blocks.push(this.#pool.allocate());
  }

  /**
   * Counts the next positions as computed, and returns how many of them had been computed before a preemption.
   * Blocks that they fill are published at once, so that a later chunk of the same step can already share them.
   */
  advance(count: number): number {
    const start = this.computed;
    this.computed += count;
    if (this.awaitedSample === undefined) this.#publishFullBlocks();
    const repeated = Math.max(0, Math.min(this.computed, this.#mostComputed) - start);
    this.#mostComputed = Math.max(this.#mostComputed, this.computed);
    return repeated;
  }

  releaseBlocks(): void {
    this.#releaseFrom(0);
    this.computed = 0;
    this.#borrowsTail = false;
  }

  /** Last block first, so that eviction shortens a cached prefix from its end. */
  #releaseFrom(index: number): void {
    while (this.blocks.length > index) this.#pool.release(this.blocks.pop() as number);
  }

  #share(block: number): void {
    this.#pool.share(block);
    this.blocks.push(block);
  }

  #startWith(blocks: readonly number[]): void {
    for (const block of blocks) this.#share(block);
    this.computed = blocks.length * this.#blockSize;
  }

  /** The prompt's own array is full from the start, so it is never written, and answers can share it. */
  #reserve(length: number): void {
    if (length <= this.tokens.length) return;
    const grown = new Int32Array(length + (length >> 1) + 16);
    grown.set(this.tokens);
    this.tokens = grown;
  }

  #append(tokenId: number): void {
    this.#reserve(this.length + 1);
    this.tokens[this.length++] = tokenId;
  }

  #publishFullBlocks(): void {
    const size = this.#blockSize;
    while ((this.#publishedBlocks + 1) * size <= this.computed) {
      const index = this.#publishedBlocks++;
      const tokens = this.tokens.subarray(index * size, (index + 1) * size);
      const content = { salt: this.#salt, parent: this.#prefix, tokens };
      this.#prefix = this.#pool.publish(this.blocks[index] as number, content);
    }
  }
}
