import { type MessagePort, receiveMessageOnPort } from "node:worker_threads";
import { messageOf } from "../../errors.ts";
import type { Executor } from "../executor.ts";
import { overlappedTurn, plainTurn, type Turn } from "../scheduler/loops.ts";
import type { Outcome } from "../scheduler/request.ts";
import { Scheduler } from "../scheduler/scheduler.ts";
import type { Command, LoopMessage, LoopSetup } from "./messages.ts";
import { Reporter } from "./reporter.ts";
import { WatchedExecutor } from "./watched-executor.ts";

function zeroTimes() {
  return { activeMs: 0, deviceMs: 0, executorMs: 0, schedulingMs: 0 };
}

/** The engine thread's work: steps while any request is open, and sleeps on its port otherwise. */
export class StepLoop {
  readonly #port: MessagePort;
  readonly #executor: WatchedExecutor;
  readonly #turn: Turn;
  readonly #reporter: Reporter;
  readonly #scheduler: Scheduler;
  #times = zeroTimes();
  /** Where `activeMs` has been counted up to. */
  #activeSince = performance.now();

  constructor(port: MessagePort, executor: Executor, setup: LoopSetup) {
    this.#port = port;
    this.#executor = new WatchedExecutor(executor, setup.heartbeat);
    this.#turn = setup.overlap ? overlappedTurn : plainTurn;
    this.#reporter = new Reporter(setup.vocabulary);
    this.#scheduler = new Scheduler(setup.scheduling, this.#reporter);
  }

  listen(): void {
    this.#port.on("message", (commands: Command[]) => {
      try {
        this.#runUntilDrained(commands);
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
          if (this.#scheduler.idle) this.#reset();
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
    const { callMs, busyMs } = this.#executor;
    this.#turn(this.#scheduler, this.#executor);
    this.#sendReport();

    const ended = performance.now();
    const executorMs = this.#executor.callMs - callMs;
    this.#times.activeMs += ended - this.#activeSince;
    this.#times.deviceMs += this.#executor.busyMs - busyMs;
    this.#times.executorMs += executorMs;
    this.#times.schedulingMs += ended - began - executorMs;
    this.#activeSince = ended;
  }

  /** Reads the port directly between steps, rather than going round the event loop. */
  #runUntilDrained(first: Command[]): void {
    let commands: Command[] | undefined = first;
    while (commands || !this.#scheduler.drained) {
      if (this.#scheduler.drained) this.#activeSince = performance.now();
      if (!commands) this.step();
      else if (!this.obey(commands)) return;
      commands = receiveMessageOnPort(this.#port)?.message;
    }
  }

  #reset(): void {
    while (!this.#scheduler.drained) this.step();
    this.#scheduler.reset();
    this.#times = zeroTimes();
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
    else if (report) this.#send({ kind: "report", report, stats: this.#scheduler.stats() });
    this.#port.removeAllListeners("message");
    this.#port.close();
    this.#executor.close();
  }

  #sendReport(): void {
    const report = this.#reporter.takeReport();
    if (report) this.#send({ kind: "report", report, stats: this.#scheduler.stats() });
  }

  #send(message: LoopMessage): void {
    this.#port.postMessage(message);
  }
}
