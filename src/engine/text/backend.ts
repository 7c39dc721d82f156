import { InputError } from "../../errors.ts";
import type { Fields } from "../../json.ts";
import type { DecoderDefinition } from "./vocabulary.ts";

/** Far above any real vocabulary. Tables are indexed by id, so a huge id would exhaust memory. */
const MAX_VOCAB_SIZE = 2 ** 24;

/** Tokenizing stopped at the limit, so the text's whole count is not known. */
export class TooManyTokensError extends InputError {
  readonly maxTokens: number;

  constructor(maxTokens: number) {
    super(`The text has more than ${maxTokens} tokens. Shorten it.`);
    this.maxTokens = maxTokens;
  }
}

export interface AddedToken {
  id: number;
  content: string;
  special?: boolean;
  lstrip?: boolean;
  rstrip?: boolean;
}

/** The interface shared by the readers of `tokenizer.json` and `tokenizer.model`. */
export interface TokenizerBackend {
  encode(text: string, addSpecialTokens: boolean): number[];
  findId(token: string): number | undefined;
  /** Indexed by id. It may have holes. */
  tokens: readonly (string | undefined)[];
  specialIds: number[];
  decoder: DecoderDefinition | null;
}

/** An added token in `tokenizer_config.json` replaces a `defined` one that has the same id. */
export function mergeAddedTokens(defined: readonly AddedToken[], config: Fields): AddedToken[] {
  const byId = new Map(defined.map((token) => [token.id, token]));
  for (const [id, token] of Object.entries(config.added_tokens_decoder ?? {})) {
    byId.set(Number(id), { ...token, id: Number(id) });
  }
  for (const { id, content } of byId.values()) {
    if (Number.isInteger(id) && id >= 0 && id < MAX_VOCAB_SIZE && typeof content === "string") continue;
    throw new Error(`the added token ${id} needs a whole id below ${MAX_VOCAB_SIZE} and a text as its content`);
  }
  return [...byId.values()];
}

export const listSpecialIds = (tokens: readonly AddedToken[]) =>
  tokens.flatMap(({ id, special }) => (special ? id : []));
