// Shortest job first on one thread. A long job calls `checkpoint` as it goes, and there the thread reads new messages,
// runs much shorter jobs on top of it, and stops it if it was cancelled. So everything that calls `checkpoint` must be
// reentrant: no scratch state may be shared between calls.
import TinyQueue from "tinyqueue";

/** Reading the clock at every checkpoint would cost more than the work between two. */
const CHECKPOINTS_PER_CLOCK_READ = 64;
const POLL_INTERVAL_MS = 2;
/** A job's cost is counted in characters. Its running time is added at this rate, in case it is slow for its size. */
const CHARACTERS_PER_MS = 2000;
/** Jobs up to this cost take a few milliseconds, so they keep their order of arrival. */
const SHORT_JOB_COST = 16_384;
/** Preempted jobs wait on the call stack. */
const MAX_NESTING = 16;

export interface Job {
  id: number;
  /** An estimate, in characters. */
  cost: number;
  /** Must not throw. */
  run(): void;
}

export class CancelledError extends Error {}

let current: JobQueue | undefined;
let countdown = CHECKPOINTS_PER_CLOCK_READ;

/** Call it after every few microseconds of work. It throws a `CancelledError` if the running job was cancelled. */
export function checkpoint(): void {
  if (--countdown > 0) return;
  countdown = CHECKPOINTS_PER_CLOCK_READ;
  current?.preempt();
}

export class JobQueue {
  readonly #poll: () => void;
  readonly #waiting = new Map<number, Job>();
  /** A cancelled job stays in this queue, and is skipped when it comes up. */
  readonly #order = new TinyQueue<{ id: number; cost: number }>([], (a, b) => a.cost - b.cost || a.id - b.id);
  readonly #running: { job: Job; began: number; isCancelled: boolean }[] = [];
  #polledAt = 0;

  /** `poll` reads the messages that have arrived, and calls `add` and `cancel`. */
  constructor(poll: () => void) {
    this.#poll = poll;
  }

  add(job: Job): void {
    this.#waiting.set(job.id, job);
    this.#order.push({ id: job.id, cost: Math.max(job.cost, SHORT_JOB_COST) });
  }

  cancel(id: number): void {
    this.#waiting.delete(id);
    for (const running of this.#running) running.isCancelled ||= running.job.id === id;
  }

  /** Runs jobs until none is waiting. */
  drain(): void {
    current = this;
    this.#runShorterThan(Number.POSITIVE_INFINITY);
    current = undefined;
  }

  preempt(): void {
    const running = this.#running.at(-1);
    const now = performance.now();
    if (!running || now - this.#polledAt < POLL_INTERVAL_MS) return;
    const cost = running.job.cost + CHARACTERS_PER_MS * (now - running.began);
    this.#runShorterThan(this.#running.length < MAX_NESTING ? cost / 2 : 0);
    if (running.isCancelled) throw new CancelledError();
  }

  #runShorterThan(cost: number): void {
    for (;;) {
      this.#poll();
      this.#polledAt = performance.now();
      const next = this.#order.peek();
      if (!next || next.cost >= cost) return;
      this.#order.pop();
      const job = this.#waiting.get(next.id);
      if (!job) continue;
      this.#waiting.delete(job.id);
      this.#running.push({ job, began: this.#polledAt, isCancelled: false });
      job.run();
      this.#running.pop();
    }
  }
}
