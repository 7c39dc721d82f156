import type { JsonObject } from "../models/read-file.ts";
import type { DecoderDefinition } from "./vocabulary.ts";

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
export function mergeAddedTokens(defined: readonly AddedToken[], config: JsonObject): AddedToken[] {
  const byId = new Map(defined.map((token) => [token.id, token]));
  for (const [id, token] of Object.entries(config.added_tokens_decoder ?? {})) {
    byId.set(Number(id), { ...token, id: Number(id) });
  }
  return [...byId.values()];
}

export const specialIdsOf = (tokens: readonly AddedToken[]) => tokens.flatMap(({ id, special }) => (special ? id : []));
