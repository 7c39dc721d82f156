import { z } from "zod";
import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import type { SamplingRule } from "./executor.ts";
import type { GenerationSettings } from "./types.ts";

/** What settings and prompts are checked against. */
export interface ModelLimits {
  vocabSize: number;
  hasTokenizer: boolean;
}

export const NEEDS_TOKENIZER = "needs a tokenizer, and this model has none. Name one with tokenizer (--tokenizer)";

/** Below this, dividing by the temperature overflows; the likeliest token is all that could be drawn anyway. */
const LOWEST_TEMPERATURE = 1e-5;

const penalty = z.number("a number from -2 to 2").min(-2).max(2);
const STOP = "a string or an array of strings, none of them empty";
const stopString = z.string(STOP).min(1);
const TOKEN_IDS = "an array of token ids";
const BIASES = "an object from token ids to finite numbers";

const settingsSchema = z
  .strictObject({
    maxTokens: z.int("a whole number of at least 1").min(1),
    minTokens: z.int("a whole number of at least 0").min(0),
    temperature: z.number("a number of at least 0").min(0),
    topK: z.int("a whole number of at least 0, where 0 is off").min(0),
    topP: z.number("a number above 0 and at most 1").gt(0).max(1),
    minP: z.number("a number from 0 to 1").min(0).max(1),
    repetitionPenalty: z.number("a number above 0").gt(0),
    presencePenalty: penalty,
    frequencyPenalty: penalty,
    logitBias: z.record(z.string().regex(/^(0|-?[1-9]\d*)$/), z.number(BIASES), BIASES),
    seed: z.int("a whole number"),
    stop: z.union([stopString, z.array(stopString)], STOP),
    stopTokenIds: z.array(z.number(TOKEN_IDS), TOKEN_IDS),
    ignoreEos: z.boolean("true or false"),
    logprobs: z.int("a whole number from 0 to 20").min(0).max(20),
  } satisfies Record<keyof GenerationSettings, z.ZodType>)
  .partial();

export function checkTokenIds(field: string, tokenIds: Iterable<unknown>, vocabSize: number): void {
  for (const id of tokenIds) {
    if (typeof id === "number" && Number.isInteger(id) && id >= 0 && id < vocabSize) continue;
    throw new InputError(
      `${field} has the token id ${describeValue(id)}, which is outside the vocabulary: ids run from 0 to ${vocabSize - 1}.`,
    );
  }
}

/** Returns a copy, so that later changes to the caller's arrays change nothing. */
export function checkSettings(input: unknown, limits: ModelLimits): GenerationSettings {
  const parsed = settingsSchema.safeParse(input, { reportInput: true });
  const issue = parsed.error?.issues[0];
  if (issue?.code === "unrecognized_keys") {
    const known = Object.keys(settingsSchema.shape).join(", ");
    throw new InputError(`Unknown setting ${issue.keys.join(", ")}. The settings are ${known}.`);
  }
  if (issue) {
    const key = issue.path[0];
    const rule = key ? `${String(key)} must be ${issue.message}` : "The settings must be an object";
    throw new InputError(`${rule}, not ${describeValue(issue.input)}.`);
  }

  const settings = parsed.data as GenerationSettings;
  const { minTokens = 0, maxTokens = Number.POSITIVE_INFINITY } = settings;
  if (minTokens > maxTokens) throw new InputError(`minTokens (${minTokens}) is above maxTokens (${maxTokens}).`);
  checkTokenIds("stopTokenIds", settings.stopTokenIds ?? [], limits.vocabSize);
  checkTokenIds("logitBias", Object.keys(settings.logitBias ?? {}).map(Number), limits.vocabSize);
  if (stopStrings(settings).length > 0 && !limits.hasTokenizer) throw new InputError(`stop ${NEEDS_TOKENIZER}.`);
  return settings;
}

export function stopStrings({ stop = [] }: GenerationSettings): string[] {
  return typeof stop === "string" ? [stop] : stop;
}

const NO_BIAS = { tokenIds: new Int32Array(0), values: new Float32Array(0) };

export function samplingRule(settings: GenerationSettings, vocabSize: number): SamplingRule {
  const { logitBias, temperature = 0, topK = 0 } = settings;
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
    topK: topK < vocabSize ? topK : 0,
    topP: settings.topP ?? 1,
    logprobs: settings.logprobs,
  };
}
