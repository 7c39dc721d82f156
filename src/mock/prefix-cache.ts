import { hash } from "node:crypto";

const BLOCK_WORDS = 16;
const MAX_BLOCKS = 500_000;

/** Remembers prompts in whole blocks, as vLLM does, and starts afresh when it is full. */
export class PrefixCache {
  readonly #blocks = new Set<string>();

  /** How many of the prompt's first words have been seen before. */
  admit(prompt: string): number {
    if (this.#blocks.size > MAX_BLOCKS) this.#blocks.clear();
    const words = prompt.match(/[!-\uffff]+/g) ?? [];
    let key = "";
    let hits = 0;
    for (let end = BLOCK_WORDS; end <= words.length; end += BLOCK_WORDS) {
      key = hash("sha1", key + words.slice(end - BLOCK_WORDS, end).join(" "), "base64");
      if (this.#blocks.has(key)) hits = end;
      else this.#blocks.add(key);
    }
    return hits;
  }
}
