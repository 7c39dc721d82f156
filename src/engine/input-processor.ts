// From a caller's prompt to a request that the worker can run: read, check, tokenize, and fill in the defaults.
import { createHash, randomInt } from "node:crypto";
import { describeValue, InputError } from "../errors.ts";
import { invalidPart } from "./chat/messages.ts";
import type { ReplyFormat } from "./chat/reply-format.ts";
import type { ReplySpec } from "./chat/reply-parser.ts";
import { planReply } from "./chat/reply-plan.ts";
import { type ChatRequest, prepareChat, refuseChatSettings } from "./chat/request.ts";
import type { ChatSettings } from "./chat/types.ts";
import { FieldError, invalidField, type RequestField } from "./field-error.ts";
import {
  countImageTokens,
  type ImageConfig,
  ImageInputs,
  type ImageOptions,
  type PlannedImage,
} from "./media/image-inputs.ts";
import type { ImageLoader, PromptImage } from "./media/types.ts";
import type { DynamicRope } from "./models/graph.ts";
import { type Format, toFormat } from "./sampling/format.ts";
import type { CompiledGrammar } from "./sampling/grammar/compile.ts";
import { GrammarCompiler } from "./sampling/grammar-compiler.ts";
import {
  batchSlots,
  type Capacity,
  cacheOutputCapacity,
  contextOutputCapacity,
  maxSequenceTokens,
} from "./scheduler/capacity.ts";
import {
  checkConflicts,
  checkSettings,
  checkTokenIds,
  type EmbeddingTable,
  listStopStrings,
  type ModelLimits,
  toSamplingParams,
} from "./settings.ts";
import { TooManyTokensError } from "./text/backend.ts";
import { joinText } from "./text/chat-template.ts";
import type { Tokenizer } from "./text/tokenizer.ts";
import type { EngineInfo, GenerationSettings, Prompt } from "./types.ts";
import type { WorkerRequest } from "./worker/messages.ts";

/** A checked and tokenized request, with every default filled in. */
export type EngineRequest = Omit<WorkerRequest, "id" | "images"> & {
  choices: number;
  padId: number | undefined;
  /** Set if the reply may have reasoning or tool calls. */
  reply?: ReplySpec | undefined;
  /** Absent if the prompt has none. */
  images?: readonly PromptImage[] | undefined;
  /** One for each of `images`. They cannot be posted to the worker. */
  imageLoaders?: readonly ImageLoader[] | undefined;
};

/** How a prompt is processed. The library's callers can set only the signal. */
export interface PromptOptions extends ImageOptions {
  /** Tokenizing stops with an error past this many tokens. Default: the context length. */
  maxPromptTokens?: number | undefined;
  /** Applies to a text prompt. Default true. */
  addSpecialTokens?: boolean | undefined;
  /** Requests share cached prefixes only if their salts are equal. */
  cacheSalt?: string | undefined;
}

export interface InputConfig {
  info: EngineInfo;
  capacity: Capacity;
  tokenizer: Tokenizer | undefined;
  /** Given with a tokenizer. */
  replyFormat?: ReplyFormat | undefined;
  eosTokenIds: readonly number[];
  /** Banned in every request. */
  suppressedTokenIds?: readonly number[] | undefined;
  dynamicRope?: DynamicRope | undefined;
  /** Given for a vision model. */
  images?: ImageConfig | undefined;
}

/** A prompt's content, before its types are checked. */
interface Content {
  text?: unknown;
  tokenIds?: unknown;
  messages?: unknown;
}

interface TokenizedPrompt {
  tokens: Int32Array;
  images?: PlannedImage[];
}

const EMPTY_PROMPT = "The prompt is empty. Give it at least one token.";

export class InputProcessor {
  readonly limits: ModelLimits;
  readonly #config: InputConfig;
  readonly #grammars: GrammarCompiler | undefined;
  readonly #images: ImageInputs | undefined;

  constructor(config: InputConfig) {
    const { vocabSize, hiddenSize } = config.info;
    this.limits = { vocabSize, hiddenSize, hasTokenizer: config.tokenizer !== undefined };
    this.#config = config;
    this.#images = config.images && new ImageInputs(config.images);
    const { tokenizer } = config;
    const specialTokens = new Map([...(tokenizer?.specialTokens ?? [])].filter(([id]) => id < vocabSize));
    this.#grammars = tokenizer && new GrammarCompiler({ vocabulary: tokenizer.vocabulary, specialTokens, vocabSize });
  }

  close(): void {
    this.#grammars?.close();
    this.#images?.close();
  }

  /** Checks and tokenizes a prompt. The prompt's own settings override `callSettings`. */
  async process(prompt: Prompt, callSettings: GenerationSettings, options: PromptOptions = {}): Promise<EngineRequest> {
    const { vocabSize, hiddenSize } = this.limits;
    const { content, ownSettings } = splitPrompt(prompt);
    const settings = checkSettings({ ...callSettings, ...ownSettings }, this.limits);
    checkConflicts(settings);
    const { endId, ignoreEos, beamWidth: width = 1, lengthPenalty = 1, promptEmbeddingTable: table } = settings;
    const eosTokenIds = ignoreEos ? [] : endId === undefined ? this.#config.eosTokenIds : [endId];
    const stop = listStopStrings(settings);
    const chat = this.#prepareChat(content, settings);
    // Arrays are copied before the first await, because the caller may change them afterwards.
    const request = {
      choices: settings.n ?? 1,
      padId: settings.padId,
      embeddings: table && flattenTable(table, hiddenSize),
      maxTokens: settings.maxTokens ?? Number.POSITIVE_INFINITY,
      minTokens: settings.minTokens ?? 0,
      promptLogprobs: settings.promptLogprobs,
      stopTokenIds: [...new Set([...(settings.stopTokenIds ?? []), ...eosTokenIds])],
      hasStopStrings: stop.length > 0,
      beams: width > 1 ? { width, lengthPenalty } : undefined,
      seed: settings.seed ?? randomInt(2 ** 47),
      stop,
      continuesText: !chat || Boolean(chat.continued),
    };
    const rowCount = table?.length ?? 0;
    const banned = [...(settings.badWords ?? []), ...(this.#config.suppressedTokenIds ?? []).map((id) => [id])];
    const [{ tokens, images }, badWords, logitBias] = await Promise.all([
      this.#tokenize(content, chat, vocabSize + rowCount, options).catch(explainTooManyTokens),
      banned.length > 0 ? this.#tokenizeBadWords(banned, options) : undefined,
      (settings.logitBias || settings.biasWords) && this.#mergeBiases(settings, options),
    ]);
    if (tokens.length === 0) throw new InputError(EMPTY_PROMPT);
    if (content.tokenIds === undefined) this.#checkKnownTokens(chat ? "messages" : "text", tokens);
    const promptTokens = addEmbeddingTokens(tokens, rowCount, vocabSize);
    const answer = settings.responseFormat && toFormat(settings.responseFormat);
    const { reply, format = answer } = chat ? planReply(chat, tokens, this.#config.tokenizer as Tokenizer, answer) : {};
    const compile = (part: Format, name: RequestField) => this.#compileFormat(part, name, request, options);
    const grammar =
      format &&
      (await compile(format, chat?.tools.length ? "tools" : "responseFormat").catch(async (error) => {
        // One grammar has both the tools and the answer. If the answer fails alone, it is at fault.
        if (answer && chat?.tools.length) await compile(answer, "responseFormat");
        throw error;
      }));
    return {
      ...request,
      reply,
      isParsed: reply !== undefined,
      grammar,
      prompt: promptTokens,
      ...(images?.length && {
        images: this.#images?.place(images, promptTokens),
        imageLoaders: images.map(({ loader }) => loader),
      }),
      badWords,
      params: toSamplingParams({ ...settings, logitBias }),
      prefixSalt: this.#hashPrefixSalt(promptTokens.length, request.embeddings, options),
    };
  }

  /** Does only as much of `process` as gives a chat's tokens, and with no limit on their number. */
  async tokenizeChat(messages: unknown, settings: ChatSettings, options: PromptOptions): Promise<Int32Array> {
    const chat = this.#prepareChat({ messages }, checkSettings(settings, this.limits));
    const unlimited = { ...options, maxPromptTokens: Number.POSITIVE_INFINITY };
    return (await this.#tokenize({ messages }, chat, this.limits.vocabSize, unlimited)).tokens;
  }

  /** Gives the error for a request that could never finish, even with the whole engine to itself. */
  findCapacityError(request: EngineRequest): FieldError | undefined {
    const { capacity } = this.#config;
    const { prompt, minTokens, beams } = request;
    const slots = batchSlots(capacity);
    if (beams && beams.width > slots) {
      const limit = beams.width > capacity.maxBatchSize ? "maxBatchSize" : "numTokensPerIter";
      return new FieldError(
        undefined,
        ({ option }) =>
          `${beams.width} beams do not fit a step of ${slots} sequences. Use fewer, or raise ${option(limit)}.`,
      );
    }
    const minOutput = Math.max(1, minTokens);
    const fitsContext = minOutput <= contextOutputCapacity(request, capacity);
    if (fitsContext && minOutput <= cacheOutputCapacity(request, capacity)) return undefined;

    const output = `${beams ? `${beams.width} beams` : "an answer"}${minTokens > 1 ? ` of at least ${minTokens}` : ""}`;
    const cacheTokens = maxSequenceTokens(capacity);
    return new FieldError(undefined, ({ option }) => {
      const limit = fitsContext
        ? `the whole cache of ${cacheTokens} tokens. Shorten it, ${beams ? "use fewer beams, " : ""}` +
          `or raise ${option("cacheBlocks")} or ${option("cacheMaxEntryCount")}`
        : `the context length of ${capacity.sessionLen}. Shorten it, or raise ${option("sessionLen")}`;
      return `A prompt of ${prompt.length} tokens and ${output} do not fit ${limit}.`;
    });
  }

  /** Gives undefined for a prompt that is no chat, and for a model with no tokenizer, which `#tokenize` refuses. */
  #prepareChat({ messages }: Content, settings: GenerationSettings): ChatRequest | undefined {
    const { replyFormat } = this.#config;
    if (messages !== undefined) return replyFormat && prepareChat(messages, settings, replyFormat);
    refuseChatSettings(settings);
    return undefined;
  }

  /** `name` is the field that asked for the format. */
  async #compileFormat(
    format: Format,
    name: RequestField,
    { beams, continuesText }: Pick<EngineRequest, "beams" | "continuesText">,
    { signal }: PromptOptions,
  ): Promise<CompiledGrammar> {
    if (beams) {
      throw new FieldError(
        name,
        ({ field }) =>
          `${field(name)} cannot be enforced in a beam search. Leave it out, or set ${field("beamWidth")} to 1.`,
      );
    }
    try {
      // `checkSettings` has refused formats if there is no tokenizer.
      return await (this.#grammars as GrammarCompiler).compile(format, continuesText, signal);
    } catch (error) {
      throw error instanceof InputError ? invalidField(name, `is refused: ${error.message}`) : error;
    }
  }

  /** `idLimit` is the vocabulary's size plus the rows of the request's embedding table. */
  async #tokenize(
    { text, tokenIds, messages }: Content,
    chat: ChatRequest | undefined,
    idLimit: number,
    options: PromptOptions,
  ): Promise<TokenizedPrompt> {
    if (tokenIds !== undefined) {
      if (!Array.isArray(tokenIds) && !(tokenIds instanceof Int32Array)) {
        throw invalidField("tokenIds", `must be an array of token ids, not ${describeValue(tokenIds)}`);
      }
      checkTokenIds("tokenIds", tokenIds, idLimit);
      return { tokens: new Int32Array(tokenIds) };
    }
    const { tokenizer } = this.#config;
    if (!tokenizer) {
      throw new FieldError(
        messages === undefined ? "text" : "messages",
        ({ option }) =>
          `A text prompt needs a tokenizer, and this model has none. Name one with ${option("tokenizer")}, or give token ids.`,
      );
    }
    if (chat) return this.#encodeChat(chat, options);
    const limits = { maxTokens: options.maxPromptTokens ?? this.#config.info.sessionLen, signal: options.signal };
    if (typeof text !== "string") throw invalidField("text", `must be a string, not ${describeValue(text)}`);
    // Some tokenizers would turn an empty text into a lone BOS.
    if (text === "") throw new InputError(EMPTY_PROMPT);
    this.#checkTextLength(text.length, tokenizer, limits.maxTokens);
    return { tokens: await tokenizer.encode(text, { ...limits, addSpecialTokens: options.addSpecialTokens }) };
  }

  /** Gives a checked chat's tokens, with the placeholders of its images. */
  async #encodeChat(chat: ChatRequest, options: PromptOptions): Promise<TokenizedPrompt> {
    const tokenizer = this.#config.tokenizer as Tokenizer;
    const { maxPromptTokens: maxTokens = this.#config.info.sessionLen, signal } = options;
    if (chat.messages.length === 0) throw new InputError(EMPTY_PROMPT);
    const characters = chat.messages.reduce(
      (sum, { role, content }) => sum + role.length + joinText(content).length,
      0,
    );
    this.#checkTextLength(characters, tokenizer, maxTokens);
    const [first] = chat.images;
    if (!this.#images) {
      if (first) throw invalidPart(first.path, "is an image, and this model takes only text. Use a vision model");
      return { tokens: await tokenizer.encodeChat(chat.messages, chat.kwargs, { maxTokens, signal }) };
    }
    const images = await this.#images.plan(chat.images, options);
    checkImageTokens(countImageTokens(images), maxTokens);
    const texts = {
      placeholderId: this.#images.placeholderId,
      texts: images.map(({ plan }) => plan.text),
      marker: images[0]?.plan.marker,
    };
    const tokens = await tokenizer.encodeChat(chat.messages, chat.kwargs, { maxTokens, signal, images: texts });
    return { tokens, images };
  }

  /**
   * Refuses a text that could not fit the context length even if every token were the longest one. Tokenizing it would
   * delay every other prompt, and could exhaust the tokenizer's memory.
   */
  #checkTextLength(characters: number, { longestToken }: Tokenizer, maxTokens: number): void {
    if (characters <= maxTokens * longestToken) return;
    throw exceedsContext(`A prompt of ${characters} characters cannot fit the context length. Shorten it`);
  }

  /** A tokenizer may have special tokens past the model's vocabulary. */
  #checkKnownTokens(name: RequestField, tokens: Int32Array): void {
    const unknown = tokens.find((id) => id >= this.limits.vocabSize);
    if (unknown === undefined) return;
    const text = this.#config.tokenizer?.specialTokens.get(unknown);
    throw invalidField(name, `has the special token ${text}, which this model has no embedding for. Leave it out`);
  }

  async #tokenizeWord(setting: "badWords" | "biasWords", word: string, { signal }: PromptOptions): Promise<number[]> {
    // `checkSettings` has refused words if there is no tokenizer.
    const tokens = await (this.#config.tokenizer as Tokenizer).encode(word, { addSpecialTokens: false, signal });
    this.#checkKnownTokens(setting, tokens);
    if (tokens.length > 0) return [...tokens];
    throw invalidField(setting, `has ${describeValue(word)}, for which the tokenizer gives no token. Leave it out`);
  }

  /** A word tokenizes differently after a space than at the start of a line, so both forms are banned. */
  #tokenizeBadWords(
    badWords: NonNullable<GenerationSettings["badWords"]>,
    options: PromptOptions,
  ): Promise<number[][]> {
    const forms = badWords.flatMap((word) =>
      typeof word === "string" && /^\S/.test(word) ? [word, ` ${word}`] : [word],
    );
    return Promise.all(
      forms.map((word) => (typeof word === "string" ? this.#tokenizeWord("badWords", word, options) : [...word])),
    );
  }

  /** Gives `logitBias`, with the bias of each of `biasWords` added to all of that word's tokens. */
  async #mergeBiases(
    { logitBias, biasWords = {} }: GenerationSettings,
    options: PromptOptions,
  ): Promise<Record<number, number>> {
    const biases = { ...logitBias };
    const words = Object.entries(biasWords).map(async ([word, bias]) => ({
      tokens: await this.#tokenizeWord("biasWords", word, options),
      bias,
    }));
    for (const { tokens, bias } of await Promise.all(words)) {
      for (const token of tokens) biases[token] = (biases[token] ?? 0) + bias;
    }
    return biases;
  }

  /**
   * Hashes everything besides the tokens that two prompts must have in common to share cached blocks. That includes
   * the prompt's length once dynamic RoPE scaling applies, because the cached keys then depend on it.
   */
  #hashPrefixSalt(
    promptLength: number,
    embeddings: Float32Array | undefined,
    { cacheSalt = "" }: PromptOptions,
  ): number {
    const { dynamicRope } = this.#config;
    const ropeLength = dynamicRope && promptLength > dynamicRope.from ? promptLength : 0;
    if (!ropeLength && !cacheSalt && !embeddings) return 0;
    const hash = createHash("sha256").update(JSON.stringify([ropeLength, cacheSalt]));
    return hash
      .update(embeddings ?? "")
      .digest()
      .readUIntLE(0, 6);
  }
}

/** `problem` ends with one fix, and this adds the other. */
function exceedsContext(problem: string): FieldError {
  return new FieldError(undefined, ({ option }) => `${problem}, or raise ${option("sessionLen")}.`);
}

function checkImageTokens(count: number, maxTokens: number): void {
  if (count <= maxTokens) return;
  throw exceedsContext(
    `The prompt's images take ${count} tokens, and the context length is ${maxTokens}. Give fewer or smaller images`,
  );
}

/** The tokenizer stops at the context length, so the prompt's full token count is unknown. */
function explainTooManyTokens(error: unknown): never {
  if (!(error instanceof TooManyTokensError)) throw error;
  throw exceedsContext(`The prompt has more tokens than the context length of ${error.maxTokens}. Shorten it`);
}

function splitPrompt(prompt: Prompt): { content: Content; ownSettings: object } {
  if (typeof prompt === "string") return { content: { text: prompt }, ownSettings: {} };
  const { text, tokenIds, messages, ...rest }: Content = prompt ?? {};
  if ([text, tokenIds, messages].filter((field) => field !== undefined).length !== 1) {
    throw new InputError(
      `A prompt is a string, or an object with exactly one of text, tokenIds and messages, not ${describeValue(prompt)}.`,
    );
  }
  // A field that is present but undefined must not override the call's setting.
  const ownSettings = Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== undefined));
  return { content: { text, tokenIds, messages }, ownSettings };
}

function flattenTable(table: EmbeddingTable, hiddenSize: number): Float32Array {
  const values = new Float32Array(table.length * hiddenSize);
  for (const [index, row] of table.entries()) values.set(row, index * hiddenSize);
  return values;
}

/** The token `vocabSize + i` stands for row `i` of the embedding table. If a prompt has no such token, all rows go before it. */
function addEmbeddingTokens(tokens: Int32Array, rowCount: number, vocabSize: number): Int32Array {
  if (rowCount === 0 || tokens.some((token) => token >= vocabSize)) return tokens;
  const extended = new Int32Array(rowCount + tokens.length);
  for (let row = 0; row < rowCount; row++) extended[row] = vocabSize + row;
  extended.set(tokens, rowCount);
  return extended;
}
