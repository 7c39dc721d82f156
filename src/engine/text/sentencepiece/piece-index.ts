import type { Piece } from "./model-file.ts";

/** Marks a string that starts some piece, but is not one itself. */
const PREFIX_ONLY = -1;

/** The offset just past the code point that starts at `start`. */
export const characterEnd = (text: string, start: number) => start + ((text.codePointAt(start) ?? 0) > 0xffff ? 2 : 1);

/** Finds the pieces that start at an offset of a text. It is a trie, stored as one map entry for each prefix. */
export class PieceIndex {
  readonly #ids = new Map<string, number>();

  /** Indexes only the pieces of the given types. */
  constructor(pieces: readonly Piece[], types: readonly number[]) {
    for (const [id, { text, type }] of pieces.entries()) {
      if (!types.includes(type)) continue;
      this.#ids.set(text, id);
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

  longestMatchEnd(text: string, start: number): number | undefined {
    let longest: number | undefined;
    this.forEachMatch(text, start, (end) => {
      longest = end;
    });
    return longest;
  }
}
