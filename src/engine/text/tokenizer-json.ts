import * as library from "@huggingface/tokenizers";
import type { Fields } from "../../json.ts";
import { matchRustSplitting, type PreTokenizerDefinition } from "./pre-tokenizer.ts";
import { type AddedToken, mergeAddedTokens, specialIdsOf, type TokenModel } from "./token-model.ts";
import type { DecoderDefinition } from "./vocabulary.ts";

/** What we read of `tokenizer.json`. */
interface Definition {
  added_tokens?: AddedToken[];
  pre_tokenizer: PreTokenizerDefinition | null;
  decoder: DecoderDefinition | null;
  model: { vocab?: unknown; merges?: unknown };
}

/** What we use of the library's tokenizer, whose own declarations do not resolve under Node's ESM rules. */
interface LibraryTokenizer {
  encode(text: string, options: { add_special_tokens: boolean }): { ids: number[] };
  token_to_id(token: string): number | undefined;
  model: { vocab: (string | undefined)[]; merges?: unknown };
}

export function fromTokenizerJson(file: Fields, config: Fields): TokenModel {
  const definition = file as unknown as Definition;
  const addedTokens = mergeAddedTokens(definition.added_tokens ?? [], config);
  const tokenizer: LibraryTokenizer = new library.Tokenizer(
    {
      ...definition,
      added_tokens: addedTokens,
      pre_tokenizer: definition.pre_tokenizer && matchRustSplitting(definition.pre_tokenizer),
    },
    {},
  );
  // The library has its own tables now, but would keep these alive: they are more than half of its memory.
  definition.model.vocab = definition.model.merges = tokenizer.model.merges = undefined;
  return {
    encode: (text, addSpecialTokens) => tokenizer.encode(text, { add_special_tokens: addSpecialTokens }).ids,
    idOf: (token) => tokenizer.token_to_id(token),
    tokens: tokenizer.model.vocab,
    specialIds: specialIdsOf(addedTokens),
    decoder: definition.decoder,
  };
}
