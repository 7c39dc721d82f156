import { createHash, randomInt } from "node:crypto";
import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import { flatten, placeRows } from "./embedding-table.ts";
import type { DynamicRope } from "./models/types.ts";
import {
  checkCombination,
  checkSettings,
  checkTokenIds,
  NEEDS_TOKENIZER,
  stopStrings,
  toSamplingParams,
} from "./settings.ts";
import type { TemplateVariables } from "./text/protocol.ts";
import type { Tokenizer } from "./text/tokenizer.ts";
import type { ChatMessage, GenerationSettings, Prompt } from "./types.ts";
import { badWordTokens, biasByToken } from "./word-tokens.ts";
import type { Submission } from "./worker/messages.ts";

export interface PromptContext {
  vocabSize: number;
  hiddenSize: number;
  eosTokenIds: readonly number[];
  tokenizer: Tokenizer | undefined;
  /** No text longer than this can fit a session, however it is tokenized. */
  longestText: number;
  dynamicRope?: DynamicRope | undefined;
}

export type CheckedRequest = Omit<Submission, "id"> & { choices: number; padId: number | undefined };

/** What a server's clients may ask of a prompt, beyond the library's settings. */
export interface PromptOptions {
  /** For text. Default true. */
  addSpecialTokens?: boolean | undefined;
  templateVariables?: TemplateVariables | undefined;
  /** Requests share cached prefixes only if theirs are equal. */
  cacheSalt?: string | undefined;
}

interface Content {
  text?: unknown;
  tokenIds?: unknown;
  messages?: unknown;
}

const EMPTY = "The prompt is empty. Give it at least one token.";

/** Checks and tokenizes a prompt. Everything is read from the caller's objects before the first wait. */
export async function checkRequest(
  prompt: Prompt,
  callSettings: GenerationSettings,
  context: PromptContext,
  options: PromptOptions = {},
): Promise<CheckedRequest> {
  const { vocabSize, hiddenSize, tokenizer } = context;
  const { content, ownSettings } = splitPrompt(prompt);
  const limits = { vocabSize, hiddenSize, hasTokenizer: tokenizer !== undefined };
  const settings = checkSettings({ ...callSettings, ...ownSettings }, limits);
  checkCombination(settings);
  const { endId, ignoreEos, beamWidth: width = 1, lengthPenalty = 1, promptEmbeddingTable: table } = settings;
  const eosTokenIds = ignoreEos ? [] : endId === undefined ? context.eosTokenIds : [endId];
  const stop = stopStrings(settings);
  const request = {
    choices: settings.n ?? 1,
    padId: settings.padId,
    embeddings: table && flatten(table, hiddenSize),
    maxTokens: settings.maxTokens ?? Number.POSITIVE_INFINITY,
    minTokens: settings.minTokens ?? 0,
    stopTokenIds: [...new Set([...(settings.stopTokenIds ?? []), ...eosTokenIds])],
    listenerMayStop: stop.length > 0,
    beams: width > 1 ? { width, lengthPenalty } : undefined,
    seed: settings.seed ?? randomInt(2 ** 47),
    stop,
    continuesText: content.messages === undefined,
  };
  const rowCount = table?.length ?? 0;
  // Settings with text have been refused if there is no tokenizer.
  const [tokens, badWords, logitBias] = await Promise.all([
    encode(content, { ...context, vocabSize: vocabSize + rowCount }, options),
    settings.badWords && badWordTokens(settings.badWords, tokenizer as Tokenizer),
    (settings.logitBias || settings.biasWords) && biasByToken(settings, tokenizer as Tokenizer),
  ]);
  if (tokens.length === 0) throw new InputError(EMPTY);
  const placed = placeRows(tokens, rowCount, vocabSize);
  return {
    ...request,
    prompt: placed,
    badWords,
    params: toSamplingParams({ ...settings, logitBias }),
    prefixSalt: prefixSalt(placed.length, request.embeddings, context, options),
  };
}

/** Stands for all that must be equal, besides their tokens, for two prompts to share cached blocks. */
function prefixSalt(
  promptLength: number,
  embeddings: Float32Array | undefined,
  { dynamicRope }: PromptContext,
  { cacheSalt = "" }: PromptOptions,
): number {
  const rotatedFor = dynamicRope && promptLength > dynamicRope.from ? promptLength : 0;
  if (!rotatedFor && !cacheSalt && !embeddings) return 0;
  const hash = createHash("sha256").update(JSON.stringify([rotatedFor, cacheSalt]));
  return hash
    .update(embeddings ?? "")
    .digest()
    .readUIntLE(0, 6);
}

function splitPrompt(prompt: Prompt): { content: Content; ownSettings: object } {
  if (typeof prompt === "string") return { content: { text: prompt }, ownSettings: {} };
  const { text, tokenIds, messages, ...rest }: Content = prompt ?? {};
  if ([text, tokenIds, messages].filter((field) => field !== undefined).length !== 1) {
    throw new InputError(
      `A prompt is a string, or an object with exactly one of text, tokenIds and messages, not ${describeValue(prompt)}.`,
    );
  }
  // A field that is present but undefined must not hide the call's setting.
  const ownSettings = Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== undefined));
  return { content: { text, tokenIds, messages }, ownSettings };
}

async function encode(
  { text, tokenIds, messages }: Content,
  context: PromptContext,
  options: PromptOptions,
): Promise<Int32Array> {
  const { tokenizer, vocabSize } = context;
  if (tokenIds !== undefined) {
    if (!Array.isArray(tokenIds) && !(tokenIds instanceof Int32Array)) {
      throw new InputError(`tokenIds must be an array of token ids, not ${describeValue(tokenIds)}.`);
    }
    checkTokenIds("tokenIds", tokenIds, vocabSize);
    return Int32Array.from(tokenIds);
  }
  if (!tokenizer) throw new InputError(`A text prompt ${NEEDS_TOKENIZER}, or give tokenIds.`);
  if (messages !== undefined) {
    if (!Array.isArray(messages) || !messages.every(isChatMessage)) {
      throw new InputError(`messages must be an array of { role, content } strings, not ${describeValue(messages)}.`);
    }
    if (messages.length === 0) throw new InputError(EMPTY);
    refuseEndless(
      messages.reduce((sum, { role, content }) => sum + role.length + content.length, 0),
      context,
    );
    return tokenizer.encodeChat(messages, options.templateVariables);
  }
  if (typeof text !== "string") throw new InputError(`text must be a string, not ${describeValue(text)}.`);
  // Some tokenizers would turn it into a lone BOS.
  if (text === "") throw new InputError(EMPTY);
  refuseEndless(text.length, context);
  return tokenizer.encode(text, options);
}

/** Tokenizing such a text would hold up every other prompt, and could use up the tokenizer's memory. */
function refuseEndless(characters: number, { longestText }: PromptContext): void {
  if (characters <= longestText) return;
  throw new InputError(
    `A prompt of ${characters} characters cannot fit the session length. Shorten it, or raise sessionLen (--session-len).`,
  );
}

function isChatMessage(message: Partial<ChatMessage> | null | undefined): message is ChatMessage {
  return typeof message?.role === "string" && typeof message.content === "string";
}
