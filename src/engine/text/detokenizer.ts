import { StringDecoder } from "node:string_decoder";
import type { TokenizerInfo, Vocabulary } from "./vocabulary.ts";

/** A UTF-16 code unit takes at most this many bytes in UTF-8. */
const UNIT_BYTES = 3;

interface DetokenizerOptions {
  stop: readonly string[];
  /** The output continues a raw text prompt, so a leading space is real and must be kept. */
  continuesText: boolean;
  /** A parser reads the text with special tokens put back in, so nothing may be held back past one. */
  isParsed?: boolean | undefined;
}

/** Detokenizes one sequence incrementally. Text that could be the start of a stop string is held back. */
export class Detokenizer {
  readonly #vocabulary: Vocabulary;
  readonly #utf8 = new StringDecoder("utf8");
  readonly #stop: readonly string[];
  readonly #isParsed: boolean;
  #dropsNextSpace: boolean;
  #held = "";
  #stopped = false;

  constructor(vocabulary: Vocabulary, { stop, continuesText, isParsed = false }: DetokenizerOptions) {
    this.#isParsed = isParsed;
    this.#vocabulary = vocabulary;
    // A stop string with a lone surrogate could match half of a character, and split it.
    this.#stop = stop.filter((text) => text !== "" && text.isWellFormed());
    this.#dropsNextSpace = vocabulary.dropsLeadingSpace && !continuesText;
  }

  /** Returns the text that is safe to emit. If `mayStop` is false, a stop string that ends in this token is ignored. */
  push(tokenId: number, mayStop: boolean): { text: string; stopped: boolean } {
    if (this.#stopped) return { text: "", stopped: true };
    const isMarker = this.#isParsed && this.#lookUpBytes(tokenId).length === 0;
    const text = this.#held + (isMarker ? this.#utf8.end() : this.#decode(tokenId));
    const stopAt = mayStop ? this.#findStop(text) : undefined;
    this.#stopped = stopAt !== undefined;
    const safeEnd = stopAt ?? (isMarker ? text.length : this.#findPartialStop(text));
    this.#held = text.slice(safeEnd);
    return { text: text.slice(0, safeEnd), stopped: this.#stopped };
  }

  /** Whether appending `tokenId` to `output` would complete a stop string. Beam search calls this before any `push`. */
  wouldStop(output: Int32Array, tokenId: number): boolean {
    const stop = this.#stop;
    let start = output.length;
    // Decode only a tail as long as the longest stop string, plus one unit in case it starts inside a character.
    let wanted = UNIT_BYTES * stop.reduce((longest, { length }) => Math.max(longest, length + 1), 0);
    while (start > 0 && wanted > 0) wanted -= this.#lookUpBytes(output[--start] as number).length;
    const trial = new Detokenizer(this.#vocabulary, {
      stop,
      continuesText: start > 0 || !this.#dropsNextSpace,
      isParsed: this.#isParsed,
    });
    for (const id of output.subarray(start)) trial.push(id, false);
    return trial.push(tokenId, true).stopped;
  }

  /** Returns the held-back text at the end of the sequence. An unfinished character becomes U+FFFD. */
  finish(): string {
    const rest = this.#stopped ? "" : this.#held + this.#utf8.end();
    this.#held = "";
    return rest;
  }

  #lookUpBytes(tokenId: number): Uint8Array {
    const { bytes, offsets } = this.#vocabulary;
    // Models pad their embeddings beyond the tokenizer's last id.
    return bytes.subarray(offsets[tokenId] ?? bytes.length, offsets[tokenId + 1]);
  }

  #decode(tokenId: number): string {
    const text = this.#utf8.write(this.#lookUpBytes(tokenId));
    if (!this.#dropsNextSpace || text === "") return text;
    this.#dropsNextSpace = false;
    return text.startsWith(" ") ? text.slice(1) : text;
  }

  /** The start of the first stop string that ends past the held text. */
  #findStop(text: string): number | undefined {
    let earliest: number | undefined;
    for (const stop of this.#stop) {
      const at = text.indexOf(stop, this.#held.length - stop.length + 1);
      if (at >= 0) earliest = Math.min(at, earliest ?? at);
    }
    return earliest;
  }

  /** The start of the longest suffix that is a prefix of a stop string. With none, the text's length. */
  #findPartialStop(text: string): number {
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

/** One token's bytes, which may be part of a character. A special token gives its text. */
export function decodeTokenBytes({ vocabulary, specialTokens }: TokenizerInfo, id: number): Buffer {
  const { bytes, offsets } = vocabulary;
  // Models pad their embeddings beyond the tokenizer's last id.
  if (id >= offsets.length - 1) return Buffer.alloc(0);
  const special = specialTokens.get(id);
  return special === undefined ? Buffer.from(bytes.subarray(offsets[id], offsets[id + 1])) : Buffer.from(special);
}

/** Decodes a whole prompt, special tokens included. */
export function decodeTokens({ vocabulary, specialTokens }: TokenizerInfo, ids: Iterable<number>): string {
  const { bytes, offsets, dropsLeadingSpace } = vocabulary;
  // A buffer for each token would block the calling thread on a long prompt.
  const decoded: number[] = [];
  for (const id of ids) {
    const [start = 0, end = 0] = [offsets[id], offsets[id + 1]];
    if (start === end) decoded.push(...Buffer.from(specialTokens.get(id) ?? ""));
    for (let at = start; at < end; at++) decoded.push(bytes[at] as number);
  }
  const text = Buffer.from(decoded).toString();
  return dropsLeadingSpace ? text.replace(/^ /, "") : text;
}
