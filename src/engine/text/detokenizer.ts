import { StringDecoder } from "node:string_decoder";
import type { Vocabulary } from "./vocabulary.ts";

const LONE_SURROGATE = /\p{Surrogate}/u;

/** A UTF-16 unit takes at most this many bytes. */
const UNIT_BYTES = 3;

interface DetokenizerOptions {
  stop: readonly string[];
  /** The output continues raw prompt text, so a leading space is its own. */
  continuesText: boolean;
}

/** Turns one sequence's tokens into text as they come, holding back what might yet become a stop string. */
export class Detokenizer {
  readonly #vocabulary: Vocabulary;
  readonly #utf8 = new StringDecoder("utf8");
  readonly #stop: readonly string[];
  #dropsNextSpace: boolean;
  #held = "";
  #stopped = false;

  constructor(vocabulary: Vocabulary, { stop, continuesText }: DetokenizerOptions) {
    this.#vocabulary = vocabulary;
    // Half a surrogate pair is no character of any text, and a match on it would cut one in two.
    this.#stop = stop.filter((text) => text !== "" && !LONE_SURROGATE.test(text));
    this.#dropsNextSpace = vocabulary.dropsLeadingSpace && !continuesText;
  }

  /** Gives the text that is now safe to emit. Without `mayStop`, stop strings that end in this token do not count. */
  push(tokenId: number, mayStop: boolean): { text: string; stopped: boolean } {
    if (this.#stopped) return { text: "", stopped: true };
    const text = this.#held + this.#decode(tokenId);
    const stopAt = mayStop ? this.#earliestNewStop(text) : undefined;
    this.#stopped = stopAt !== undefined;
    const safeEnd = stopAt ?? this.#earliestOpenStop(text);
    this.#held = text.slice(safeEnd);
    return { text: text.slice(0, safeEnd), stopped: this.#stopped };
  }

  /** For a beam, before anything is pushed: whether a stop string ends in `tokenId`, if that follows `output`. */
  wouldStop(output: Int32Array, tokenId: number): boolean {
    const stop = this.#stop;
    let start = output.length;
    // Only the end is read, with a unit to spare, since it may begin inside a character.
    let wanted = UNIT_BYTES * stop.reduce((longest, { length }) => Math.max(longest, length + 1), 0);
    while (start > 0 && wanted > 0) wanted -= this.#bytesOf(output[--start] as number).length;
    const trial = new Detokenizer(this.#vocabulary, { stop, continuesText: start > 0 || !this.#dropsNextSpace });
    for (const id of output.subarray(start)) trial.push(id, false);
    return trial.push(tokenId, true).stopped;
  }

  /** What was held back, once no more tokens will come. An unfinished character becomes U+FFFD. */
  finish(): string {
    const rest = this.#stopped ? "" : this.#held + this.#utf8.end();
    this.#held = "";
    return rest;
  }

  #bytesOf(tokenId: number): Uint8Array {
    const { bytes, offsets } = this.#vocabulary;
    // Models pad their embeddings beyond the tokenizer's last id.
    return bytes.subarray(offsets[tokenId] ?? bytes.length, offsets[tokenId + 1]);
  }

  #decode(tokenId: number): string {
    const text = this.#utf8.write(this.#bytesOf(tokenId));
    if (!this.#dropsNextSpace || text === "") return text;
    this.#dropsNextSpace = false;
    return text.startsWith(" ") ? text.slice(1) : text;
  }

  /** The start of the first stop string that ends past the held text. */
  #earliestNewStop(text: string): number | undefined {
    let earliest: number | undefined;
    for (const stop of this.#stop) {
      const at = text.indexOf(stop, this.#held.length - stop.length + 1);
      if (at >= 0) earliest = Math.min(at, earliest ?? at);
    }
    return earliest;
  }

  /** The start of the longest ending that more text could complete to a stop string, or else the text's end. */
  #earliestOpenStop(text: string): number {
    let earliest = text.length;
    for (const stop of this.#stop) {
      const first = stop.charAt(0);
      let at = text.indexOf(first, text.length - stop.length + 1);
      while (at >= 0 && !stop.startsWith(text.slice(at))) at = text.indexOf(first, at + 1);
      if (at >= 0) earliest = Math.min(earliest, at);
    }
    return earliest;
  }
}
