import { decodeTokens } from "../../engine/text/detokenizer.ts";
import type { Result, StepLogprobs, Update } from "../../engine/types.ts";
import { type ApiError, type ApiErrorKind, HTTP_STATUS } from "../api-error.ts";
import { dataEvent, type EventFormat } from "../http/event-stream.ts";
import { LazyArray } from "../http/json-response.ts";
import type { Service } from "../service.ts";
import {
  chatLogprobs,
  completionLogprobs,
  createTokenNamer,
  echoLogprobs,
  type TokenNamer,
  vllmPromptLogprobs,
} from "./logprobs.ts";
import type { OpenAiRequest } from "./request.ts";

const DONE = "data: [DONE]\n\n";

export type Route = "chat" | "completion";

const NAMES = {
  chat: { id: "chatcmpl", full: "chat.completion", chunk: "chat.completion.chunk" },
  completion: { id: "cmpl", full: "text_completion", chunk: "text_completion" },
};

const ERROR_TYPES: Record<ApiErrorKind, string> = {
  invalid: "invalid_request_error",
  unauthorized: "authentication_error",
  "not-found": "not_found_error",
  "too-large": "invalid_request_error",
  overloaded: "rate_limit_error",
  cancelled: "invalid_request_error",
  failed: "server_error",
  unavailable: "server_error",
};

export function errorBody({ kind, message, field }: ApiError) {
  return { error: { message, type: ERROR_TYPES[kind], param: field ?? null, code: HTTP_STATUS[kind] } };
}

type TextChunk = (index: number, text: string) => string;

/** What one choice has sent so far. */
interface ChoiceProgress {
  outputTokens: number;
  cachedTokens: number;
  reasoningTokens?: number | undefined;
  toolCalls: number;
  offset: number;
}

/**
 * Formats one request's response, in full or as a stream. In a stream, the role comes with the first token and the
 * finish reason with the last, because load generators count every chunk that has a choice as a token.
 */
export class ResponseWriter implements EventFormat<Update[]> {
  /** Each prompt's tokens. The caller fills this in before the first update. */
  readonly prompts: Int32Array[] = [];
  /** The same, for each prompt's scores, if the request asks for them. */
  readonly promptLogprobs: (readonly StepLogprobs[])[] = [];
  readonly #route: Route;
  readonly #request: OpenAiRequest;
  readonly #service: Service;
  readonly #head: object;
  readonly #textChunk: TextChunk | undefined;
  readonly #name: TokenNamer;
  readonly #choicesPerPrompt: number;
  readonly #progress: ChoiceProgress[] = [];

  constructor(route: Route, request: OpenAiRequest, service: Service, requestId: string) {
    this.#route = route;
    this.#request = request;
    this.#service = service;
    const { id, full, chunk } = NAMES[route];
    const created = Math.floor(Date.now() / 1000);
    this.#head = { id: `${id}-${requestId}`, object: request.stream ? chunk : full, created, model: service.modelName };
    this.#textChunk = this.#createTextChunk();
    this.#name = createTokenNamer(service.tokenizer, request.tokensAsIds);
    this.#choicesPerPrompt = request.generation.choices ?? 1;
  }

  /** Gives a value for `jsonPayload`. Choices are built as they are sent, and the usage counts them afterwards. */
  fullResponse(results: Result[]): object {
    const choices = results.map((result) => () => this.#choice({ ...result, result }));
    const prompt_logprobs = this.#route === "chat" ? this.#vllmPromptLogprobs(0) : undefined;
    return {
      ...this.#head,
      choices,
      usage: () => this.#usage(),
      prompt_token_ids: this.#chatPromptIds(),
      prompt_logprobs,
    };
  }

  *events(updates: Update[]): Generator<string> {
    for (const update of updates) {
      const { index, text, logprobs, tokenIds, result } = update;
      const progress = this.#progress[index];
      if (progress && !result && !update.reasoning && !update.toolCalls && this.#textChunk) {
        progress.outputTokens += tokenIds.length;
        yield this.#textChunk(index, text);
        continue;
      }
      // The role gets its own chunk in two cases. OpenAI's SDK counts the log-probabilities of a first chunk twice. And
      // a role with no text looks like an announcement, which a client would not time as a token.
      if (this.#route === "chat" && !progress && (logprobs || update.toolCalls || (text === "" && !update.reasoning))) {
        yield* this.#event({ index, text: "", tokenIds: [] });
      }
      yield* this.#event(update);
    }
  }

  end(): string[] {
    if (this.#request.usage === "none") return [DONE];
    return [...dataEvent({ ...this.#head, choices: [], usage: this.#usage() }), DONE];
  }

  failure(apiError: ApiError): string[] {
    return [...dataEvent(errorBody(apiError)), DONE];
  }

  /**
   * Most chunks of most streams differ only in their index and text. Filling those into a string is several times
   * faster than `#event`, which must give the same bytes.
   */
  #createTextChunk(): TextChunk | undefined {
    const { stream, usage, returnTokenIds, generation } = this.#request;
    if (!stream || usage === "all" || returnTokenIds || generation.settings.logprobs !== undefined) return undefined;
    const start = `data: ${JSON.stringify(this.#head).slice(0, -1)},"choices":[{"index":`;
    const [open, close] = this.#route === "chat" ? [',"delta":{"content":', "}"] : [',"text":', ""];
    const end = `${close},"logprobs":null,"finish_reason":null}]${usage === "last" ? ',"usage":null' : ""}}\n\n`;
    return (index, text) => start + index + open + JSON.stringify(text) + end;
  }

  #event(update: Update): Iterable<string> {
    const prompt_token_ids = this.#progress.length === 0 ? this.#chatPromptIds() : undefined;
    const choices = [this.#choice(update)];
    const { usage: usageMode } = this.#request;
    const usage = usageMode === "all" ? this.#usage() : usageMode === "last" ? null : undefined;
    return dataEvent({ ...this.#head, choices, usage, prompt_token_ids });
  }

  #choice(update: Update): object {
    const { index, text, tokenIds, logprobs, result } = update;
    const { stream, returnTokenIds } = this.#request;
    const first = this.#progress[index] === undefined;
    const promptIndex = Math.floor(index / this.#choicesPerPrompt);
    const echo = first ? this.#echo(promptIndex) : "";
    this.#progress[index] ??= { outputTokens: 0, cachedTokens: 0, toolCalls: 0, offset: 0 };
    const progress = this.#progress[index];
    progress.outputTokens += tokenIds.length;
    progress.cachedTokens = result?.cachedTokens ?? 0;
    progress.reasoningTokens = result?.reasoningTokens;

    const finish_reason = result?.finishReason ?? null;
    const token_ids = returnTokenIds ? tokenIds : undefined;
    if (this.#route === "completion") {
      const echoed = logprobs && first ? this.#echoLogprobs(promptIndex, echo, progress) : [];
      const named = logprobs ? completionLogprobs([...echoed, ...logprobs], this.#name, progress) : null;
      const prompt_logprobs = this.#vllmPromptLogprobs(promptIndex);
      const prompt_token_ids = first ? this.#promptIds(promptIndex) : undefined;
      return { index, text: echo + text, logprobs: named, finish_reason, token_ids, prompt_token_ids, prompt_logprobs };
    }
    const message = { role: first ? "assistant" : undefined, ...this.#message(update, progress) };
    const named = logprobs ? chatLogprobs(logprobs, this.#name) : null;
    return stream
      ? { index, delta: message, logprobs: named, finish_reason, token_ids }
      : { index, message: { ...message, refusal: null }, logprobs: named, finish_reason, token_ids };
  }

  #message({ text, reasoning, toolCalls }: Update, progress: ChoiceProgress): object {
    return {
      content: text === "" && (toolCalls || (reasoning && this.#request.stream)) ? null : text,
      // vLLM's clients read the first name, and DeepSeek's and SGLang's the second.
      reasoning,
      reasoning_content: reasoning,
      tool_calls: this.#request.stream
        ? toolCalls?.map((call) => ({ index: progress.toolCalls++, ...call }))
        : toolCalls,
    };
  }

  #echo(promptIndex: number): string {
    if (!this.#request.echo) return "";
    const prompt = this.#request.generation.prompts[promptIndex];
    if (typeof prompt === "string") return prompt;
    const { tokenizer } = this.#service;
    return tokenizer ? decodeTokens(tokenizer, this.prompts[promptIndex] ?? []) : "";
  }

  #echoLogprobs(promptIndex: number, text: string, progress: ChoiceProgress) {
    const [prompt, scores] = [this.prompts[promptIndex], this.promptLogprobs[promptIndex]];
    if (!this.#request.echo || !prompt || !scores) return [];
    const { steps, offset } = echoLogprobs(prompt, scores, text, this.#name);
    progress.offset = offset;
    return steps;
  }

  #vllmPromptLogprobs(promptIndex: number): object | undefined {
    if (this.#request.promptLogprobs === undefined) return undefined;
    return vllmPromptLogprobs(this.promptLogprobs[promptIndex] ?? [], this.#name);
  }

  #promptIds(promptIndex: number): LazyArray<number> | undefined {
    return this.#request.returnTokenIds ? new LazyArray(this.prompts[promptIndex] ?? []) : undefined;
  }

  #chatPromptIds(): LazyArray<number> | undefined {
    return this.#route === "chat" ? this.#promptIds(0) : undefined;
  }

  /** A prompt counts once, however many choices it has. */
  #usage(): object {
    const prompt_tokens = this.prompts.reduce((sum, prompt) => sum + prompt.length, 0);
    let completion_tokens = 0;
    let cached_tokens = 0;
    let reasoning_tokens: number | undefined;
    this.#progress.forEach(({ outputTokens, cachedTokens, reasoningTokens }, index) => {
      completion_tokens += outputTokens;
      if (reasoningTokens !== undefined) reasoning_tokens = (reasoning_tokens ?? 0) + reasoningTokens;
      if (index % this.#choicesPerPrompt === 0) cached_tokens += cachedTokens;
    });
    const total_tokens = prompt_tokens + completion_tokens;
    return {
      prompt_tokens,
      completion_tokens,
      total_tokens,
      prompt_tokens_details: { cached_tokens },
      completion_tokens_details: reasoning_tokens === undefined ? undefined : { reasoning_tokens },
    };
  }
}
