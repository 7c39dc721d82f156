import assert from "node:assert";
import { LinkedList } from "./linked-list.ts";
import { type BlockContent, EMPTY_PREFIX, type PrefixEntry, type PrefixId, PrefixIndex } from "./prefix-cache.ts";

export interface PoolShape {
  blockSize: number;
  blockCount: number;
  /** The most tokens kept only for prefix hits; 0 turns prefix caching off. */
  prefixCacheTokens: number;
}

export interface PrefixMatch {
  blocks: number[];
  prefix: PrefixId;
  /** How many of the blocks another sequence holds now, and so cost nothing. */
  heldBlocks: number;
}

/** The ledger of cache blocks. Each is free, held by sequences, or cached: kept only for prefix hits. */
export class BlockPool {
  readonly #shape: PoolShape;
  /** One count for each block ever used. The blocks beyond have no memory behind them yet. */
  readonly #holders: number[] = [];
  readonly #freed: number[] = [];
  readonly #index = new PrefixIndex();
  /** Least recently used first. */
  readonly #cached = new LinkedList<PrefixEntry>();
  #held = 0;
  #peakHeld = 0;
  #peakUsed = 0;

  constructor(shape: PoolShape) {
    this.#shape = shape;
  }

  get held(): number {
    return this.#held;
  }

  /** Free and cached blocks: all that `allocate` can give. */
  get available(): number {
    return this.#shape.blockCount - this.#held;
  }

  counts() {
    return {
      heldBlocks: this.#held,
      cachedBlocks: this.#cached.size,
      freeBlocks: this.#freed.length + this.#shape.blockCount - this.#holders.length,
      peakHeldBlocks: this.#peakHeld,
      peakUsedBlocks: this.#peakUsed,
    };
  }

  /** Takes a block that was used before if there is one, since a new one makes the process grow. */
  allocate(): number {
    if (this.#freed.length === 0 && this.#holders.length === this.#shape.blockCount) this.#evictOldest();
    const block = this.#freed.pop() ?? this.#holders.length;
    this.#holders[block] = 1;
    this.#countNewlyHeld();
    return block;
  }

  /** Adds a holder to a block that is held or cached. */
  share(block: number): void {
    const holders = this.#holders[block] ?? 0;
    this.#holders[block] = holders + 1;
    if (holders > 0) return;
    const entry = this.#index.entryOf(block);
    assert(entry, "a free block was shared");
    this.#cached.remove(entry);
    this.#countNewlyHeld();
  }

  release(block: number): void {
    const holders = this.#holders[block];
    assert(holders, "a block was released twice");
    this.#holders[block] = holders - 1;
    if (holders > 1) return;
    this.#held--;
    const entry = this.#index.entryOf(block);
    if (entry) this.#cached.append(entry);
    else this.#freed.push(block);
    if (this.#cached.size * this.#shape.blockSize > this.#shape.prefixCacheTokens) this.#evictOldest();
  }

  /** Offers a full, held block for prefix hits. Returns the parent for the sequence's next block. */
  publish(block: number, content: BlockContent): PrefixId {
    return this.#shape.prefixCacheTokens === 0 ? EMPTY_PREFIX : this.#index.add(block, content);
  }

  /** The longest run of published blocks that `tokens` starts with. It takes no hold on them. */
  match(tokens: Int32Array, salt: number): PrefixMatch {
    const { blockSize } = this.#shape;
    const match: PrefixMatch = { blocks: [], prefix: EMPTY_PREFIX, heldBlocks: 0 };
    for (let end = blockSize; end <= tokens.length; end += blockSize) {
      const entry = this.#index.find({ salt, parent: match.prefix, tokens: tokens.subarray(end - blockSize, end) });
      if (!entry) break;
      match.blocks.push(entry.block);
      match.prefix = entry.id;
      if (this.#holders[entry.block]) match.heldBlocks++;
    }
    return match;
  }

  dropCached(): void {
    while (this.#cached.size > 0) this.#evictOldest();
  }

  resetPeaks(): void {
    this.#peakHeld = this.#held;
    this.#peakUsed = this.#held + this.#cached.size;
  }

  #evictOldest(): void {
    const entry = this.#cached.first;
    assert(entry, "a block was asked of an exhausted pool");
    this.#cached.remove(entry);
    this.#index.remove(entry);
    this.#freed.push(entry.block);
  }

  #countNewlyHeld(): void {
    this.#held++;
    this.#peakHeld = Math.max(this.#peakHeld, this.#held);
    this.#peakUsed = Math.max(this.#peakUsed, this.#held + this.#cached.size);
  }
}
