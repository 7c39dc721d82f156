import type { Executor, Sample, Step } from "../executor.ts";
import { PULSE, STEP_TOKENS } from "./messages.ts";

/** Times an executor's calls, and tells the watchdog which step the thread is waiting for. */
export class WatchedExecutor implements Executor {
  /** Spent inside `submit` and `collect`. */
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
    const tokens = step.chunks.reduce((sum, chunk) => sum + chunk.length, 0);
    this.#watch(tokens, () => this.#executor.submit(step));
    this.#uncollectedTokens.push(tokens);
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
    // A replayed graph has no pulse of its own.
    Atomics.add(this.#heartbeat, PULSE, 1);
    return result;
  }
}
