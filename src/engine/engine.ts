import type { Worker } from "node:worker_threads";
import { describeValue, InputError, messageOf } from "../errors.ts";
import { collectGarbageAfterImage } from "../garbage.ts";
import { TokenReplyParser } from "./chat/reply-parser.ts";
import type { ChatMessage, ChatSettings } from "./chat/types.ts";
import { FieldError } from "./field-error.ts";
import { type EngineRequest, type InputConfig, InputProcessor, type PromptOptions } from "./input-processor.ts";
import type { ImageLoader } from "./media/types.ts";
import { onAbort } from "./on-abort.ts";
import { flagName } from "./options.ts";
import {
  type ChoiceListener,
  combineChoices,
  OutputCollector,
  type RequestUpdate,
  ResultBuilder,
} from "./output-processor.ts";
import { PromptReader, ReadAhead } from "./read-ahead.ts";
import type { CompiledGrammar } from "./sampling/grammar/compile.ts";
import type { DecodeResult } from "./scheduler/pixel-store.ts";
import { ABORTED, choiceIds, type Outcome } from "./scheduler/request.ts";
import type { SchedulerStats } from "./scheduler/scheduler.ts";
import { checkSettings } from "./settings.ts";
import type { Tokenizer } from "./text/tokenizer.ts";
import type {
  CallOptions,
  EngineInfo,
  EngineStats,
  GenerationSettings,
  Prompt,
  Prompts,
  ResponseFormat,
  Result,
  StepLogprobs,
  Update,
} from "./types.ts";
import { Watchdog } from "./watchdog.ts";
import type { Command, DecodeMessage, LoopMessage } from "./worker/messages.ts";
import { forEachPromptToken, forEachToken, processTimeMs, type StepReport } from "./worker/step-report.ts";

interface EngineConfig extends InputConfig {
  /** A thread that has loaded the model and runs the step loop. */
  worker: Worker;
  heartbeat: Int32Array;
  watchdogTickMs: number;
}

interface RequestHooks {
  /** Aborts the request. Its choices still get their results. */
  signal: AbortSignal;
  onUpdate: ChoiceListener;
  /** Called when a choice first leaves the waiting queue. The time is on the clock of `performance.now()`. */
  onScheduled?(timeMs: number, choice: number): void;
  /** Called at once if the prompt is to be scored. The list fills up, and is complete by any choice's first update. */
  onPromptLogprobs?(steps: readonly StepLogprobs[]): void;
}

/** A choice that has been sent to the worker. While the worker is alive, only the worker finishes it. */
interface OpenChoice {
  choice: number;
  hooks: RequestHooks;
  result: ResultBuilder;
  imageLoaders: readonly ImageLoader[];
  onFinished(): void;
}

/** Why an engine takes no more requests. `outcome` is how its unfinished requests end. */
class EngineHalt extends Error {
  override readonly name = "EngineHalt";
  readonly outcome: Outcome;

  constructor(outcome: Outcome) {
    super(outcome.reason === "error" ? outcome.error : "The engine is closed.");
    this.outcome = outcome;
  }
}

function listPixelBuffers(command: Command): ArrayBuffer[] {
  if (command.kind !== "pixels" || "error" in command.result) return [];
  return command.result.pieces.map(({ buffer }) => buffer as ArrayBuffer);
}

/**
 * The front door to a running model, for the library, the server and the harness. It lives on the caller's thread,
 * and a worker thread schedules and runs the requests.
 *
 * Every request goes through `processInput` and then `addRequest`. `generate` and `stream` do that for each prompt of
 * a call. The server calls the two itself, because it checks all prompts of an API request before it runs any.
 */
export class Engine {
  readonly info: EngineInfo;
  readonly tokenizer: Tokenizer | undefined;
  /** The scheduler's counters in the worker's latest message. Unlike `stats()`, reading them does not wait for a step. */
  lastStats: SchedulerStats | undefined;
  readonly #inputs: InputProcessor;
  readonly #worker: Worker;
  readonly #watchdog: Watchdog;
  readonly #halt = new AbortController();
  readonly #openChoices = new Map<number, OpenChoice>();
  readonly #decodeJobs = new Map<number, AbortController>();
  readonly #pendingStats: { resolve(stats: EngineStats): void; reject(error: unknown): void }[] = [];
  readonly #exited: Promise<void>;
  #markExited = () => {};
  /** While `closing`, the worker's messages are still handled. Once `dead`, they are ignored. */
  #state: "running" | "closing" | "dead" = "running";
  #unsentCommands: Command[] = [];
  #lastId = 0;

  constructor({ worker, heartbeat, watchdogTickMs, ...inputConfig }: EngineConfig) {
    this.info = inputConfig.info;
    this.tokenizer = inputConfig.tokenizer;
    this.#inputs = new InputProcessor(inputConfig);
    onAbort(this.halted, () => {
      for (const job of this.#decodeJobs.values()) job.abort();
      this.#inputs.close();
    });
    this.#worker = worker;
    this.#exited = new Promise((resolve) => {
      this.#markExited = resolve;
    });
    this.#watchdog = new Watchdog(heartbeat, watchdogTickMs, (why) => {
      this.#onWorkerLost(`The engine stalled: ${why}.`);
      // A thread stuck in native code may never exit, so nothing waits for it.
      void worker.terminate();
      worker.unref();
      this.#markExited();
    });
    worker.on("message", (message: LoopMessage) => this.#onMessage(message));
    worker.on("error", (error) => this.#onWorkerLost(`The engine's thread died: ${messageOf(error)}`));
    worker.on("exit", (code) => {
      this.#onWorkerLost(`The engine's thread exited with code ${code}.`);
      this.#markExited();
    });
    this.#updateKeepAlive();
  }

  /** Fires when the engine fails or is closed. Its reason is an `Error` that says which. */
  get halted(): AbortSignal {
    return this.#halt.signal;
  }

  /** True once the worker has made no progress for half of the watchdog's timeout. */
  get unresponsive(): boolean {
    return this.#watchdog.unresponsive;
  }

  /** Gives one result for each prompt, in order. A bad prompt fails alone, in its own result. */
  async generate(prompts: Prompts, options: CallOptions = {}): Promise<Result[]> {
    const results: Result[] = [];
    for await (const { index, result } of this.#startCall(prompts, options, "results"))
      results[index] = result as Result;
    return results;
  }

  /** Yields the updates of all prompts as they arrive. Leaving the loop aborts the unfinished prompts. */
  stream(prompts: Prompts, options: CallOptions = {}): AsyncIterable<Update> {
    return this.#startCall(prompts, options, "updates");
  }

  async countTokens(prompt: Prompt, options: CallOptions = {}): Promise<number> {
    const { signal, settings } = this.#checkCall(options);
    const request = await this.#inputs.process(prompt, settings, { signal, maxPromptTokens: Number.POSITIVE_INFINITY });
    return request.prompt.length;
  }

  /** Checks and tokenizes a prompt. Throws an `InputError` if it is invalid or could never fit. */
  async processInput(prompt: Prompt, settings: GenerationSettings, options?: PromptOptions): Promise<EngineRequest> {
    const request = await this.#inputs.process(prompt, settings, options);
    const error = this.#inputs.findCapacityError(request);
    if (error) throw error;
    return request;
  }

  /** Gives the tokens of a chat's prompt, however many. It compiles no grammar for the chat's tools. */
  tokenizeChat(messages: readonly ChatMessage[], settings: ChatSettings, options: PromptOptions): Promise<Int32Array> {
    return this.#inputs.tokenizeChat(messages, settings, options);
  }

  /** Compiles a format ahead of its requests, and throws if it is refused. The error is worded for a command line. */
  async checkFormat(responseFormat: ResponseFormat | undefined): Promise<void> {
    try {
      await this.#inputs.process({ tokenIds: [0] }, { responseFormat });
    } catch (error) {
      if (!(error instanceof FieldError)) throw error;
      throw new InputError(error.render({ field: () => "The output format", option: flagName }));
    }
  }

  /** Loads XGrammar on the threads that use it, so that the first request with a format does not wait for that. */
  async warmUpGrammars(): Promise<void> {
    if (!this.tokenizer) return;
    const { grammar } = await this.#inputs.process({ tokenIds: [0] }, { responseFormat: { type: "json_object" } });
    this.#send({ kind: "warm-up", grammar: grammar as CompiledGrammar });
  }

  /** Runs a request. Each choice gets exactly one result, whatever happens, and none of its updates comes before this returns. */
  addRequest({ reply, imageLoaders = [], ...request }: EngineRequest, hooks: RequestHooks): void {
    const newParser = () => reply && new TokenReplyParser(reply, this.tokenizer as Tokenizer, request.stopTokenIds);
    const newResult = () =>
      new ResultBuilder(request.prompt.length, request.params.logprobs !== undefined, newParser());
    const images = request.images?.map((image, index) => {
      const { pixelBytes, peakBytes } = imageLoaders[index] as ImageLoader;
      return { ...image, pixelBytes, peakBytes };
    });
    const workerRequest = { ...request, images, id: this.#lastId + 1 };
    const ids = choiceIds(workerRequest);
    this.#lastId += ids.length;

    const error = this.#inputs.findCapacityError(request)?.message;
    if (this.halted.aborted || error) {
      const outcome: Outcome = error ? { reason: "error", error } : this.#haltReason.outcome;
      for (const choice of ids.keys()) setImmediate(() => hooks.onUpdate(newResult().finish(outcome), choice));
      return;
    }
    let unfinished = ids.length;
    const onFinished = () => {
      if (--unfinished === 0) unwatch();
    };
    for (const [choice, id] of ids.entries())
      this.#openChoices.set(id, { choice, hooks, result: newResult(), imageLoaders, onFinished });
    if (request.promptLogprobs !== undefined) {
      const { result } = this.#openChoices.get(workerRequest.id) as OpenChoice;
      result.promptLogprobs = [];
      hooks.onPromptLogprobs?.(result.promptLogprobs);
    }
    this.#send({ kind: "add", request: workerRequest });
    const unwatch = onAbort(hooks.signal, () => {
      for (const id of ids) if (this.#openChoices.has(id)) this.#send({ kind: "abort", id });
    });
  }

  /** Rejects once the engine has halted. */
  stats(): Promise<EngineStats> {
    return this.#requestStats({ kind: "stats" });
  }

  /** Clears the caches, the counters and the peaks. Rejects while requests are open. */
  async reset(): Promise<void> {
    const { running, waiting } = await this.#requestStats({ kind: "reset" });
    if (running + waiting > 0) throw new Error(`The engine cannot be reset with ${running + waiting} requests open.`);
  }

  /** Aborts the open requests and frees the model. */
  close(): Promise<void> {
    if (this.#state === "running") {
      this.#send({ kind: "close" });
      this.#state = "closing";
      this.#halt.abort(new EngineHalt(ABORTED));
    }
    return this.#exited;
  }

  /** This is not a generator, so that bad settings throw from `stream` itself, before any iteration. */
  #startCall(prompts: Prompts, options: CallOptions, wanted: "updates" | "results"): AsyncIterable<Update> {
    const { signal, settings } = this.#checkCall(options);
    return this.#runCall(new PromptReader(prompts), settings, signal, wanted);
  }

  #checkCall(options: CallOptions): { signal: AbortSignal | undefined; settings: GenerationSettings } {
    this.halted.throwIfAborted();
    if (typeof options !== "object" || options === null) {
      throw new InputError(`The settings must be an object, not ${describeValue(options)}.`);
    }
    const { signal, ...settings } = options;
    if (signal !== undefined && !(signal instanceof AbortSignal)) {
      throw new InputError(`signal must be an AbortSignal, not ${describeValue(signal)}.`);
    }
    return { signal, settings: checkSettings(settings, this.#inputs.limits) };
  }

  /** Reads prompts only as fast as the caller takes their results, and yields the updates. */
  async *#runCall(
    prompts: PromptReader,
    settings: GenerationSettings,
    signal: AbortSignal | undefined,
    wanted: "updates" | "results",
  ): AsyncGenerator<Update> {
    const output = new OutputCollector<Outcome>();
    const readAhead = new ReadAhead(this.info);
    let lastAdded = Promise.resolve();
    let reading: "paused" | "active" | "done" = "paused";
    let failure: { error: unknown } | undefined;
    // After an abort an array is still read to its end, so that each of its prompts gets a result.
    const hasMorePrompts = () => reading !== "done" && !(output.abortReason && prompts.lazy);

    const addPrompt = (prompt: Prompt) => {
      const index = readAhead.onRead(prompt);
      lastAdded = this.#addPrompt(prompt, settings, output, lastAdded, (update) => {
        if (update.result || wanted === "updates") output.put(index, update);
        if (readAhead.onUpdate(index, update)) void readPrompts();
      }).then((request) => {
        readAhead.onProcessed(index, request);
        if (request?.images) collectGarbageAfterImage();
        void readPrompts();
      });
    };

    const readPrompts = async () => {
      if (reading !== "paused") return;
      reading = "active";
      try {
        while (hasMorePrompts() && !readAhead.isFull) {
          const next = await prompts.read();
          if (next.done) reading = "done";
          if (reading === "done") break;
          addPrompt(next.value);
        }
      } catch (error) {
        reading = "done";
        failure ??= { error };
        output.abort(ABORTED);
      }
      if (reading === "active") reading = "paused";
      output.wake();
    };

    const unwatchEngine = onAbort(this.halted, () => {
      const halt = this.#haltReason;
      // Unread lazy prompts get no result, so the call must throw or they would be lost silently.
      if (halt.outcome.reason === "error" && prompts.lazy && hasMorePrompts()) failure ??= { error: halt };
      output.abort(halt.outcome);
    });
    const unwatchSignal = signal && onAbort(signal, () => output.abort(ABORTED));
    try {
      void readPrompts();
      while (readAhead.hasOpenPrompts || hasMorePrompts()) {
        if (output.empty) await output.wait();
        for (const update of output.take()) {
          if (update.result) {
            readAhead.onResultTaken();
            void readPrompts();
          }
          yield update;
        }
      }
      if (failure) throw failure.error;
    } finally {
      reading = "done";
      unwatchEngine();
      unwatchSignal?.();
      if (readAhead.hasOpenPrompts) output.abort(ABORTED);
      await prompts.close();
    }
  }

  /**
   * Runs one prompt of a call. The listener gets exactly one result, which for a bad prompt holds the error.
   * It waits for `earlierAdded`, so that prompts start in the call's order although short ones are tokenized first.
   * Returns the request, if it was added.
   */
  async #addPrompt(
    prompt: Prompt,
    settings: GenerationSettings,
    { signal, abortReason }: OutputCollector<Outcome>,
    earlierAdded: Promise<void>,
    listener: (update: RequestUpdate) => void,
  ): Promise<EngineRequest | undefined> {
    if (abortReason) {
      listener(new ResultBuilder().finish(abortReason));
      return undefined;
    }
    // The result waits for the next turn of the event loop, which an endless run of bad prompts would otherwise starve.
    const finish = (outcome: Outcome) => setImmediate(() => listener(new ResultBuilder().finish(outcome)));
    // An abort does not wait for the tokenizer.
    const unwatch = onAbort(signal, () => finish(signal.reason));
    // `addRequest` checks the capacity, so that the result of a prompt that does not fit still has its token count.
    const [processed] = await Promise.allSettled([this.#inputs.process(prompt, settings, { signal }), earlierAdded]);
    if (signal.aborted) return undefined;
    unwatch();
    if (processed.status === "rejected") {
      finish({ reason: "error", error: messageOf(processed.reason) });
      return undefined;
    }
    this.addRequest(processed.value, { signal, onUpdate: combineChoices(processed.value, listener) });
    return processed.value;
  }

  get #haltReason(): EngineHalt {
    return this.halted.reason;
  }

  async #requestStats(command: Command): Promise<EngineStats> {
    this.halted.throwIfAborted();
    return new Promise((resolve, reject) => {
      this.#pendingStats.push({ resolve, reject });
      this.#send(command);
    });
  }

  /** The commands of one turn of the event loop travel in one message, so that a burst of requests starts as one batch. */
  #send(command: Command): void {
    if (this.#state !== "running" || this.#unsentCommands.push(command) > 1) return;
    setImmediate(() => {
      this.#worker.postMessage(this.#unsentCommands, this.#unsentCommands.flatMap(listPixelBuffers));
      this.#unsentCommands = [];
      this.#updateKeepAlive();
    });
  }

  #onMessage(message: LoopMessage): void {
    if (this.#state === "dead") return;
    this.#watchdog.noteProgress();
    if ("stats" in message) this.lastStats = message.stats;
    if (message.kind === "report") this.#processOutputs(message.report);
    else if (message.kind === "failed") this.#onWorkerLost(message.error, message.report);
    else if (message.kind === "stats") this.#pendingStats.shift()?.resolve(message.stats);
    else if (message.kind === "decode") void this.#decodeImage(message);
    else this.#decodeJobs.get(message.job)?.abort();
    this.#updateKeepAlive();
  }

  async #decodeImage({ job, id, image }: Extract<DecodeMessage, { kind: "decode" }>): Promise<void> {
    if (this.halted.aborted) return;
    const loader = this.#openChoices.get(id)?.imageLoaders[image] as ImageLoader;
    const controller = new AbortController();
    this.#decodeJobs.set(job, controller);
    this.#watchdog.isDecoding = true;
    const result: DecodeResult = await loader.decode(controller.signal).then(
      (pieces) => ({ pieces }),
      (error) => ({ error: messageOf(error) }),
    );
    this.#decodeJobs.delete(job);
    this.#watchdog.isDecoding = this.#decodeJobs.size > 0;
    this.#send({ kind: "pixels", job, result });
  }

  #processOutputs(report: StepReport): void {
    const now = performance.now();
    for (const { id, timeMs } of report.scheduled) {
      const open = this.#openChoices.get(id);
      open?.hooks.onScheduled?.(timeMs - processTimeMs() + now, open.choice);
    }
    forEachPromptToken(report, (id, step) => this.#openChoices.get(id)?.result.promptLogprobs?.push(step));
    forEachToken(report, (id, tokenId, text, logprobs) => {
      const open = this.#openChoices.get(id);
      open?.hooks.onUpdate(open.result.add(tokenId, text, logprobs, now), open.choice);
    });
    for (const { id, outcome, text, cachedTokens } of report.finished)
      this.#finishChoice(id, outcome, text, cachedTokens);
  }

  #finishChoice(id: number, outcome: Outcome, text?: string, cachedTokens?: number): void {
    const open = this.#openChoices.get(id);
    if (!open) return;
    this.#openChoices.delete(id);
    open.onFinished();
    open.hooks.onUpdate(open.result.finish(outcome, text, cachedTokens), open.choice);
  }

  /** Finishes whatever the worker left open: with `error`, or as aborted if the engine was closed first. */
  #onWorkerLost(error: string, lastReport?: StepReport): void {
    if (this.#state === "dead") return;
    this.#state = "dead";
    this.#watchdog.setWatching(false);
    // Keep the process alive until the worker has freed the model and exited.
    this.#worker.ref();
    this.#halt.abort(new EngineHalt({ reason: "error", error }));
    if (lastReport) this.#processOutputs(lastReport);
    for (const id of [...this.#openChoices.keys()]) this.#finishChoice(id, this.#haltReason.outcome);
    for (const { reject } of this.#pendingStats.splice(0)) reject(this.#haltReason);
  }

  /** The worker keeps the process alive, and the watchdog runs, only while a message from the worker is expected. */
  #updateKeepAlive(): void {
    if (this.#state === "dead") return;
    const busy = this.#state === "closing" || this.#openChoices.size > 0 || this.#pendingStats.length > 0;
    this.#watchdog.setWatching(busy);
    if (busy) this.#worker.ref();
    else this.#worker.unref();
  }
}
