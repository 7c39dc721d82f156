import { type Alphabet, buildAlphabet, type Passage, spell, tokensIn } from "./alphabet.ts";
import type { WorkloadOptions } from "./types.ts";

/** How to write a synthetic prompt of a given length. */
export interface Prose {
  alphabet: Alphabet;
  /** What the server adds to a text, such as BOS. It counts towards the length. */
  addedTokens: number;
  /** Words that end a prompt, one token each. Empty for ids, or where the tokenizer splits them. */
  closing: string[];
  /** The tokenizer has tokens that span words, so a text's length is only about its number of words. */
  joinsWords?: boolean;
}

/** Ends each synthetic prompt, so that a server without `ignore_eos` still generates a long output. */
const CLOSING = "now write a very long story with all these words".split(" ");
const TRIAL_WORDS = 1000;

export async function buildProse(options: WorkloadOptions): Promise<Prose> {
  const { tokenizer, form = "ids" } = options;
  const alphabet = await buildAlphabet(options);
  if (form === "ids") return { alphabet, addedTokens: 0, closing: [] };
  const closing = form === "inputs" ? [] : CLOSING;
  if (!tokenizer) return { alphabet, addedTokens: 0, closing };
  const word = `${alphabet[0]}`;
  const addedTokens = form !== "messages" ? (await tokenizer.encode(word, { addSpecialTokens: true })).length - 1 : 0;
  const isWhole = (await tokensIn(tokenizer, [word, ...CLOSING].join(" "))) === 1 + CLOSING.length;
  const trial = spell(alphabet, [{ key: 0, number: 0, length: TRIAL_WORDS }]) as string;
  const joinsWords = (await tokensIn(tokenizer, trial)) !== TRIAL_WORDS;
  return { alphabet, addedTokens, closing: isWhole ? closing : [], joinsWords };
}

/** The `shared` passages and then `own`, as long as they are together. Added tokens come out of the first. */
export function compose(prose: Prose, shared: Passage[], own: Passage, opensConversation = true): Int32Array | string {
  const closing = own.length >= 3 * prose.closing.length ? prose.closing : [];
  const whole = [...shared, { ...own, length: own.length - closing.length }];
  const total = whole.reduce((sum, { length }) => sum + length, 0);
  let owed = opensConversation ? Math.min(prose.addedTokens, total - 1) : 0;
  const passages = whole.map((passage) => {
    const taken = Math.min(owed, passage.length);
    owed -= taken;
    return { ...passage, length: passage.length - taken };
  });
  const content = spell(prose.alphabet, passages);
  return closing.length > 0 ? `${content} ${closing.join(" ")}` : content;
}
