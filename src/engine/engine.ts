import type { Worker } from "node:worker_threads";
import { InputError, messageOf } from "../errors.ts";
import { type ChoiceListener, gatherChoices } from "./choices.ts";
import { type RequestUpdate, ResultBuilder } from "./result.ts";
import { type Capacity, whyUnfit } from "./scheduler/capacity.ts";
import { ABORTED, choiceIds, type Outcome } from "./scheduler/request.ts";
import type { SchedulerStats } from "./scheduler/scheduler.ts";
import { type CheckedRequest, checkRequest, type PromptContext, type PromptOptions } from "./submission.ts";
import type { Tokenizer } from "./text/tokenizer.ts";
import type { EngineInfo, EngineStats, GenerationSettings, Prompt } from "./types.ts";
import { Watchdog } from "./watchdog.ts";
import type { Command, LoopMessage } from "./worker/messages.ts";
import { forEachToken, processTimeMs, type StepReport } from "./worker/step-report.ts";

type RequestListener = (update: RequestUpdate) => void;

type StartListener = (timeMs: number, choice: number) => void;

/** Why an engine takes no more work, and how that ends a request. */
export class EngineHalt extends Error {
  override readonly name = "EngineHalt";
  readonly outcome: Outcome;

  constructor(outcome: Outcome) {
    super(outcome.reason === "error" ? outcome.error : "The engine is closed.");
    this.outcome = outcome;
  }
}

/** The one way into a running model. */
export interface Engine {
  readonly info: EngineInfo;
  readonly tokenizer: Tokenizer | undefined;
  /** Fires when the engine fails or is closed. Its reason is an `EngineHalt`. */
  readonly halted: AbortSignal;
  /** It has shown no sign of life for half the time after which it is given up. */
  readonly overdue: boolean;
  /**
   * The listener gets exactly one update with a result, its last, whatever happens; a bad prompt's has the error.
   * It is never called from inside `submit` or the returned function, which cancels the request.
   */
  submit(prompt: Prompt, settings: GenerationSettings, listener: RequestListener): () => void;
  /** The first half of `submit`: checks and tokenizes. A prompt that could never run is refused with an `InputError`. */
  check(prompt: Prompt, settings: GenerationSettings, options?: PromptOptions): Promise<CheckedRequest>;
  /** The second half. Each answer has a result of its own. `onStart` hears when it left the queue, on the clock of `performance.now()`. */
  run(request: CheckedRequest, listener: ChoiceListener, onStart?: StartListener): () => void;
  /** As of the last step that started, advanced or ended a request. Unlike `stats`, it does not wait for a step. */
  readonly lastStats: SchedulerStats | undefined;
  /** Rejects once the engine has halted. */
  stats(): Promise<EngineStats>;
  /** Forgets cached prefixes and zeroes counters and peaks. Rejects while requests are open. */
  reset(): Promise<void>;
  /** Aborts what is open and frees the model. */
  close(): Promise<void>;
}

interface EngineParts extends Omit<PromptContext, "vocabSize" | "hiddenSize" | "longestText"> {
  /** Running a `StepLoop`. */
  worker: Worker;
  heartbeat: Int32Array;
  watchdogTickMs: number;
  info: EngineInfo;
  capacity: Capacity;
}

/** An answer that the worker has been told of. Only the worker ends it, for as long as the worker lives. */
interface OpenAnswer {
  choice: number;
  listener: ChoiceListener;
  onStart: StartListener | undefined;
  result: ResultBuilder;
}

/** Waits a turn of the event loop, so that an endless run of bad prompts cannot starve it. */
function endLater(listener: RequestListener, outcome: Outcome): void {
  setImmediate(() => listener(new ResultBuilder().finish(outcome)));
}

/** The calling thread's side of the engine. It relays, and ends requests itself only where the worker cannot. */
export class ThreadedEngine implements Engine {
  readonly info: EngineInfo;
  readonly tokenizer: Tokenizer | undefined;
  lastStats: SchedulerStats | undefined;
  readonly #context: PromptContext;
  readonly #capacity: Capacity;
  readonly #worker: Worker;
  readonly #watchdog: Watchdog;
  readonly #halt = new AbortController();
  readonly #open = new Map<number, OpenAnswer>();
  /** How to end each request that is being checked. */
  readonly #unchecked = new Set<(outcome: Outcome) => void>();
  readonly #questions: { resolve(stats: EngineStats): void; reject(error: unknown): void }[] = [];
  readonly #finished: Promise<void>;
  #markFinished = () => {};
  /** While `closing`, the worker still reports; once `gone`, it is no longer heard. */
  #state: "running" | "closing" | "gone" = "running";
  #outbox: Command[] = [];
  #lastId = 0;

  constructor({ worker, heartbeat, watchdogTickMs, info, capacity, tokenizer, eosTokenIds, dynamicRope }: EngineParts) {
    this.#capacity = capacity;
    this.info = info;
    this.tokenizer = tokenizer;
    const longestText = info.sessionLen * (tokenizer?.longestToken ?? 0);
    this.#context = {
      vocabSize: info.vocabSize,
      hiddenSize: info.hiddenSize,
      tokenizer,
      eosTokenIds,
      longestText,
      dynamicRope,
    };
    this.#worker = worker;
    this.#finished = new Promise((resolve) => {
      this.#markFinished = resolve;
    });
    this.#watchdog = new Watchdog(heartbeat, watchdogTickMs, (why) => {
      this.#abandon(`The engine stalled: ${why}.`);
      // A thread stuck in native code may never exit, so nothing waits for it.
      void worker.terminate();
      worker.unref();
      this.#markFinished();
    });
    worker.on("message", (message: LoopMessage) => this.#receive(message));
    worker.on("error", (error) => this.#abandon(`The engine's thread died: ${messageOf(error)}`));
    worker.on("exit", (code) => {
      this.#abandon(`The engine's thread exited with code ${code}.`);
      this.#markFinished();
    });
    this.#updateVigil();
  }

  get halted(): AbortSignal {
    return this.#halt.signal;
  }

  get overdue(): boolean {
    return this.#watchdog.overdue;
  }

  submit(prompt: Prompt, settings: GenerationSettings, listener: RequestListener): () => void {
    const endUnchecked = (outcome: Outcome) => {
      if (this.#unchecked.delete(endUnchecked)) endLater(listener, outcome);
    };
    let cancel = () => endUnchecked(ABORTED);
    this.#unchecked.add(endUnchecked);
    if (this.halted.aborted) {
      endUnchecked(this.#haltReason.outcome);
    } else {
      checkRequest(prompt, settings, this.#context).then(
        (request) => {
          if (this.#unchecked.delete(endUnchecked)) cancel = this.run(request, gatherChoices(request, listener));
        },
        (error) => endUnchecked({ reason: "error", error: messageOf(error) }),
      );
    }
    return () => cancel();
  }

  async check(prompt: Prompt, settings: GenerationSettings, options?: PromptOptions): Promise<CheckedRequest> {
    const request = await checkRequest(prompt, settings, this.#context, options);
    const unfit = whyUnfit(request, this.#capacity);
    if (unfit) throw new InputError(unfit);
    return request;
  }

  run(request: CheckedRequest, listener: ChoiceListener, onStart?: StartListener): () => void {
    const submission = { ...request, id: this.#lastId + 1 };
    const ids = choiceIds(submission);
    this.#lastId += ids.length;
    for (const [choice, id] of ids.entries()) {
      if (this.halted.aborted) {
        endLater((update) => listener(update, choice), this.#haltReason.outcome);
        continue;
      }
      const result = new ResultBuilder();
      result.begin(request.prompt.length, request.params.logprobs !== undefined);
      this.#open.set(id, { choice, listener, onStart, result });
    }
    this.#send({ kind: "submit", submission });
    return () => {
      for (const id of ids) if (this.#open.has(id)) this.#send({ kind: "cancel", id });
    };
  }

  stats(): Promise<EngineStats> {
    return this.#ask({ kind: "stats" });
  }

  async reset(): Promise<void> {
    const { running, waiting } = await this.#ask({ kind: "reset" });
    if (running + waiting > 0) throw new Error(`The engine cannot be reset with ${running + waiting} requests open.`);
  }

  close(): Promise<void> {
    if (this.#state === "running") {
      this.#send({ kind: "close" });
      this.#state = "closing";
      this.#halt.abort(new EngineHalt(ABORTED));
    }
    return this.#finished;
  }

  get #haltReason(): EngineHalt {
    return this.halted.reason;
  }

  #end(id: number, outcome: Outcome, text?: string, cachedTokens?: number): void {
    const answer = this.#open.get(id);
    this.#open.delete(id);
    answer?.listener(answer.result.finish(outcome, text, cachedTokens), answer.choice);
  }

  async #ask(command: Command): Promise<EngineStats> {
    this.halted.throwIfAborted();
    return new Promise((resolve, reject) => {
      this.#questions.push({ resolve, reject });
      this.#send(command);
    });
  }

  #send(command: Command): void {
    if (this.#state !== "running" || this.#outbox.push(command) > 1) return;
    setImmediate(() => {
      this.#worker.postMessage(this.#outbox);
      this.#outbox = [];
      this.#updateVigil();
    });
  }

  #receive(message: LoopMessage): void {
    if (this.#state === "gone") return;
    this.#watchdog.heardFrom();
    if (message.kind !== "failed") this.lastStats = message.stats;
    if (message.kind === "report") this.#deliver(message.report);
    else if (message.kind === "answer") this.#questions.shift()?.resolve(message.stats);
    else this.#abandon(message.error, message.report);
    this.#updateVigil();
  }

  #deliver(report: StepReport): void {
    const now = performance.now();
    for (const { id, timeMs } of report.starts) {
      const answer = this.#open.get(id);
      answer?.onStart?.(timeMs - processTimeMs() + now, answer.choice);
    }
    forEachToken(report, (id, tokenId, text, logprobs) => {
      const answer = this.#open.get(id);
      answer?.listener(answer.result.add(tokenId, text, logprobs, now), answer.choice);
    });
    for (const { id, outcome, text, cachedTokens } of report.endings) this.#end(id, outcome, text, cachedTokens);
  }

  /** The worker will say no more, so whatever it has not ended ends here: with `error`, unless the engine was closed first. */
  #abandon(error: string, lastReport?: StepReport): void {
    if (this.#state === "gone") return;
    this.#state = "gone";
    this.#watchdog.setWatching(false);
    // Until its exit, which frees the model.
    this.#worker.ref();
    this.#halt.abort(new EngineHalt({ reason: "error", error }));
    if (lastReport) this.#deliver(lastReport);
    for (const id of [...this.#open.keys()]) this.#end(id, this.#haltReason.outcome);
    for (const end of this.#unchecked) end(this.#haltReason.outcome);
    for (const question of this.#questions.splice(0)) question.reject(this.#haltReason);
  }

  /** The worker keeps the process alive, and is watched, exactly while it owes an answer. */
  #updateVigil(): void {
    if (this.#state === "gone") return;
    const owing = this.#state === "closing" || this.#open.size > 0 || this.#questions.length > 0;
    this.#watchdog.setWatching(owing);
    if (owing) this.#worker.ref();
    else this.#worker.unref();
  }
}
