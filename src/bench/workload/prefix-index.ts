// Finds how much of each prompt an earlier one had, as a server's prefix cache would.
import { createHash } from "node:crypto";
import type { Piece } from "./prompt-text.ts";

/** vLLM's default block. A prefix is remembered at each multiple of this many tokens, and at the end of each text. */
const BLOCK_TOKENS = 16;
/** 16 MB, for about 60 million tokens: more than a KV cache holds. A new prefix replaces the one in its slot. */
const SLOTS = 2 ** 22;

export interface Prompt {
  /** What is shared as a whole or not at all. */
  head: Piece[];
  body: Piece[] | Int32Array;
}

export interface Match {
  /** The share of the prompt's tokens that lead an earlier prompt too. Less than a block counts as none. */
  share: number;
  /** Equal for equal prompts. */
  hash: number;
}

/** As `estimateTokens` weighs a character. */
const weigh = (code: number) => (code < 0x80 ? 0.25 : code < 0x800 ? 0.625 : 1);

/** A mark may be an inline image, which native code hashes much faster. */
const shorten = (mark: string) => (mark.length > 1000 ? createHash("sha1").update(mark).digest("base64") : mark);

export class PrefixIndex {
  readonly #slots = new Int32Array(SLOTS);

  /** Remembers the prompt. Each hash covers all that precedes it, so the last one that is found gives the match. */
  add({ head, body }: Prompt): Match {
    const slots = this.#slots;
    let [place, check] = [0x811c9dc5, 0x2545f491];
    let [tokens, blockEnd, shared] = [0, BLOCK_TOKENS, 0];
    const mix = (code: number) => {
      place = Math.imul(place ^ code, 0x9e3779b1);
      place ^= place >>> 15;
      check = Math.imul(check ^ code, 0x85ebca6b);
      check ^= check >>> 13;
    };
    const remember = () => {
      if (tokens < BLOCK_TOKENS) return;
      if (slots[place & (SLOTS - 1)] === (check | 1)) shared = tokens;
      slots[place & (SLOTS - 1)] = check | 1;
    };
    const step = (code: number, weight: number, isDivisible: boolean) => {
      mix(code);
      tokens += weight;
      if (tokens < blockEnd) return;
      blockEnd += BLOCK_TOKENS;
      if (isDivisible) remember();
    };
    const read = (piece: Piece, isDivisible: boolean) => {
      const text = typeof piece === "string" ? piece : shorten(piece.mark);
      for (let at = 0; at < text.length; at++) {
        const code = text.charCodeAt(at);
        step(code, typeof piece === "string" ? weigh(code) : 0, isDivisible);
      }
      mix(-1);
      if (isDivisible && typeof piece === "string") remember();
    };
    for (const piece of head) read(piece, false);
    remember();
    if (body instanceof Int32Array) for (const id of body) step(id, 1, true);
    else for (const piece of body) read(piece, true);
    return { share: shared / (tokens || 1), hash: (place >>> 0) * 2 ** 21 + (check >>> 11) };
  }
}
