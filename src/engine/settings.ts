import { describeValue } from "../errors.ts";
import { CHAT_RULES } from "./chat/request.ts";
import type { SamplingParams } from "./executor.ts";
import { FieldError, invalidField, type RequestField } from "./field-error.ts";
import { isResponseFormat } from "./sampling/format.ts";
import type { GenerationSettings } from "./types.ts";
import { BOOLEAN, checkFields, type FieldRule, number, wholeNumber } from "./validation.ts";

/** What a request's settings are checked against. */
export interface ModelLimits {
  vocabSize: number;
  hiddenSize: number;
  hasTokenizer: boolean;
}

export type EmbeddingTable = NonNullable<GenerationSettings["promptEmbeddingTable"]>;

/** The limit on `n` and on `beamWidth`. */
export const MAX_CHOICES = 128;

/** The limit on top log-probabilities per token. */
export const MAX_LOGPROBS = 20;

/** A lower temperature is treated as greedy, because dividing the logits by it could overflow. */
const MIN_TEMPERATURE = 1e-5;

/** A higher temperature gives the same uniform distribution, and could overflow a 32-bit float. */
const MAX_TEMPERATURE = 1e30;

/** Logits are 32-bit floats, and a larger bias or penalty could overflow them. */
const MAX_LOGIT_ADJUSTMENT = 1e9;

/** The limit on a supplied embedding value, because a GPU may compute in f16. */
const MAX_F16 = 65_504;

const PENALTY = number("a number from -2 to 2", (penalty) => Math.abs(penalty) <= 2);

const isText = (value: unknown) => typeof value === "string" && value !== "";
const isWord = (value: unknown) => isText(value) || (Array.isArray(value) && value.length > 0);

function biasTable(keys: string, isKey: (key: string) => boolean): FieldRule {
  return {
    expected: `an object from ${keys} to numbers from -1e9 to 1e9`,
    accepts(value) {
      // `Object.entries` finds nothing in a Map, so a Map would pass as an empty table.
      if (typeof value !== "object" || value === null || Symbol.iterator in value) return false;
      return Object.entries(value).every(
        ([key, bias]) => isKey(key) && Number.isFinite(bias) && Math.abs(bias) <= MAX_LOGIT_ADJUSTMENT,
      );
    },
  };
}

const SETTING_RULES: Record<keyof GenerationSettings, FieldRule> = {
  ...CHAT_RULES,
  // `checkSettings` decides whether it may be 0.
  maxTokens: { ...wholeNumber(0), expected: wholeNumber(1).expected },
  minTokens: wholeNumber(0),
  temperature: number("a number of at least 0", (temperature) => temperature >= 0),
  topK: wholeNumber(0),
  topP: number("a number above 0 and at most 1", (p) => p > 0 && p <= 1),
  minP: number("a number from 0 to 1", (p) => p >= 0 && p <= 1),
  repetitionPenalty: number(
    "a number from 1e-9 to 1e9",
    (penalty) => penalty >= 1 / MAX_LOGIT_ADJUSTMENT && penalty <= MAX_LOGIT_ADJUSTMENT,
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
  logprobs: wholeNumber(0, MAX_LOGPROBS),
  promptLogprobs: wholeNumber(0, MAX_LOGPROBS),
  n: wholeNumber(1, MAX_CHOICES),
  padId: wholeNumber(0),
  beamWidth: wholeNumber(1, MAX_CHOICES),
  lengthPenalty: number("a number from -10 to 10", (penalty) => Math.abs(penalty) <= 10),
  promptEmbeddingTable: {
    expected: "an array of at least one row",
    accepts: (value) => Array.isArray(value) && value.length > 0,
  },
  responseFormat: {
    expected:
      'one of { type: "text" }, { type: "json_object" }, { type: "json_schema", json_schema: { schema } }, ' +
      '{ type: "regex", pattern }, { type: "choice", choices } and { type: "grammar", grammar }',
    accepts: isResponseFormat,
  },
};

/** If an id is outside the vocabulary, says so in words that follow the field's name. */
export function describeBadTokenId(tokenIds: Iterable<unknown>, vocabSize: number): string | undefined {
  for (const id of tokenIds) {
    if (typeof id === "number" && Number.isInteger(id) && id >= 0 && id < vocabSize) continue;
    return `has the token id ${describeValue(id)}, which is outside the vocabulary: ids run from 0 to ${vocabSize - 1}`;
  }
  return undefined;
}

export function checkTokenIds(name: RequestField, tokenIds: Iterable<unknown>, vocabSize: number): void {
  const problem = describeBadTokenId(tokenIds, vocabSize);
  if (problem) throw invalidField(name, problem);
}

function needsTokenizer(name: RequestField): FieldError {
  return new FieldError(
    name,
    ({ field, option }) =>
      `${field(name)} needs a tokenizer, and this model has none. Name one with ${option("tokenizer")}.`,
  );
}

function checkEmbeddingTable(table: EmbeddingTable, hiddenSize: number): void {
  for (const [index, row] of table.entries()) {
    const badRow = (problem: string) =>
      new FieldError(
        "promptEmbeddingTable",
        ({ field }) => `Row ${index} of ${field("promptEmbeddingTable")} ${problem}.`,
      );
    if (!Array.isArray(row) && !(row instanceof Float32Array)) {
      throw badRow(`must be an array of numbers, not ${describeValue(row)}`);
    }
    if (row.length !== hiddenSize)
      throw badRow(`has ${row.length} values, but the model's hidden size is ${hiddenSize}`);
    for (const value of row) {
      if (typeof value === "number" && Math.abs(value) <= MAX_F16) continue;
      throw badRow(`has ${describeValue(value)}. Values are numbers from -${MAX_F16} to ${MAX_F16}`);
    }
  }
}

/** Checks each setting's type and range. */
export function checkSettings(settings: unknown, limits: ModelLimits): GenerationSettings {
  checkFields<GenerationSettings>("setting", settings, SETTING_RULES, invalidField);
  const { minTokens = 0, maxTokens = Number.POSITIVE_INFINITY } = settings;
  if (maxTokens === 0 && settings.promptLogprobs === undefined) {
    throw invalidField("maxTokens", "must be a whole number of at least 1, not 0");
  }
  if (minTokens > maxTokens) {
    throw new FieldError(
      "minTokens",
      ({ field }) => `${field("minTokens")} (${minTokens}) is above ${field("maxTokens")} (${maxTokens}).`,
    );
  }
  checkTokenIds("stopTokenIds", settings.stopTokenIds ?? [], limits.vocabSize);
  checkTokenIds("logitBias", Object.keys(settings.logitBias ?? {}).map(Number), limits.vocabSize);
  const { badWords = [], biasWords = {}, promptEmbeddingTable = [] } = settings;
  for (const word of badWords) if (typeof word !== "string") checkTokenIds("badWords", word, limits.vocabSize);
  for (const key of ["endId", "padId"] as const) checkTokenIds(key, [settings[key] ?? 0], limits.vocabSize);
  checkEmbeddingTable(promptEmbeddingTable, limits.hiddenSize);
  if (!limits.hasTokenizer) {
    if (listStopStrings(settings).length > 0) throw needsTokenizer("stop");
    if (badWords.some(isText)) throw needsTokenizer("badWords");
    if (Object.keys(biasWords).length > 0) throw needsTokenizer("biasWords");
    if ((settings.responseFormat?.type ?? "text") !== "text") throw needsTokenizer("responseFormat");
  }
  return settings;
}

/**
 * Throws if settings contradict each other. This is separate from `checkSettings` because a prompt may override the
 * call's settings, so only the merged ones have to agree.
 */
export function checkConflicts(settings: GenerationSettings): void {
  const { beamWidth = 1, n = 1, lengthPenalty = 1, temperature = 0, topK, endId, ignoreEos } = settings;
  if (settings.maxTokens === 0 && beamWidth > 1) throw invalidField("maxTokens", "must be at least 1 in a beam search");
  if (settings.promptLogprobs !== undefined && settings.promptEmbeddingTable) {
    throw new FieldError(
      "promptLogprobs",
      ({ field }) =>
        `${field("promptLogprobs")} scores tokens, and ${field("promptEmbeddingTable")} has none. Give one of them.`,
    );
  }
  if (endId !== undefined && ignoreEos) {
    throw new FieldError(
      "endId",
      ({ field }) => `${field("endId")} ends an answer, and ${field("ignoreEos")} says not to. Give one of them.`,
    );
  }
  if (beamWidth === 1) {
    if (lengthPenalty === 1) return;
    throw new FieldError(
      "lengthPenalty",
      ({ field }) => `${field("lengthPenalty")} only ranks beams. Set ${field("beamWidth")} above 1, or leave it out.`,
    );
  }
  if (n > beamWidth) {
    throw new FieldError(
      "n",
      ({ field }) => `${field("n")} is ${n}, but ${field("beamWidth")} is ${beamWidth}, and each choice is a beam.`,
    );
  }
  if (temperature >= MIN_TEMPERATURE && topK !== 1) {
    throw new FieldError(
      "temperature",
      ({ field }) => `A beam search does not sample. Set ${field("temperature")} to 0, or ${field("beamWidth")} to 1.`,
    );
  }
}

export function listStopStrings({ stop = [] }: GenerationSettings): string[] {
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
    temperature: temperature < MIN_TEMPERATURE ? 0 : Math.min(temperature, MAX_TEMPERATURE),
    minP: settings.minP ?? 0,
    topK: settings.topK ?? 0,
    topP: settings.topP ?? 1,
    logprobs: settings.logprobs,
  };
}
