const BLOCK_WORDS = 16;
const MAX_BLOCKS = 500_000;
const SPACE = 0x20;

/** Remembers prompts in whole blocks, as vLLM does, and starts afresh when it is full. */
export class PrefixCache {
  readonly #blocks = new Set<number>();

  /**
   * How many of the prompt's first words have been seen before. One rolling hash covers the prompt, since the streams
   * wait while this runs.
   */
  admit(prompt: string): number {
    if (this.#blocks.size > MAX_BLOCKS) this.#blocks.clear();
    let [high, low, words, hits, last] = [0x811c9dc5 | 0, 0x2545f491, 0, 0, SPACE];
    for (let at = 0; at <= prompt.length; at++) {
      const code = at < prompt.length ? Math.max(SPACE, prompt.charCodeAt(at)) : SPACE;
      if (code === SPACE && last === SPACE) continue;
      last = code;
      high = Math.imul(high ^ code, 0x9e3779b1);
      high ^= high >>> 15;
      low = Math.imul(low ^ code, 0x85ebca6b);
      low ^= low >>> 13;
      if (code !== SPACE || ++words % BLOCK_WORDS !== 0) continue;
      const key = high * 2 ** 21 + (low >>> 11);
      if (this.#blocks.has(key)) hits = words;
      else this.#blocks.add(key);
    }
    return hits;
  }
}
