// Generates synthetic prompts of an exact length from a seed: as token ids, or as words of one token each.

import { InputError } from "../../errors.ts";
import { seededRandom, uniformAt } from "../../random.ts";
import { COMMON_WORDS } from "./common-words.ts";
import type { BenchTokenizer, WorkloadOptions } from "./types.ts";

/** What synthetic prompts are drawn from: token ids, or words of one token each. */
export type TokenPool = Int32Array | string[];

const WORDS = { wanted: 256, least: 4 };
const WORD_TOKEN = /^ [a-z]+$/;

function ordinaryTokenIds({ tokenizer, vocabSize = tokenizer?.vocabSize }: WorkloadOptions): Int32Array {
  if (vocabSize === undefined) throw new InputError("Prompts of token ids need a vocabulary. Add --tokenizer.");
  const special = new Set(tokenizer?.specialTokenIds);
  const length = Math.min(vocabSize, tokenizer?.vocabSize ?? vocabSize);
  return Int32Array.from({ length }, (_, id) => id).filter((id) => !special.has(id));
}

export async function countTokens(tokenizer: BenchTokenizer, text: string): Promise<number> {
  return (await tokenizer.encode(text, { addSpecialTokens: false })).length;
}

async function singleTokens(tokenizer: BenchTokenizer, words: string[]): Promise<string[]> {
  const isSingle = async (word: string) =>
    (await countTokens(tokenizer, word)) === 1 && (await countTokens(tokenizer, `${word} ${word}`)) === 2;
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
async function findSingleTokenWords(tokenizer: BenchTokenizer): Promise<string[]> {
  const common = await singleTokens(tokenizer, COMMON_WORDS);
  if (common.length >= WORDS.wanted) return common;
  const words = [...new Set([...common, ...(await singleTokens(tokenizer, wordsInVocabulary(tokenizer)))])];
  if (words.length >= WORDS.least) return words;
  throw new InputError(
    "The tokenizer has too few words of one token to write text of an exact length. Drop --tokenizer.",
  );
}

export async function buildTokenPool(options: WorkloadOptions): Promise<TokenPool> {
  if ((options.form ?? "ids") === "ids") return ordinaryTokenIds(options);
  return options.tokenizer ? findSingleTokenWords(options.tokenizer) : COMMON_WORDS;
}

/** A part of a prompt, fixed by its key and number. A longer segment of the same two starts with the shorter one. */
export interface Segment {
  key: number;
  /** Negative for a warm-up. */
  number: number;
  length: number;
}

/**
 * A segment starts with its number, lowest digit first, so that two segments of one key differ as early as possible.
 */
function write({ key, number, length }: Segment, base: number, put: (index: number) => void): void {
  let position = 0;
  for (let placeValue = 1; position < length && placeValue < 2 ** 32; placeValue *= base, position++) {
    const digit = Math.floor(Math.floor(number / placeValue) + uniformAt(key, -1 - position) * base) % base;
    put(digit < 0 ? digit + base : digit);
  }
  const random = seededRandom(Math.floor(uniformAt(key, number) * 2 ** 32));
  for (; position < length; position++) put(Math.floor(random() * base));
}

export function generateTokens(pool: TokenPool, segments: Segment[]): Int32Array | string {
  const tokens: (string | number)[] = [];
  for (const segment of segments) write(segment, pool.length, (index) => tokens.push(pool[index] as string));
  return Array.isArray(pool) ? tokens.join(" ") : new Int32Array(tokens as number[]);
}

export function concatIds(...parts: ArrayLike<number>[]): Int32Array {
  const whole = new Int32Array(parts.reduce((sum, { length }) => sum + length, 0));
  let at = 0;
  for (const part of parts) {
    whole.set(part, at);
    at += part.length;
  }
  return whole;
}

/** How to write a synthetic prompt of a given length. */
export interface PromptConfig {
  pool: TokenPool;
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

export async function buildPromptConfig(options: WorkloadOptions): Promise<PromptConfig> {
  const { tokenizer, form = "ids" } = options;
  const pool = await buildTokenPool(options);
  if (form === "ids") return { pool, addedTokens: 0, closing: [] };
  const closing = form === "inputs" ? [] : CLOSING;
  if (!tokenizer) return { pool, addedTokens: 0, closing };
  const word = `${pool[0]}`;
  const addedTokens = form !== "messages" ? (await tokenizer.encode(word, { addSpecialTokens: true })).length - 1 : 0;
  const isWhole = (await countTokens(tokenizer, [word, ...CLOSING].join(" "))) === 1 + CLOSING.length;
  const trial = generateTokens(pool, [{ key: 0, number: 0, length: TRIAL_WORDS }]) as string;
  const joinsWords = (await countTokens(tokenizer, trial)) !== TRIAL_WORDS;
  return { pool, addedTokens, closing: isWhole ? closing : [], joinsWords };
}

/** The `shared` segments and then `own`, as long as they are together. Added tokens come out of the first. */
export function generatePrompt(
  config: PromptConfig,
  shared: Segment[],
  own: Segment,
  opensConversation = true,
): Int32Array | string {
  const closing = own.length >= 3 * config.closing.length ? config.closing : [];
  const whole = [...shared, { ...own, length: own.length - closing.length }];
  const total = whole.reduce((sum, { length }) => sum + length, 0);
  let owed = opensConversation ? Math.min(config.addedTokens, total - 1) : 0;
  const segments = whole.map((segment) => {
    const taken = Math.min(owed, segment.length);
    owed -= taken;
    return { ...segment, length: segment.length - taken };
  });
  const content = generateTokens(config.pool, segments);
  return closing.length > 0 ? `${content} ${closing.join(" ")}` : content;
}
