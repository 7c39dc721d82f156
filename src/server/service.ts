import { setImmediate as nextTurn } from "node:timers/promises";
import type { ChatMessage, ChatSettings } from "../engine/chat/types.ts";
import type { Engine } from "../engine/engine.ts";
import type { EngineRequest } from "../engine/input-processor.ts";
import type { ImageLoader } from "../engine/media/types.ts";
import { onAbort } from "../engine/on-abort.ts";
import { OutputCollector } from "../engine/output-processor.ts";
import type { Tokenizer } from "../engine/text/tokenizer.ts";
import type { EngineInfo, Result, Update } from "../engine/types.ts";
import { InputError } from "../errors.ts";
import { ApiError, clientDisconnected, toApiError } from "./api-error.ts";
import { createKeyCheck, type KeyCheck } from "./api-keys.ts";
import { type Downloads, ImageFetcher, type MediaOptions } from "./image-fetcher.ts";
import { type Log, logRequest, type RequestSummary } from "./log.ts";
import { Metrics } from "./metrics.ts";
import type { Caller, GenerationRequest } from "./request.ts";
import { checkLimits, checkPromptLogprobs } from "./request-limits.ts";
import type { SamplingDefaults } from "./sampling-defaults.ts";
import { TimeSlice } from "./time-slice.ts";

export interface ServiceOptions extends MediaOptions {
  modelName: string;
  apiKeys: readonly string[];
  /** How many sequences may wait beyond a full batch. */
  maxQueue: number;
  samplingDefaults: SamplingDefaults;
  log: Log;
  logPrompts: boolean;
}

/** The prompts that are added in one turn of the event loop are copied to the engine's thread together. */
const PROMPTS_PER_TURN = 64;

/**
 * Each token is an update of its own until its reader, a slow client or this thread, is this far behind. Merging the
 * rest bounds the memory of a stream, and the work of one turn of the event loop.
 */
const MAX_UNMERGED_TOKENS = 16;

type Wanted = "updates" | "results";

/** An admitted API request, until the engine has finished all of its sequences. */
interface OpenRequest {
  readonly caller: Caller;
  readonly request: GenerationRequest;
  readonly wanted: Wanted;
  readonly output: OutputCollector<ApiError>;
  readonly arrivedMs: number;
  readonly results: Result[];
  readonly downloads: Downloads;
  firstTokenMs: number | undefined;
  unfinishedSequences: number;
  unwatchClient(): void;
}

/** A damaged image may show only when it is decoded. That is the client's error, and no failure of the engine. */
function abortOnBadImage(loader: ImageLoader, { output, request }: OpenRequest): ImageLoader {
  const onError = (error: unknown) => {
    if (error instanceof InputError) output.abort(toApiError(error, request.fieldNames));
    throw error;
  };
  return { ...loader, decode: (signal) => loader.decode(signal).catch(onError) };
}

/** What all protocols share on their way to the engine: API keys, admission control, cancellation, metrics and logs. */
export class Service {
  readonly modelName: string;
  readonly samplingDefaults: SamplingDefaults;
  readonly info: EngineInfo;
  readonly tokenizer: Tokenizer | undefined;
  readonly metrics: Metrics;
  /** Throws an `ApiError` for a missing or wrong key. `stream` and `complete` call it themselves. */
  readonly authorize: KeyCheck;
  readonly #engine: Engine;
  readonly #options: ServiceOptions;
  readonly #fetcher: ImageFetcher;
  readonly #open = new Set<OpenRequest>();
  readonly #recorded = new WeakSet<ApiError>();
  #openSequences = 0;
  #shutdownReason: string | undefined;
  #onIdle = () => {};

  constructor(engine: Engine, options: ServiceOptions, downloadBudgetBytes: number) {
    this.modelName = options.modelName;
    this.samplingDefaults = options.samplingDefaults;
    this.info = engine.info;
    this.tokenizer = engine.tokenizer;
    this.metrics = new Metrics(engine, options.modelName, () => this.#openSequences);
    this.authorize = createKeyCheck(options.apiKeys);
    this.#engine = engine;
    this.#options = options;
    this.#fetcher = new ImageFetcher(options, downloadBudgetBytes);
  }

  /** False once the engine is dead or stuck. */
  get live(): boolean {
    return !this.#engine.halted.aborted && !this.#engine.unresponsive;
  }

  /** Why the server admits no requests, or undefined if it is ready. A full queue still counts as ready. */
  get notReadyReason(): string | undefined {
    const { halted, unresponsive } = this.#engine;
    if (halted.aborted) return halted.reason.message;
    return unresponsive ? "The engine has stopped making progress." : this.#shutdownReason;
  }

  checkReady(): void {
    const { notReadyReason } = this;
    if (notReadyReason) throw new ApiError("unavailable", notReadyReason);
  }

  get openRequests(): number {
    return this.#open.size;
  }

  /**
   * Runs a request. Each item holds all output since the previous item, so the reader may wait for a slow client. Either
   * every sequence ends with `stop` or `length`, or the stream throws an `ApiError`. An invalid request throws before
   * the first item. Leaving the loop aborts the request.
   */
  stream(caller: Caller, request: GenerationRequest): AsyncGenerator<Update[], void> {
    return this.#run(caller, request, "updates");
  }

  /** Runs a request to its end. Gives the results by index, or throws an `ApiError`. */
  async complete(caller: Caller, request: GenerationRequest): Promise<Result[]> {
    const results: Result[] = [];
    for await (const updates of this.#run(caller, request, "results")) {
      for (const { index, result } of updates) results[index] = result as Result;
    }
    return results;
  }

  /** Gives the tokens that a chat's prompt would have, however many. */
  async tokenizeChat(
    messages: readonly ChatMessage[],
    settings: ChatSettings,
    signal: AbortSignal,
  ): Promise<Int32Array> {
    const { fetchImage, release } = this.#fetcher.open(signal);
    return this.#engine.tokenizeChat(messages, settings, { signal, fetchImage }).finally(release);
  }

  /** Logs and counts an error that a route sends. An error that this service threw has been counted already. */
  recordError(caller: RequestSummary["caller"], apiError: ApiError): void {
    if (!this.#recorded.has(apiError)) this.#record({ caller, apiError });
  }

  /** Stops admitting requests, and resolves once the open ones have left the engine. Call it once. */
  drain(): Promise<void> {
    this.#shutdownReason = "The server is shutting down.";
    return new Promise((resolve) => {
      this.#onIdle = resolve;
      if (this.#open.size === 0) resolve();
    });
  }

  /** Each client gets what has been generated for it so far, and then this error. */
  endOpenRequests(apiError: ApiError): void {
    for (const { output } of this.#open) output.abort(apiError);
  }

  async *#run(caller: Caller, request: GenerationRequest, wanted: Wanted): AsyncGenerator<Update[], void> {
    const open = this.#admit(caller, request, wanted);
    const { output } = open;
    void this.#submit(open);
    try {
      while (!output.empty || (open.unfinishedSequences > 0 && !output.abortReason)) {
        if (output.empty) await output.wait();
        // One item per turn of the event loop. A server that lags behind its engine then writes several tokens at once.
        await nextTurn();
        if (!output.empty) yield output.take();
      }
      if (!output.abortReason) return;
      this.#recorded.add(output.abortReason);
      throw output.abortReason;
    } finally {
      if (this.#open.has(open)) output.abort(clientDisconnected());
    }
  }

  #admit(caller: Caller, request: GenerationRequest, wanted: Wanted): OpenRequest {
    let sequences: number;
    try {
      sequences = this.#checkAdmission(caller, request);
    } catch (error) {
      const apiError = toApiError(error, request.fieldNames);
      this.#record({ caller, apiError, request });
      throw apiError;
    }
    const output = new OutputCollector<ApiError>(sequences * MAX_UNMERGED_TOKENS);
    const open: OpenRequest = {
      caller,
      request,
      wanted,
      output,
      arrivedMs: performance.now(),
      results: [],
      downloads: this.#fetcher.open(output.signal),
      firstTokenMs: undefined,
      unfinishedSequences: sequences,
      unwatchClient: onAbort(caller.signal, () => output.abort(clientDisconnected())),
    };
    this.#openSequences += sequences;
    this.#open.add(open);
    return open;
  }

  /** Checks all prompts before it runs any. It tokenizes one at a time, so that a long list does not delay other clients. */
  async #submit(open: OpenRequest): Promise<void> {
    const { prompts, settings, choices = 1, fieldNames, onPrompt } = open.request;
    // Each API key has its own prefix cache. A hit would otherwise show that another key had sent the same prompt.
    const cacheSalt = this.authorize(open.caller.authorization) + (open.request.promptOptions?.cacheSalt ?? "");
    // Without `fetchImage`, the engine would take a client's URL for the path of a file.
    const { fetchImage } = open.downloads;
    const promptOptions = { ...open.request.promptOptions, cacheSalt, fetchImage, signal: open.output.signal };
    const processed: EngineRequest[] = [];
    let promptTokens = 0;
    const slice = new TimeSlice();
    for (const prompt of prompts) {
      if (processed.length > 0) await slice.yieldIfSpent();
      try {
        const next = await this.#engine.processInput(prompt, { ...settings, n: choices }, promptOptions);
        promptTokens += next.prompt.length;
        checkPromptLogprobs(open.request, promptTokens);
        onPrompt?.(next);
        processed.push(next);
      } catch (error) {
        const { kind, message, field } = toApiError(error, fieldNames);
        const position = prompts.length > 1 ? `Prompt ${processed.length + 1}: ` : "";
        open.output.abort(new ApiError(kind, position + message, field));
      }
      if (open.output.abortReason) return this.#releaseSequences(open, open.unfinishedSequences);
    }
    for (const [position, request] of processed.entries()) {
      if (position > 0 && position % PROMPTS_PER_TURN === 0) await nextTurn();
      this.#addToEngine(open, request, position * choices);
    }
  }

  #addToEngine(open: OpenRequest, request: EngineRequest, firstIndex: number): void {
    const { output, arrivedMs } = open;
    const trackers = Array.from({ length: request.choices }, () =>
      this.metrics.trackSequence(arrivedMs, request.prompt.length),
    );
    const imageLoaders = request.imageLoaders?.map((loader) => abortOnBadImage(loader, open));
    this.#engine.addRequest(
      { ...request, imageLoaders },
      {
        signal: output.signal,
        onPromptLogprobs: (steps) => open.request.onPromptLogprobs?.(steps),
        onScheduled: (timeMs, choice) => trackers[choice]?.onScheduled(timeMs),
        onUpdate: (update, choice) => {
          const index = firstIndex + choice;
          const { result } = update;
          if (result?.finishReason === "error")
            output.abort(new ApiError("failed", result.error ?? "The engine failed."));
          if (result?.finishReason === "aborted") output.abort(new ApiError("unavailable", "The engine is closed."));
          if (!output.abortReason && (result || open.wanted === "updates")) output.put(index, update);
          if (result) {
            open.results[index] = { index, ...result };
            trackers[choice]?.onFinished(result);
            this.#releaseSequences(open, 1);
          } else {
            const now = performance.now();
            open.firstTokenMs ??= now;
            trackers[choice]?.onToken(now);
          }
        },
      },
    );
  }

  /** Frees their places in the queue. After the last sequence, logs the request, even if its client is still reading. */
  #releaseSequences(open: OpenRequest, count: number): void {
    this.#openSequences -= count;
    open.unfinishedSequences -= count;
    if (open.unfinishedSequences > 0) return;
    open.unwatchClient();
    open.downloads.release();
    const { caller, request, results, arrivedMs, firstTokenMs } = open;
    const apiError = open.output.abortReason;
    if (!apiError) this.metrics.recordCompletion(results);
    const ttftMs = firstTokenMs && firstTokenMs - arrivedMs;
    this.#record({ caller, apiError, request, results, ttftMs, totalMs: performance.now() - arrivedMs });
    this.#open.delete(open);
    if (this.#open.size === 0) this.#onIdle();
  }

  #checkAdmission(caller: Caller, request: GenerationRequest): number {
    this.authorize(caller.authorization);
    this.checkReady();
    const { maxQueue } = this.#options;
    const capacity = this.info.maxBatchSize + maxQueue;
    const sequences = checkLimits(request, capacity, this.info.sessionLen);
    if (this.#openSequences + sequences <= capacity) return sequences;
    throw new ApiError("overloaded", `The queue of ${maxQueue} is full. Try again, or raise the server's --max-queue.`);
  }

  #record(summary: RequestSummary): void {
    if (summary.apiError) {
      this.#recorded.add(summary.apiError);
      this.metrics.recordError(summary.apiError.kind);
    }
    logRequest(this.#options.log, this.#options.logPrompts, summary);
  }
}
