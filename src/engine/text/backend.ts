import { InputError } from "../../errors.ts";
import { checkpoint } from "./job-queue.ts";
import type { DecoderDefinition } from "./vocabulary.ts";

/** Tokenizing stopped at the limit, so the text's whole count is not known. */
export class TooManyTokensError extends InputError {
  readonly maxTokens: number;

  constructor(maxTokens: number) {
    super(`The text has more than ${maxTokens} tokens. Shorten it.`);
    this.maxTokens = maxTokens;
  }
}

/** Collects a text's ids, and stops the tokenizer by throwing once there are too many. */
export class TokenOutput {
  readonly ids: number[] = [];
  readonly #maxTokens: number;

  constructor(maxTokens = Number.POSITIVE_INFINITY) {
    this.#maxTokens = maxTokens;
  }

  /** Throws unless `count` more tokens would fit. */
  readonly checkRoom = (count: number): void => {
    if (this.ids.length + count > this.#maxTokens) throw new TooManyTokensError(this.#maxTokens);
  };

  readonly push = (id: number): void => {
    checkpoint();
    this.checkRoom(1);
    this.ids.push(id);
  };
}

/** The interface shared by the readers of `tokenizer.json` and `tokenizer.model`. */
export interface TokenizerBackend {
  /** `text` has no lone surrogate. */
  encode(text: string, output: TokenOutput): void;
  /** The special tokens, such as BOS, that go before and after a text by default. */
  prefixIds: number[];
  suffixIds: number[];
  findId(token: string): number | undefined;
  /** Indexed by id. It may have holes. */
  tokens: readonly (string | undefined)[];
  specialIds: number[];
  decoder: DecoderDefinition | null;
}

/** The token, such as `<0x0A>`, that stands for one byte of a character that the vocabulary lacks. */
export const nameByteToken = (byte: number) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`;
