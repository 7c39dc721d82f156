import { type MessagePort, receiveMessageOnPort } from "node:worker_threads";
import { messageOf } from "../../errors.ts";
import { collectGarbageAfterImage } from "../../garbage.ts";
import type { Executor, Sample, Step } from "../executor.ts";
import { GrammarMatchers } from "../sampling/grammar-matcher.ts";
import type { EncoderModel } from "../scheduler/encoder-scheduler.ts";
import type { ImageDecoder } from "../scheduler/pixel-store.ts";
import type { Outcome } from "../scheduler/request.ts";
import { Scheduler } from "../scheduler/scheduler.ts";
import { DraftModel, type DraftModelConfig } from "../speculation/draft-model.ts";
import { NgramProposer } from "../speculation/ngram-proposer.ts";
import type { SpeculationConfig } from "../speculation/speculator.ts";
import { type Command, type LoopMessage, type LoopSetup, PULSE, STEP_TOKENS, type WorkerRequest } from "./messages.ts";
import { StepReporter } from "./step-report.ts";

/** One iteration of the engine's loop, which repeats until the scheduler is blocked. */
export type StepFunction = (scheduler: Scheduler, executor: Executor) => void;

/** Schedules a step, executes it, and postprocesses its samples. */
export const runStep: StepFunction = (scheduler, executor) => {
  const step = scheduler.schedule();
  if (!step) return;
  executor.submit(step);
  scheduler.postprocess(executor.collect());
};

/**
 * Waits for a step only once the next is queued behind it, so the device never waits for this thread. Postprocessing
 * computes the next step's bitmasks, while that step's forward pass runs.
 */
export const runOverlappedStep: StepFunction = (scheduler, executor) => {
  const step = scheduler.schedule();
  if (step) executor.submit(step);
  if (scheduler.stepsInFlight === (step ? 2 : 1)) scheduler.postprocess(executor.collect());
  if (step?.defersSampling) executor.sample();
};

/** Times an executor's calls, and tells the watchdog which step the thread is waiting for. */
class WatchedExecutor implements Executor {
  /** Time spent inside the executor. */
  callMs = 0;
  readonly #executor: Executor;
  readonly #heartbeat: Int32Array;
  readonly #uncollectedTokens: number[] = [];

  constructor(executor: Executor, heartbeat: Int32Array) {
    this.#executor = executor;
    this.#heartbeat = heartbeat;
  }

  get busyMs(): number {
    return this.#executor.busyMs;
  }

  submit(step: Step): void {
    // A step that only encodes must not look like no step at all.
    const tokens = step.chunks.reduce((sum, chunk) => sum + chunk.length, 0) || 1;
    this.#watch(tokens, () => this.#executor.submit(step));
    this.#uncollectedTokens.push(tokens);
  }

  sample(): void {
    this.#watch(this.#uncollectedTokens.at(-1) ?? 0, () => this.#executor.sample());
  }

  collect(): Sample[] {
    return this.#watch(this.#uncollectedTokens.shift() ?? 0, () => this.#executor.collect());
  }

  close(): void {
    this.#executor.close();
  }

  #watch<Result>(tokens: number, call: () => Result): Result {
    Atomics.store(this.#heartbeat, STEP_TOKENS, tokens);
    const began = performance.now();
    const result = call();
    this.callMs += performance.now() - began;
    Atomics.store(this.#heartbeat, STEP_TOKENS, 0);
    // Native code bumps the heartbeat after each layer, but a replayed CUDA graph does not.
    Atomics.add(this.#heartbeat, PULSE, 1);
    return result;
  }
}

/** Without a draft model, drafts come from n-grams. */
export interface Speculation extends SpeculationConfig {
  draftModel?: { executor: Executor; config: DraftModelConfig } | undefined;
}

function createTimes() {
  return { activeMs: 0, deviceMs: 0, executorMs: 0, schedulingMs: 0 };
}

/** The engine thread's busy loop. It runs steps while there is work, and otherwise sleeps on its port. */
export class StepLoop {
  readonly #port: MessagePort;
  readonly #executor: WatchedExecutor;
  /** With the draft model's, if there is one. */
  readonly #executors: WatchedExecutor[];
  readonly #runStep: StepFunction;
  readonly #reporter: StepReporter;
  readonly #scheduler: Scheduler;
  readonly #matchers = new GrammarMatchers();
  #times = createTimes();
  /** The time up to which `activeMs` has been counted. */
  #activeSince = performance.now();

  constructor(
    port: MessagePort,
    executor: Executor,
    setup: LoopSetup,
    encoderModel?: EncoderModel,
    speculation?: Speculation,
  ) {
    this.#port = port;
    this.#executor = new WatchedExecutor(executor, setup.heartbeat);
    this.#executors = [this.#executor];
    this.#runStep = setup.overlap ? runOverlappedStep : runStep;
    this.#reporter = new StepReporter(setup.vocabulary);
    // These go out at once, so that images are decoded while the step runs.
    const decoder: ImageDecoder = {
      decode: (job, id, image) => this.#send({ kind: "decode", job, id, image }),
      cancel: (job) => this.#send({ kind: "cancel-decode", job }),
    };
    const vision = encoderModel && { model: encoderModel, decoder };
    const drafts = speculation && this.#setUpDrafts(speculation, setup.heartbeat);
    this.#scheduler = new Scheduler(setup.scheduling, this.#reporter, vision, drafts);
  }

  listen(): void {
    this.#port.on("message", (commands: Command[]) => {
      try {
        this.#runUntilBlocked(commands);
      } catch (cause) {
        const error = `The engine failed: ${messageOf(cause)}`;
        this.#shutDown({ reason: "error", error });
      }
    });
  }

  /** Returns false once the loop is closed. */
  handleCommands(commands: readonly Command[]): boolean {
    for (const command of commands) {
      switch (command.kind) {
        case "add":
          this.#addRequest(command.request);
          break;
        case "abort":
          this.#scheduler.abort(command.id);
          break;
        case "pixels":
          this.#scheduler.addPixels(command.job, command.result);
          collectGarbageAfterImage();
          break;
        case "warm-up":
          this.#matchers.create(command.grammar, []).free();
          break;
        case "reset":
          if (this.#scheduler.idle) this.#reset();
          this.#sendStats();
          break;
        case "stats":
          this.#sendStats();
          break;
        case "close":
          this.#shutDown({ reason: "aborted" });
          return false;
      }
    }
    // Rejected and aborted requests are reported at once, without waiting for a step.
    this.#sendReport();
    return true;
  }

  step(): void {
    const began = performance.now();
    const [callMs, busyMs] = [this.#sum("callMs"), this.#sum("busyMs")];
    this.#runStep(this.#scheduler, this.#executor);
    this.#sendReport();

    const ended = performance.now();
    const executorMs = this.#sum("callMs") - callMs;
    this.#times.activeMs += ended - this.#activeSince;
    this.#times.deviceMs += this.#sum("busyMs") - busyMs;
    this.#times.executorMs += executorMs;
    this.#times.schedulingMs += ended - began - executorMs;
    this.#activeSince = ended;
  }

  #sum(time: "callMs" | "busyMs"): number {
    return this.#executors.reduce((sum, executor) => sum + executor[time], 0);
  }

  #setUpDrafts({ draftModel, ...config }: Speculation, heartbeat: Int32Array) {
    const now = () => performance.now();
    if (!draftModel) return { ...config, now, proposer: new NgramProposer() };
    const executor = new WatchedExecutor(draftModel.executor, heartbeat);
    this.#executors.push(executor);
    return { ...config, now, proposer: new DraftModel(executor, draftModel.config, now) };
  }

  #addRequest({ grammar, ...request }: WorkerRequest): void {
    this.#reporter.addRequest(request);
    const createConstraint = grammar && (() => this.#matchers.create(grammar, request.stopTokenIds));
    this.#scheduler.add({ ...request, createConstraint });
  }

  /** Polls the port between steps, which is faster than returning to the event loop. */
  #runUntilBlocked(first: Command[]): void {
    let commands: Command[] | undefined = first;
    while (commands || !this.#scheduler.blocked) {
      if (this.#scheduler.drained) this.#activeSince = performance.now();
      if (!commands) this.step();
      else if (!this.handleCommands(commands)) return;
      commands = receiveMessageOnPort(this.#port)?.message;
    }
  }

  #reset(): void {
    while (!this.#scheduler.drained) this.step();
    this.#scheduler.reset();
    this.#times = createTimes();
  }

  #sendStats(): void {
    this.#sendReport();
    this.#send({ kind: "stats", stats: { ...this.#scheduler.stats(), ...this.#times } });
  }

  #shutDown(outcome: Outcome): void {
    this.#scheduler.finishAll(outcome);
    // The failure and its report are one message, so the caller never sees failed requests from a healthy engine.
    const report = this.#reporter.takeReport();
    if (outcome.reason === "error") this.#send({ kind: "failed", error: outcome.error, report });
    else if (report) this.#send({ kind: "report", report, stats: this.#scheduler.stats() });
    this.#port.removeAllListeners("message");
    this.#port.close();
    for (const executor of this.#executors) executor.close();
  }

  #sendReport(): void {
    const report = this.#reporter.takeReport();
    if (report) this.#send({ kind: "report", report, stats: this.#scheduler.stats() });
  }

  #send(message: LoopMessage): void {
    this.#port.postMessage(message);
  }
}
