import { FieldError, invalidField } from "../engine/field-error.ts";
import { MAX_CHOICES, MAX_LOGPROBS } from "../engine/settings.ts";
import type { GenerationSettings } from "../engine/types.ts";
import { InputError } from "../errors.ts";
import { isObject } from "../json.ts";
import { checkSize } from "./api-error.ts";
import { LIMITS } from "./limits.ts";
import type { GenerationRequest } from "./request.ts";

function checkWords({ stop, stopTokenIds, badWords = [] }: GenerationSettings): void {
  const strings = Array.isArray(stop) ? stop : [stop];
  if (strings.length > LIMITS.stopStrings) {
    throw invalidField("stop", `has ${strings.length} strings, and the limit is ${LIMITS.stopStrings}`);
  }
  if (strings.some((text) => typeof text === "string" && text.length > LIMITS.stopStringLength)) {
    throw invalidField("stop", `has a string above the limit of ${LIMITS.stopStringLength} characters`);
  }
  if (Array.isArray(stopTokenIds) && stopTokenIds.length > LIMITS.stopTokenIds) {
    throw invalidField("stopTokenIds", `has ${stopTokenIds.length} ids, and the limit is ${LIMITS.stopTokenIds}`);
  }
  if (badWords.length > LIMITS.words) {
    throw invalidField("badWords", `has ${badWords.length} words, and the limit is ${LIMITS.words}`);
  }
  if (badWords.some(({ length }) => length > LIMITS.wordLength)) {
    throw invalidField("badWords", `has a word above the limit of ${LIMITS.wordLength} characters`);
  }
}

/** `lists` has one list of words per prompt. Call this before tokenizing them. */
export function checkWordTotal(field: string, lists: readonly (readonly { length: number }[] | undefined)[]): void {
  let characters = 0;
  for (const words of lists) for (const { length } of words ?? []) characters += length;
  checkSize(field, characters, "characters for all prompts together", LIMITS.copiedToPrompts);
}

function checkCopies({ prompts, settings: { badWords, logitBias } }: GenerationRequest): void {
  checkWordTotal("bad_words", Array(prompts.length).fill(badWords));
  const biases = isObject(logitBias) ? Object.keys(logitBias).length : 0;
  checkSize("logit_bias", prompts.length * biases, "entries for all prompts together", LIMITS.copiedToPrompts);
}

function checkLogprobs({ prompts, settings, choices = 1 }: GenerationRequest, sessionLen: number): void {
  if (settings.logprobs === undefined) return;
  const tokens = prompts.reduce((sum, prompt) => {
    const own = typeof prompt === "string" ? undefined : prompt.maxTokens;
    return sum + Math.min(own ?? settings.maxTokens ?? sessionLen, sessionLen);
  }, 0);
  const entries = tokens * choices * (Math.min(settings.logprobs, MAX_LOGPROBS) + 1);
  if (entries <= LIMITS.logprobs) return;
  throw new FieldError(
    "logprobs",
    ({ field }) =>
      `${field("logprobs")} could come to ${entries} values, and the limit is ${LIMITS.logprobs}. ` +
      `Lower ${field("maxTokens")}, or ask for fewer choices.`,
  );
}

/** `promptTokens` is known only once the prompts are tokenized. Every choice repeats its prompt's values. */
export function checkPromptLogprobs({ settings, choices = 1 }: GenerationRequest, promptTokens: number): void {
  if (settings.promptLogprobs === undefined) return;
  const entries = promptTokens * choices * (settings.promptLogprobs + 1);
  if (entries <= LIMITS.logprobs) return;
  throw invalidField(
    "promptLogprobs",
    `comes to more than the limit of ${LIMITS.logprobs} values. Lower it, or send fewer prompts`,
  );
}

/** Checks a request against the server's limits, and gives its number of sequences, which is at most `capacity`. */
export function checkLimits(request: GenerationRequest, capacity: number, sessionLen: number): number {
  const { prompts, settings, choices = 1 } = request;
  if (prompts.length === 0) throw new InputError("The request has no prompt. Give at least one.");
  if (!Number.isInteger(choices) || choices < 1 || choices > MAX_CHOICES) {
    throw invalidField("n", `must be a whole number from 1 to ${MAX_CHOICES}, not ${choices}`);
  }
  const sequences = prompts.length * choices;
  const limit = Math.min(LIMITS.sequences, capacity);
  if (sequences > limit) {
    throw new InputError(`The request asks for ${sequences} sequences, and the limit is ${limit}. Split it.`);
  }
  checkLogprobs(request, sessionLen);
  checkWords(settings);
  checkCopies(request);
  for (const prompt of prompts) {
    if (typeof prompt !== "object" || prompt === null) continue;
    checkWords(prompt);
    // Check the length here, because the engine would first validate each of possibly millions of ids.
    if ("tokenIds" in prompt && prompt.tokenIds.length > sessionLen) {
      const { length } = prompt.tokenIds;
      throw new FieldError(
        "tokenIds",
        ({ field, option }) =>
          `${field("tokenIds")} has ${length} tokens, and the context length is ${sessionLen}. ` +
          `Shorten it, or raise ${option("sessionLen")}.`,
      );
    }
  }
  return sequences;
}
