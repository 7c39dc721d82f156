import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import { checkEmbeddingTable } from "./embedding-table.ts";
import type { SamplingParams } from "./executor.ts";
import { BOOLEAN, checkFields, type FieldRule, number, wholeNumber } from "./fields.ts";
import type { GenerationSettings } from "./types.ts";

/** What settings and prompts are checked against. */
interface ModelLimits {
  vocabSize: number;
  hiddenSize: number;
  hasTokenizer: boolean;
}

export const NEEDS_TOKENIZER = "needs a tokenizer, and this model has none. Name one with tokenizer (--tokenizer)";

/** For `n`, and for beams. */
export const MOST_CHOICES = 128;

/** The likeliest tokens that can be reported beside each one. */
export const MOST_LOGPROBS = 20;

/** Below this, dividing by the temperature overflows; the likeliest token is all that could be drawn anyway. */
const LOWEST_TEMPERATURE = 1e-5;

/** Logits are 32-bit floats, which a larger bias or factor could overflow. */
const LARGEST_ADJUSTMENT = 1e9;

const PENALTY = number("a number from -2 to 2", (penalty) => Math.abs(penalty) <= 2);

const isText = (value: unknown) => typeof value === "string" && value !== "";
const isWord = (value: unknown) => isText(value) || (Array.isArray(value) && value.length > 0);

function biasTable(keys: string, isKey: (key: string) => boolean): FieldRule {
  return {
    expected: `an object from ${keys} to numbers from -1e9 to 1e9`,
    accepts(value) {
      // A Map has no entries of this kind, and would pass as empty.
      if (typeof value !== "object" || value === null || Symbol.iterator in value) return false;
      return Object.entries(value).every(
        ([key, bias]) => isKey(key) && Number.isFinite(bias) && Math.abs(bias) <= LARGEST_ADJUSTMENT,
      );
    },
  };
}

const SETTING_RULES: Record<keyof GenerationSettings, FieldRule> = {
  maxTokens: wholeNumber(1),
  minTokens: wholeNumber(0),
  temperature: number("a number of at least 0", (temperature) => temperature >= 0),
  topK: wholeNumber(0),
  topP: number("a number above 0 and at most 1", (p) => p > 0 && p <= 1),
  minP: number("a number from 0 to 1", (p) => p >= 0 && p <= 1),
  repetitionPenalty: number(
    "a number from 1e-9 to 1e9",
    (penalty) => penalty >= 1 / LARGEST_ADJUSTMENT && penalty <= LARGEST_ADJUSTMENT,
  ),
  presencePenalty: PENALTY,
  frequencyPenalty: PENALTY,
  logitBias: biasTable("token ids", (id) => /^(0|-?[1-9]\d*)$/.test(id)),
  biasWords: biasTable("texts that are not empty", isText),
  badWords: {
    expected: "an array of strings and arrays of token ids, none of them empty",
    accepts: (value) => Array.isArray(value) && Array.from(value).every(isWord),
  },
  seed: number("a whole number", Number.isSafeInteger),
  stop: {
    expected: "a string or an array of strings, none of them empty",
    accepts: (value) => isText(value) || (Array.isArray(value) && Array.from(value).every(isText)),
  },
  stopTokenIds: { expected: "an array of token ids", accepts: Array.isArray },
  ignoreEos: BOOLEAN,
  endId: wholeNumber(0),
  logprobs: wholeNumber(0, MOST_LOGPROBS),
  n: wholeNumber(1, MOST_CHOICES),
  padId: wholeNumber(0),
  beamWidth: wholeNumber(1, MOST_CHOICES),
  lengthPenalty: number("a number from -10 to 10", (penalty) => Math.abs(penalty) <= 10),
  promptEmbeddingTable: {
    expected: "an array of at least one row",
    accepts: (value) => Array.isArray(value) && value.length > 0,
  },
};

export function checkTokenIds(field: string, tokenIds: Iterable<unknown>, vocabSize: number): void {
  for (const id of tokenIds) {
    if (typeof id === "number" && Number.isInteger(id) && id >= 0 && id < vocabSize) continue;
    throw new InputError(
      `${field} has the token id ${describeValue(id)}, which is outside the vocabulary: ids run from 0 to ${vocabSize - 1}.`,
    );
  }
}

export function checkSettings(settings: unknown, limits: ModelLimits): GenerationSettings {
  checkFields<GenerationSettings>("setting", settings, SETTING_RULES);
  const { minTokens = 0, maxTokens = Number.POSITIVE_INFINITY } = settings;
  if (minTokens > maxTokens) throw new InputError(`minTokens (${minTokens}) is above maxTokens (${maxTokens}).`);
  checkTokenIds("stopTokenIds", settings.stopTokenIds ?? [], limits.vocabSize);
  checkTokenIds("logitBias", Object.keys(settings.logitBias ?? {}).map(Number), limits.vocabSize);
  const { badWords = [], biasWords = {}, promptEmbeddingTable = [] } = settings;
  for (const word of badWords) if (typeof word !== "string") checkTokenIds("badWords", word, limits.vocabSize);
  for (const key of ["endId", "padId"] as const) checkTokenIds(key, [settings[key] ?? 0], limits.vocabSize);
  checkEmbeddingTable(promptEmbeddingTable, limits.hiddenSize);
  const texts = { stop: stopStrings(settings), badWords, biasWords: Object.keys(biasWords) };
  for (const [key, values] of limits.hasTokenizer ? [] : Object.entries(texts)) {
    if (values.some(isText)) throw new InputError(`${key} ${NEEDS_TOKENIZER}.`);
  }
  return settings;
}

/** Refuses settings that contradict each other. A call's own need not be whole, since each prompt may add to them. */
export function checkCombination(settings: GenerationSettings): void {
  const { beamWidth = 1, n = 1, lengthPenalty = 1, temperature = 0, topK, endId, ignoreEos } = settings;
  if (endId !== undefined && ignoreEos)
    throw new InputError("endId ends an answer, and ignoreEos says not to. Give one of them.");
  if (beamWidth === 1) {
    if (lengthPenalty !== 1)
      throw new InputError("lengthPenalty only ranks beams. Set beamWidth above 1, or leave it out.");
    return;
  }
  if (n > beamWidth) throw new InputError(`n is ${n}, but beamWidth is ${beamWidth}, and each answer is a beam.`);
  if (temperature >= LOWEST_TEMPERATURE && topK !== 1) {
    throw new InputError("A beam search draws nothing. Set temperature to 0, or beamWidth to 1.");
  }
}

export function stopStrings({ stop = [] }: GenerationSettings): string[] {
  return typeof stop === "string" ? [stop] : [...stop];
}

const NO_BIAS = { tokenIds: new Int32Array(0), values: new Float32Array(0) };

export function toSamplingParams(settings: GenerationSettings): SamplingParams {
  const { logitBias, temperature = 0 } = settings;
  return {
    logitBias: logitBias
      ? {
          tokenIds: Int32Array.from(Object.keys(logitBias), Number),
          values: Float32Array.from(Object.values(logitBias)),
        }
      : NO_BIAS,
    repetitionPenalty: settings.repetitionPenalty ?? 1,
    frequencyPenalty: settings.frequencyPenalty ?? 0,
    presencePenalty: settings.presencePenalty ?? 0,
    temperature: temperature < LOWEST_TEMPERATURE ? 0 : temperature,
    minP: settings.minP ?? 0,
    topK: settings.topK ?? 0,
    topP: settings.topP ?? 1,
    logprobs: settings.logprobs,
  };
}
