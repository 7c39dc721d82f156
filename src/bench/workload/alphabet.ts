import { InputError } from "../../errors.ts";
import { seededRandom, uniformAt } from "../../random.ts";
import { COMMON_WORDS } from "./common-words.ts";
import type { BenchTokenizer, WorkloadOptions } from "./types.ts";

/** The units of synthetic prompts: token ids, or words of one token each. */
export type Alphabet = Int32Array | string[];

const WORDS = { wanted: 256, least: 4 };
const WORD_TOKEN = /^ [a-z]+$/;

function ordinaryTokenIds({ tokenizer, vocabSize = tokenizer?.vocabSize }: WorkloadOptions): Int32Array {
  if (vocabSize === undefined) throw new InputError("Prompts of token ids need a vocabulary. Add --tokenizer.");
  const special = new Set(tokenizer?.specialTokenIds);
  const length = Math.min(vocabSize, tokenizer?.vocabSize ?? vocabSize);
  return Int32Array.from({ length }, (_, id) => id).filter((id) => !special.has(id));
}

export async function tokensIn(tokenizer: BenchTokenizer, text: string): Promise<number> {
  return (await tokenizer.encode(text, { addSpecialTokens: false })).length;
}

async function singleTokens(tokenizer: BenchTokenizer, words: string[]): Promise<string[]> {
  const isSingle = async (word: string) =>
    (await tokensIn(tokenizer, word)) === 1 && (await tokensIn(tokenizer, `${word} ${word}`)) === 2;
  const verdicts = await Promise.all(words.map(isSingle));
  return words.filter((_, at) => verdicts[at]);
}

function wordsInVocabulary({ vocabulary }: BenchTokenizer): string[] {
  const words: string[] = [];
  const decoder = new TextDecoder();
  for (let id = 0; vocabulary && id < vocabulary.offsets.length - 1 && words.length < 8 * WORDS.wanted; id++) {
    const token = decoder.decode(vocabulary.bytes.subarray(vocabulary.offsets[id], vocabulary.offsets[id + 1]));
    if (WORD_TOKEN.test(token)) words.push(token.slice(1));
  }
  return words;
}

/** Words that stay one token wherever they stand, so that a text of them has as many tokens as words. */
async function wordsOf(tokenizer: BenchTokenizer): Promise<string[]> {
  const common = await singleTokens(tokenizer, COMMON_WORDS);
  if (common.length >= WORDS.wanted) return common;
  const words = [...new Set([...common, ...(await singleTokens(tokenizer, wordsInVocabulary(tokenizer)))])];
  if (words.length >= WORDS.least) return words;
  throw new InputError(
    "The tokenizer has too few words of one token to write text of an exact length. Drop --tokenizer.",
  );
}

export async function buildAlphabet(options: WorkloadOptions): Promise<Alphabet> {
  if ((options.form ?? "ids") === "ids") return ordinaryTokenIds(options);
  return options.tokenizer ? wordsOf(options.tokenizer) : COMMON_WORDS;
}

/** The key of another series of passages or draws, unrelated to that of `key`. */
export function branch(key: number, series: number): number {
  return Math.floor(uniformAt(key, -1000 - series) * 2 ** 32);
}

/** A stretch of a prompt. A longer one of the same key and number starts with the shorter. */
export interface Passage {
  key: number;
  /** Negative for a warm-up. */
  number: number;
  length: number;
}

/**
 * A passage starts with its number, lowest digit first, so that two passages of one key differ as early as possible.
 */
function write({ key, number, length }: Passage, base: number, put: (letter: number) => void): void {
  let position = 0;
  for (let placeValue = 1; position < length && placeValue < 2 ** 32; placeValue *= base, position++) {
    const digit = Math.floor(Math.floor(number / placeValue) + uniformAt(key, -1 - position) * base) % base;
    put(digit < 0 ? digit + base : digit);
  }
  const random = seededRandom(Math.floor(uniformAt(key, number) * 2 ** 32));
  for (; position < length; position++) put(Math.floor(random() * base));
}

export function spell(alphabet: Alphabet, passages: Passage[]): Int32Array | string {
  const letters: (string | number)[] = [];
  for (const passage of passages) write(passage, alphabet.length, (letter) => letters.push(alphabet[letter] as string));
  return Array.isArray(alphabet) ? letters.join(" ") : new Int32Array(letters as number[]);
}

export function joined(...parts: ArrayLike<number>[]): Int32Array {
  const whole = new Int32Array(parts.reduce((sum, { length }) => sum + length, 0));
  let at = 0;
  for (const part of parts) {
    whole.set(part, at);
    at += part.length;
  }
  return whole;
}
