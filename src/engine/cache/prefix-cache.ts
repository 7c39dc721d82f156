import type { Linked } from "./linked-list.ts";

/** Names a run of full blocks from position 0. Ids are never reused, so equal ids mean equal tokens all the way back. */
export type PrefixId = number;

export const EMPTY_PREFIX: PrefixId = 0;

/** What a full block's keys and values depend on. */
export interface BlockContent {
  /** Keeps apart sequences whose tokens are equal but whose keys and values are not. */
  salt: number;
  parent: PrefixId;
  tokens: Int32Array;
}

export interface PrefixEntry extends BlockContent, Linked<PrefixEntry> {
  id: PrefixId;
  hash: number;
  block: number;
}

/** Thirty bits, which V8 keeps unboxed. */
export function hashContent({ salt, parent, tokens }: BlockContent): number {
  let hash = Math.imul(parent, 0x9e3779b1) ^ Math.imul(salt, 0x7feb352d);
  for (const token of tokens) {
    hash = Math.imul(hash ^ token, 0x85ebca6b);
    hash ^= hash >>> 13;
  }
  return hash & 0x3fffffff;
}

function sameContent(a: BlockContent, b: BlockContent): boolean {
  return a.salt === b.salt && a.parent === b.parent && a.tokens.every((token, index) => token === b.tokens[index]);
}

/** Finds full blocks by their content. */
export class PrefixIndex {
  readonly #byHash = new Map<number, PrefixEntry>();
  readonly #byBlock = new Map<number, PrefixEntry>();
  #lastId = EMPTY_PREFIX;

  find(content: BlockContent): PrefixEntry | undefined {
    const entry = this.#byHash.get(hashContent(content));
    return entry && sameContent(entry, content) ? entry : undefined;
  }

  entryOf(block: number): PrefixEntry | undefined {
    return this.#byBlock.get(block);
  }

  /** Returns the id of the prefix that ends with this block. Of two blocks with one hash, only the first is listed. */
  add(block: number, content: BlockContent): PrefixId {
    // Each sequence that shares a block offers it.
    const own = this.#byBlock.get(block);
    if (own) return own.id;
    const hash = hashContent(content);
    const listed = this.#byHash.get(hash);
    if (listed) return sameContent(listed, content) ? listed.id : ++this.#lastId;

    const entry: PrefixEntry = {
      salt: content.salt,
      parent: content.parent,
      tokens: content.tokens.slice(),
      id: ++this.#lastId,
      hash,
      block,
      previous: undefined,
      next: undefined,
    };
    this.#byHash.set(hash, entry);
    this.#byBlock.set(block, entry);
    return entry.id;
  }

  remove(entry: PrefixEntry): void {
    this.#byHash.delete(entry.hash);
    this.#byBlock.delete(entry.block);
  }
}
