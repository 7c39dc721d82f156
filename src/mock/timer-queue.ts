import TinyQueue from "tinyqueue";

export interface Task {
  dueMs: number;
  /**
   * Of the tasks that are due, first tokens run first, then the parsing of requests, then the rest. If parsing came
   * first, every first token of a burst would wait for the last request to be parsed.
   */
  kind?: "first-token" | "parse" | undefined;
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
  #firstTokens = createQueue();
  #parses = createQueue();
  #rest = createQueue();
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
    (task.kind === "first-token" ? this.#firstTokens : task.kind === "parse" ? this.#parses : this.#rest).push(task);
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
    this.#firstTokens = createQueue();
    this.#parses = createQueue();
    this.#rest = createQueue();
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
      const firstWaitMs = this.#nextRealMs(this.#firstTokens) - realMs;
      const parseWaitMs = this.#nextRealMs(this.#parses) - realMs;
      waitMs = Math.min(firstWaitMs, parseWaitMs, this.#nextRealMs(this.#rest) - realMs);
      if (waitMs > 0 || realMs > sliceEndMs) break;
      (firstWaitMs <= 0 ? this.#firstTokens : parseWaitMs <= 0 ? this.#parses : this.#rest).pop()?.run();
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
