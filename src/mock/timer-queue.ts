import TinyQueue from "tinyqueue";

export interface Task {
  dueMs: number;
  /** The task leads to a first token, so it runs before other tasks that are due. */
  urgent: boolean;
  run(): void;
}

const createQueue = () => new TinyQueue<Task>([], (a, b) => a.dueMs - b.dueMs);

/** Sockets are looked at no less often than this, so that a request's arrival is known to within it. */
const SLICE_MS = 0.1;
/** Node's timers count whole milliseconds, so the last stretch is covered in naps. */
const TIMER_ERROR_MS = 1.5;
const napCell = new Int32Array(new SharedArrayBuffer(4));

/** Runs tasks when they are due, on a clock that can be stopped. */
export class TimerQueue {
  #urgent = createQueue();
  #ordinary = createQueue();
  #stoppedForMs = 0;
  #resumesAtMs = 0;
  #timer: NodeJS.Timeout | undefined;
  #turn: NodeJS.Immediate | undefined;
  #turnArrivalMs: number | undefined;

  now(): number {
    return Math.max(performance.now(), this.#resumesAtMs) - this.#stoppedForMs;
  }

  /** When the bytes being read had arrived: sockets found ready together were all ready when the first was read. */
  arrival(): number {
    this.#wake();
    this.#turnArrivalMs ??= this.now();
    return this.#turnArrivalMs;
  }

  add(task: Task): void {
    (task.urgent ? this.#urgent : this.#ordinary).push(task);
    this.#wake();
  }

  /** Everything due from now on happens `ms` later. */
  stopFor(ms: number): void {
    const realMs = performance.now();
    if (realMs < this.#resumesAtMs) return;
    this.#resumesAtMs = realMs + ms;
    this.#stoppedForMs += ms;
  }

  clear(): void {
    this.#urgent = createQueue();
    this.#ordinary = createQueue();
    clearTimeout(this.#timer);
  }

  #nextRealMs(queue: TinyQueue<Task>): number {
    const nextDueMs = queue.peek()?.dueMs ?? Number.POSITIVE_INFINITY;
    return Math.max(nextDueMs + this.#stoppedForMs, this.#resumesAtMs);
  }

  readonly #wake = (): void => {
    this.#turn ??= setImmediate(this.#runTurn);
  };

  readonly #runTurn = (): void => {
    const heardSomething = this.#turnArrivalMs !== undefined;
    this.#turnArrivalMs = undefined;
    const sliceEndMs = performance.now() + SLICE_MS;
    let waitMs: number;
    for (;;) {
      const realMs = performance.now();
      const urgentWaitMs = this.#nextRealMs(this.#urgent) - realMs;
      waitMs = Math.min(urgentWaitMs, this.#nextRealMs(this.#ordinary) - realMs);
      if (waitMs > 0 || realMs > sliceEndMs) break;
      (urgentWaitMs <= 0 ? this.#urgent : this.#ordinary).pop()?.run();
    }
    this.#turn = undefined;
    if (waitMs === Number.POSITIVE_INFINITY) return;
    if (waitMs > TIMER_ERROR_MS + 1) {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(this.#wake, waitMs - TIMER_ERROR_MS);
      return;
    }
    if (waitMs > SLICE_MS && !heardSomething) Atomics.wait(napCell, 0, 0, SLICE_MS / 2);
    this.#wake();
  };
}
