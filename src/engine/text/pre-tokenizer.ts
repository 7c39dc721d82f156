import { InputError } from "../../errors.ts";

/** The `pre_tokenizer` of a `tokenizer.json`. */
export interface PreTokenizerDefinition {
  type: string;
  pretokenizers?: PreTokenizerDefinition[];
  [setting: string]: unknown;
}

/** What `use_regex` means in a byte-level pre-tokenizer. */
const BYTE_LEVEL_WORDS = String.raw`'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;

const isolate = (regex: string) => ({ type: "Split", pattern: { Regex: regex }, behavior: "Isolated", invert: false });
const sequence = (pretokenizers: PreTokenizerDefinition[]) => ({ type: "Sequence", pretokenizers });

/**
 * Restates a pre-tokenizer so that `@huggingface/tokenizers` cuts text as the Rust library does, which models were
 * trained with. Its own `Split` follows Rust's character classes; the steps rewritten here do not.
 */
export function matchRustSplitting(step: PreTokenizerDefinition): PreTokenizerDefinition {
  switch (step.type) {
    case "Sequence":
      return sequence((step.pretokenizers ?? []).map(matchRustSplitting));
    case "Digits":
      // The library knows only 0 to 9.
      return isolate(step.individual_digits ? String.raw`\p{N}` : String.raw`\p{N}+`);
    case "ByteLevel":
      // JavaScript's \s takes in U+FEFF and leaves out U+0085.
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
