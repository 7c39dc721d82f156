import { MOST_CHOICES } from "../engine/settings.ts";
import type { CheckedRequest, PromptOptions } from "../engine/submission.ts";
import type { GenerationSettings, Prompt } from "../engine/types.ts";
import { InputError } from "../errors.ts";
import { LIMITS } from "./limits.ts";
import { Refusal, refusalOf } from "./refusal.ts";

/** Who asks, as the transport knows them. */
export interface Caller {
  /** For logs, such as `openai`. */
  protocol: string;
  id: string;
  /** The value of the `authorization` header or metadata. */
  authorization: string | undefined;
  /** Fires when the client has gone. Many requests may share one. */
  signal: AbortSignal;
}

export type FieldNames = Partial<Record<keyof GenerationSettings | "tokenIds" | "text", string>>;

export interface GenerationRequest {
  prompts: readonly Prompt[];
  /** The engine checks their types and ranges. */
  settings: GenerationSettings;
  /** Answers to each prompt; 1 by default. Answer `c` to prompt `p` has the index `p * choices + c`. */
  choices?: number;
  /** Hears of each prompt in turn, once it is tokenized and before any runs. It may lower `maxTokens`, or refuse. */
  onPrompt?(checked: CheckedRequest): void;
  /** What error messages call the engine's fields, where that is not their snake_case. */
  fieldNames?: FieldNames;
  promptOptions?: PromptOptions;
}

/** The one-word fields count only at the start, since they are ordinary words too. */
const ENGINE_FIELD =
  /^(?:n|stop|seed|temperature|logprobs|text)\b|\b(?:m(?:ax|in)Tokens|top[KP]|minP|[a-z]+Penalty|logitBias|stopTokenIds|ignoreEos|tokenIds|b(?:ad|ias)Words|(?:end|pad)Id|beamWidth|promptEmbeddingTable)\b/;
const ENGINE_OPTION = /\w+ \((--[\w-]+)\)/;
/** The client's own text, as `describeValue` quotes it. */
const QUOTED = /(?<!\w)(?:'(?:\\.|[^'\\])*'|"[^"]*"|`[^`]*`)/;
const RESTATED = new RegExp(`(${QUOTED.source})|${ENGINE_OPTION.source}|${ENGINE_FIELD.source}`, "g");

const snakeCase = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

/** Restates the engine's complaint in the words of the client's protocol. */
export function inClientTerms(error: unknown, names: FieldNames = {}): Refusal {
  if (!(error instanceof InputError)) return refusalOf(error);
  let first: string | undefined;
  const message = error.message.replace(RESTATED, (field, quoted?: string, flag?: string) => {
    if (quoted) return quoted;
    if (flag) return `the server's ${flag}`;
    const name = names[field as keyof FieldNames] ?? snakeCase(field);
    first ??= name;
    return name;
  });
  return new Refusal("invalid", message, first);
}

function checkWords({ stop, stopTokenIds, badWords = [], biasWords = {} }: GenerationSettings): void {
  const strings = Array.isArray(stop) ? stop : [stop];
  if (strings.length > LIMITS.stopStrings) {
    throw new InputError(`stop has ${strings.length} strings, and the limit is ${LIMITS.stopStrings}.`);
  }
  if (strings.some((text) => typeof text === "string" && text.length > LIMITS.stopStringLength)) {
    throw new InputError(`stop has a string above the limit of ${LIMITS.stopStringLength} characters.`);
  }
  if (Array.isArray(stopTokenIds) && stopTokenIds.length > LIMITS.stopTokenIds) {
    throw new InputError(`stopTokenIds has ${stopTokenIds.length} ids, and the limit is ${LIMITS.stopTokenIds}.`);
  }
  for (const [name, words] of Object.entries({ badWords, biasWords: Object.keys(biasWords) })) {
    if (words.length > LIMITS.words)
      throw new InputError(`${name} has ${words.length} words, and the limit is ${LIMITS.words}.`);
    if (words.some(({ length }) => length > LIMITS.wordLength)) {
      throw new InputError(`${name} has a word above the limit of ${LIMITS.wordLength} characters.`);
    }
  }
}

/** Gives the request's number of sequences, which may not pass `capacity`. */
export function checkLimits(
  { prompts, settings, choices = 1, fieldNames }: GenerationRequest,
  capacity: number,
  sessionLen: number,
): number {
  if (prompts.length === 0) throw new InputError("The request has no prompt. Give at least one.");
  if (!Number.isInteger(choices) || choices < 1 || choices > MOST_CHOICES) {
    const name = fieldNames?.n ?? "n";
    throw new Refusal("invalid", `${name} must be a whole number from 1 to ${MOST_CHOICES}, not ${choices}.`, name);
  }
  const sequences = prompts.length * choices;
  const limit = Math.min(LIMITS.sequences, capacity);
  if (sequences > limit) {
    throw new InputError(`The request asks for ${sequences} answers, and the limit is ${limit}. Split it.`);
  }
  const { logprobs, maxTokens = sessionLen } = settings;
  const entries =
    logprobs === undefined ? 0 : sequences * Math.min(maxTokens, sessionLen) * (Math.min(logprobs, 20) + 1);
  if (entries > LIMITS.logprobs) {
    throw new InputError(
      `logprobs could come to ${entries} values, and the limit is ${LIMITS.logprobs}. Lower maxTokens, or ask for fewer answers.`,
    );
  }
  checkWords(settings);
  for (const prompt of prompts) {
    if (typeof prompt !== "object" || prompt === null) continue;
    checkWords(prompt);
    // Before the engine looks at each of what may be millions of ids.
    if ("tokenIds" in prompt && prompt.tokenIds.length > sessionLen) {
      throw new InputError(
        `tokenIds has ${prompt.tokenIds.length} tokens, and the session length is ${sessionLen}. Shorten it, or raise sessionLen (--session-len).`,
      );
    }
  }
  return sequences;
}
