import type { Fields } from "../../json.ts";
import type { DecoderDefinition } from "./vocabulary.ts";

/** Far above any model's. Tables have a place for every id up to the highest. */
const MOST_TOKENS = 2 ** 24;

export interface AddedToken {
  id: number;
  content: string;
  special?: boolean;
  lstrip?: boolean;
  rstrip?: boolean;
}

/** What a tokenizer's defining file gives, in either format. */
export interface TokenModel {
  encode(text: string, addSpecialTokens: boolean): number[];
  idOf(token: string): number | undefined;
  /** By id. It may have holes. */
  tokens: readonly (string | undefined)[];
  specialIds: number[];
  decoder: DecoderDefinition | null;
}

/** Those of `tokenizer_config.json` replace those of the definition that have the same id. */
export function mergeAddedTokens(defined: readonly AddedToken[], config: Fields): AddedToken[] {
  const byId = new Map(defined.map((token) => [token.id, token]));
  for (const [id, token] of Object.entries(config.added_tokens_decoder ?? {})) {
    byId.set(Number(id), { ...token, id: Number(id) });
  }
  for (const { id, content } of byId.values()) {
    if (Number.isInteger(id) && id >= 0 && id < MOST_TOKENS && typeof content === "string") continue;
    throw new Error(`the added token ${id} needs a whole id below ${MOST_TOKENS} and a text as its content`);
  }
  return [...byId.values()];
}

export const specialIdsOf = (tokens: readonly AddedToken[]) => tokens.flatMap(({ id, special }) => (special ? id : []));
