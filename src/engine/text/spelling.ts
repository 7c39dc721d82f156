import type { TokenizerFacts } from "./protocol.ts";

/** A token's own bytes, which need not be whole characters. Special tokens are spelt out. */
export function tokenBytes({ vocabulary, specialTokens }: TokenizerFacts, id: number): Buffer {
  const { bytes, offsets } = vocabulary;
  // Models pad their embeddings beyond the tokenizer's last id.
  if (id >= offsets.length - 1) return Buffer.alloc(0);
  const special = specialTokens.get(id);
  return special === undefined ? Buffer.from(bytes.subarray(offsets[id], offsets[id + 1])) : Buffer.from(special);
}

/** The text of a whole prompt, special tokens included. */
export function spell(tokenizer: TokenizerFacts, ids: Iterable<number>): string {
  const text = Buffer.concat(Array.from(ids, (id) => tokenBytes(tokenizer, id))).toString();
  return tokenizer.vocabulary.dropsLeadingSpace ? text.replace(/^ /, "") : text;
}
