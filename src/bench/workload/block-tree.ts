/**
 * The blocks of a trace's prompts, as a prefix tree. A prompt is known by its last block, so a session that sends its
 * whole history each time costs only its new blocks. Blocks are numbered from 1, and 0 is no block.
 */
export class BlockTree {
  /** One more than the highest block. */
  size = 1;
  #parents = new Int32Array(1024);
  #ids = new Float64Array(1024);
  /** A block that directly follows its parent needs no entry here, so there is about one for each prompt. */
  readonly #branches = new Map<string, number>();
  readonly #namedIds = new Map<unknown, number>();

  /** Returns the prompt's last block. Prompts share blocks only within a `scope`. */
  add(ids: unknown[], scope: string): number {
    let block = 0;
    let isNew = false;
    for (const given of ids) {
      const id = typeof given === "number" ? given : this.#numberOf(given);
      const next = block + 1;
      if (isNew) block = this.#append(block, id);
      else if (block > 0 && this.#parents[next] === block && this.#ids[next] === id) block = next;
      else {
        const key = `${block || scope} ${id}`;
        const known = this.#branches.get(key);
        isNew = known === undefined;
        block = known ?? this.#append(block, id);
        if (isNew) this.#branches.set(key, block);
      }
    }
    return block;
  }

  /** Each block's parent, in memory that threads share. */
  parents(): Int32Array {
    const copy = new Int32Array(new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT * this.size));
    copy.set(this.#parents.subarray(0, this.size));
    return copy;
  }

  /** Ids that are text get fractions, which no numeric id has. */
  #numberOf(id: unknown): number {
    if (!this.#namedIds.has(id)) this.#namedIds.set(id, this.#namedIds.size + 0.5);
    return this.#namedIds.get(id) as number;
  }

  #append(parent: number, id: number): number {
    if (this.size === this.#ids.length) {
      const [parents, ids] = [this.#parents, this.#ids];
      this.#parents = new Int32Array(2 * this.size);
      this.#parents.set(parents);
      this.#ids = new Float64Array(2 * this.size);
      this.#ids.set(ids);
    }
    this.#parents[this.size] = parent;
    this.#ids[this.size] = id;
    return this.size++;
  }
}

/** A prompt's blocks, from the first to `last`. */
export function blocksUpTo(parents: Int32Array, last: number): number[] {
  const blocks: number[] = [];
  for (let block = last; block > 0; block = parents[block] as number) blocks.push(block);
  return blocks.reverse();
}
