export interface Task {
  dueMs: number;
  run(): void;
}

/** Sockets are looked at no less often than this, so that a request's arrival is known to within it. */
const SLICE_MS = 0.1;
/** Node's timers count whole milliseconds, so the last stretch is covered in naps. */
const TIMER_ERROR_MS = 1.5;
const napCell = new Int32Array(new SharedArrayBuffer(4));

/** Runs tasks when they are due, on a clock that can be stopped. */
export class Timetable {
  /** A binary heap, earliest first. */
  readonly #tasks: Task[] = [];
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
    const tasks = this.#tasks;
    let at = tasks.length;
    while (at > 0) {
      const above = (at - 1) >> 1;
      const parent = tasks[above] as Task;
      if (parent.dueMs <= task.dueMs) break;
      tasks[at] = parent;
      at = above;
    }
    tasks[at] = task;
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
    this.#tasks.length = 0;
    clearTimeout(this.#timer);
  }

  readonly #wake = (): void => {
    this.#turn ??= setImmediate(this.#runTurn);
  };

  readonly #runTurn = (): void => {
    const heardSomething = this.#turnArrivalMs !== undefined;
    this.#turnArrivalMs = undefined;
    const sliceEndMs = performance.now() + SLICE_MS;
    let waitMs = 0;
    for (let next = this.#tasks[0]; next; next = this.#tasks[0]) {
      const realMs = performance.now();
      waitMs = Math.max(next.dueMs + this.#stoppedForMs, this.#resumesAtMs) - realMs;
      if (waitMs > 0 || realMs > sliceEndMs) break;
      this.#removeFirst();
      next.run();
    }
    this.#turn = undefined;
    if (this.#tasks.length === 0) return;
    if (waitMs > TIMER_ERROR_MS + 1) {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(this.#wake, waitMs - TIMER_ERROR_MS);
      return;
    }
    if (waitMs > SLICE_MS && !heardSomething) Atomics.wait(napCell, 0, 0, SLICE_MS / 2);
    this.#wake();
  };

  #removeFirst(): void {
    const tasks = this.#tasks;
    const last = tasks.pop() as Task;
    if (tasks.length === 0) return;
    let at = 0;
    for (let below = 1; below < tasks.length; below = 2 * at + 1) {
      if (below + 1 < tasks.length && (tasks[below + 1] as Task).dueMs < (tasks[below] as Task).dueMs) below++;
      const child = tasks[below] as Task;
      if (last.dueMs <= child.dueMs) break;
      tasks[at] = child;
      at = below;
    }
    tasks[at] = last;
  }
}
