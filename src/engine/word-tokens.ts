import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import type { Tokenizer } from "./text/tokenizer.ts";
import type { GenerationSettings } from "./types.ts";

async function tokensOf(setting: string, word: string, tokenizer: Tokenizer): Promise<number[]> {
  const tokens = await tokenizer.encode(word, { addSpecialTokens: false });
  if (tokens.length > 0) return [...tokens];
  throw new InputError(`${setting} has ${describeValue(word)}, for which the tokenizer gives no token. Leave it out.`);
}

/** A word has other tokens after a space than at the start of a line, so both spellings are banned. */
export function badWordTokens(
  badWords: NonNullable<GenerationSettings["badWords"]>,
  tokenizer: Tokenizer,
): Promise<number[][]> {
  const words = badWords.flatMap((word) =>
    typeof word === "string" && /^\S/.test(word) ? [word, ` ${word}`] : [word],
  );
  return Promise.all(
    words.map((word) => (typeof word === "string" ? tokensOf("badWords", word, tokenizer) : [...word])),
  );
}

/** `logitBias`, with each of `biasWords` added to every one of its tokens. */
export async function biasByToken(
  { logitBias, biasWords = {} }: GenerationSettings,
  tokenizer: Tokenizer,
): Promise<Record<number, number>> {
  const biases = { ...logitBias };
  const words = Object.entries(biasWords).map(async ([word, bias]) => ({
    tokens: await tokensOf("biasWords", word, tokenizer),
    bias,
  }));
  for (const { tokens, bias } of await Promise.all(words)) {
    for (const token of tokens) biases[token] = (biases[token] ?? 0) + bias;
  }
  return biases;
}
