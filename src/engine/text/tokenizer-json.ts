import * as library from "@huggingface/tokenizers";
import { InputError } from "../../errors.ts";
import type { Fields } from "../../json.ts";
import { type AddedToken, listSpecialIds, mergeAddedTokens, type TokenizerBackend } from "./backend.ts";
import type { DecoderDefinition } from "./vocabulary.ts";

/** The `pre_tokenizer` of a `tokenizer.json`. */
interface PreTokenizerDefinition {
  type: string;
  pretokenizers?: PreTokenizerDefinition[];
  [setting: string]: unknown;
}

/** GPT-2's word pattern, which `use_regex` selects in a byte-level pre-tokenizer. */
const BYTE_LEVEL_WORDS = String.raw`'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;

const isolate = (regex: string) => ({ type: "Split", pattern: { Regex: regex }, behavior: "Isolated", invert: false });
const sequence = (pretokenizers: PreTokenizerDefinition[]) => ({ type: "Sequence", pretokenizers });

/**
 * Models were trained with the Rust library, and some pre-tokenizers of `@huggingface/tokenizers` split text
 * differently. Its `Split` step does match Rust's, so this rewrites the others in terms of `Split`.
 */
function matchRustSplitting(step: PreTokenizerDefinition): PreTokenizerDefinition {
  switch (step.type) {
    case "Sequence":
      return sequence((step.pretokenizers ?? []).map(matchRustSplitting));
    case "Digits":
      // The library matches only ASCII digits.
      return isolate(step.individual_digits ? String.raw`\p{N}` : String.raw`\p{N}+`);
    case "ByteLevel":
      // JavaScript's \s includes U+FEFF and excludes U+0085, unlike Rust's.
      if (step.use_regex === false || step.add_prefix_space) return step;
      return sequence([isolate(BYTE_LEVEL_WORDS), { ...step, use_regex: false }]);
    case "Metaspace": {
      // The library reads neither `split` nor the older `add_prefix_space`.
      const marking = step.add_prefix_space === false ? { ...step, prepend_scheme: "never" } : step;
      return step.split === false
        ? marking
        : sequence([marking, isolate(`${step.replacement}[^${step.replacement}]*`)]);
    }
    case "Split":
      if (step.behavior === "Removed" || (step.behavior === "Isolated" && !step.invert)) return step;
      throw new InputError(`the pre-tokenizer ${JSON.stringify(step)} is not supported`);
    default:
      return step;
  }
}

/** The fields of `tokenizer.json` that are read here. */
interface Definition {
  added_tokens?: AddedToken[];
  pre_tokenizer: PreTokenizerDefinition | null;
  decoder: DecoderDefinition | null;
  model: { vocab?: unknown; merges?: unknown };
}

/** The library's own type declarations do not resolve under Node's ESM rules. */
interface LibraryTokenizer {
  encode(text: string, options: { add_special_tokens: boolean }): { ids: number[] };
  token_to_id(token: string): number | undefined;
  model: { vocab: (string | undefined)[]; merges?: unknown };
}

export function createJsonBackend(file: Fields, config: Fields): TokenizerBackend {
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
  // The library has built its own tables but still refers to these, which take more than half of its memory.
  definition.model.vocab = definition.model.merges = tokenizer.model.merges = undefined;
  return {
    encode: (text, addSpecialTokens) => tokenizer.encode(text, { add_special_tokens: addSpecialTokens }).ids,
    findId: (token) => tokenizer.token_to_id(token),
    tokens: tokenizer.model.vocab,
    specialIds: listSpecialIds(addedTokens),
    decoder: definition.decoder,
  };
}
