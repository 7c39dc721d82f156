/** Marks a string that starts some entry, but is not one itself. */
const PREFIX_ONLY = -1;

/** The offset just past the code point that starts at `start`. */
export const characterEnd = (text: string, start: number) => start + ((text.codePointAt(start) ?? 0) > 0xffff ? 2 : 1);

/** Finds the entries that start at an offset of a text. It is a trie, stored as one map entry for each prefix. */
export class PrefixIndex {
  readonly #ids = new Map<string, number>();
  /** By UTF-16 code unit. Most offsets start no entry, and this rules them out without a lookup. */
  readonly #isFirst = new Uint8Array(0x10000);

  constructor(entries: Iterable<readonly [text: string, id: number]>) {
    for (const [text, id] of entries) {
      this.#ids.set(text, id);
      this.#isFirst[text.charCodeAt(0)] = 1;
      for (let end = text.length - 1; end > 0 && !this.#ids.has(text.slice(0, end)); end--) {
        this.#ids.set(text.slice(0, end), PREFIX_ONLY);
      }
    }
  }

  /** Visits the matches from the shortest to the longest. */
  forEachMatch(text: string, start: number, visit: (end: number, id: number) => void): void {
    for (let end = start + 1; end <= text.length; end++) {
      const id = this.#ids.get(text.slice(start, end));
      if (id === undefined) return;
      if (id !== PREFIX_ONLY) visit(end, id);
    }
  }

  findLongest(text: string, start: number): { end: number; id: number } | undefined {
    return this.#isFirst[text.charCodeAt(start)] ? this.#search(text, start) : undefined;
  }

  #search(text: string, start: number): { end: number; id: number } | undefined {
    let longest: { end: number; id: number } | undefined;
    this.forEachMatch(text, start, (end, id) => {
      longest = { end, id };
    });
    return longest;
  }
}
