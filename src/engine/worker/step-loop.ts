import { type MessagePort, receiveMessageOnPort } from "node:worker_threads";
import { messageOf } from "../../errors.ts";
import type { Executor } from "../executor.ts";
import type { Outcome } from "../scheduler/request.ts";
import { Scheduler } from "../scheduler/scheduler.ts";
import { type Command, type LoopMessage, type LoopSetup, PULSE, STEP_TOKENS } from "./messages.ts";
import { Reporter } from "./reporter.ts";

/** The engine thread's work: steps while any request is open, and sleeps on its port otherwise. */
export class StepLoop {
  readonly #port: MessagePort;
  readonly #executor: Executor;
  readonly #heartbeat: Int32Array;
  readonly #reporter: Reporter;
  readonly #scheduler: Scheduler;
  #times = { executorMs: 0, schedulingMs: 0 };

  constructor(port: MessagePort, executor: Executor, setup: LoopSetup) {
    this.#port = port;
    this.#executor = executor;
    this.#heartbeat = setup.heartbeat;
    this.#reporter = new Reporter(setup.vocabulary);
    this.#scheduler = new Scheduler(setup.scheduling, this.#reporter);
  }

  listen(): void {
    this.#port.on("message", (commands: Command[]) => {
      try {
        this.#runUntilIdle(commands);
      } catch (cause) {
        const error = `The engine failed: ${messageOf(cause)}`;
        this.#shutDown({ reason: "error", error });
      }
    });
  }

  /** Returns false once the loop is closed. */
  obey(commands: readonly Command[]): boolean {
    for (const command of commands) {
      switch (command.kind) {
        case "submit":
          this.#reporter.open(command.submission);
          this.#scheduler.add(command.submission);
          break;
        case "cancel":
          this.#scheduler.cancel(command.id);
          break;
        case "reset":
          if (this.#scheduler.idle) {
            this.#scheduler.reset();
            this.#times = { executorMs: 0, schedulingMs: 0 };
          }
          this.#answer();
          break;
        case "stats":
          this.#answer();
          break;
        case "close":
          this.#shutDown({ reason: "aborted" });
          return false;
      }
    }
    // Refusals and cancellations need not wait for a step.
    this.#sendReport();
    return true;
  }

  step(): void {
    const began = performance.now();
    const step = this.#scheduler.schedule();
    const tokens = step.chunks.reduce((sum, chunk) => sum + chunk.length, 0);
    Atomics.store(this.#heartbeat, STEP_TOKENS, tokens);

    const submitted = performance.now();
    this.#executor.submit(step);
    const samples = this.#executor.collect();
    const executorMs = performance.now() - submitted;

    Atomics.store(this.#heartbeat, STEP_TOKENS, 0);
    Atomics.add(this.#heartbeat, PULSE, 1);
    this.#scheduler.postprocess(samples);
    this.#sendReport();
    this.#times.executorMs += executorMs;
    this.#times.schedulingMs += performance.now() - began - executorMs;
  }

  /** Reads the port directly between steps, rather than going round the event loop. */
  #runUntilIdle(first: Command[]): void {
    let commands: Command[] | undefined = first;
    while (commands || !this.#scheduler.idle) {
      if (!commands) this.step();
      else if (!this.obey(commands)) return;
      commands = receiveMessageOnPort(this.#port)?.message;
    }
  }

  #answer(): void {
    this.#sendReport();
    this.#send({ kind: "answer", stats: { ...this.#scheduler.stats(), ...this.#times } });
  }

  #shutDown(outcome: Outcome): void {
    this.#scheduler.endAll(outcome);
    // One message, so that the caller never sees a failed request from an engine that still seems well.
    const report = this.#reporter.takeReport();
    if (outcome.reason === "error") this.#send({ kind: "failed", error: outcome.error, report });
    else if (report) this.#send({ kind: "report", report });
    this.#port.removeAllListeners("message");
    this.#port.close();
    this.#executor.close();
  }

  #sendReport(): void {
    const report = this.#reporter.takeReport();
    if (report) this.#send({ kind: "report", report });
  }

  #send(message: LoopMessage): void {
    this.#port.postMessage(message);
  }
}
