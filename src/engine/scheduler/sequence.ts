import type { BlockPool, PrefixMatch } from "./block-pool.ts";
import { EMPTY_PREFIX } from "./prefix-index.ts";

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
  /** Those of `blocks` that another sequence held first. */
  borrowedBlocks = 0;
  readonly #pool: BlockPool;
  readonly #blockSize: number;
  readonly #salt: number;
  #prefix = EMPTY_PREFIX;
  #publishedBlocks = 0;
  #mostComputed = 0;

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
    return Math.ceil(this.length / this.#blockSize) - this.blocks.length;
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

  adoptPrefix(match: PrefixMatch): void {
    for (const block of match.blocks) {
      this.#pool.share(block);
      this.blocks.push(block);
    }
    this.borrowedBlocks = match.heldBlocks;
    this.#prefix = match.prefix;
    this.#publishedBlocks = match.blocks.length;
    this.computed = match.blocks.length * this.#blockSize;
  }

  allocateMissingBlocks(): void {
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

  /** Last block first, so that eviction shortens a cached prefix from its end. */
  releaseBlocks(): void {
    for (let block = this.blocks.pop(); block !== undefined; block = this.blocks.pop()) this.#pool.release(block);
    this.computed = 0;
  }

  #append(tokenId: number): void {
    if (this.length === this.tokens.length) {
      const grown = new Int32Array(2 * this.length + 16);
      grown.set(this.tokens);
      this.tokens = grown;
    }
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
