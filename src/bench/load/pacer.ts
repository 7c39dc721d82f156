interface Entry {
  atMs: number;
  exact: boolean;
  act(cancelled: boolean): void;
}

const LONGEST_TIMER_MS = 2 ** 31 - 1;
/** Only actions this far apart are timed exactly, so that busy-waiting takes a small share of a core. */
const EXACT_SPACING_MS = 4;

/** Runs actions at their due times, which count from the zero that `start` sets. */
export class Pacer {
  readonly #sliceMs: number;
  /** The soonest is last. */
  readonly #entries: Entry[] = [];
  #zeroMs: number | undefined;
  #timer: NodeJS.Timeout | undefined;
  #immediate: NodeJS.Immediate | undefined;
  #cancelled = false;
  #lastExactMs = Number.NEGATIVE_INFINITY;

  /** When many actions are due together, the event loop gets a turn after each `sliceMs`. */
  constructor(sliceMs: number) {
    this.#sliceMs = sliceMs;
  }

  /** 0 until the start. */
  now(): number {
    return this.#zeroMs === undefined ? 0 : performance.now() - this.#zeroMs;
  }

  start(zeroMs: number): void {
    this.#zeroMs = zeroMs;
    this.#run();
  }

  /**
   * Gives what `action` gave, or undefined if the pacer was cancelled first. It is never early. Timers keep whole
   * milliseconds; with `exact`, the last part of one is spent in turns of the event loop, which go on reading.
   */
  at<T>(atMs: number, action: () => T | Promise<T>, exact = false): Promise<T | undefined> {
    if (this.#cancelled) return Promise.resolve(undefined);
    const entries = this.#entries;
    const isFirst = atMs < (entries.at(-1)?.atMs ?? Number.POSITIVE_INFINITY);
    if (isFirst && this.#zeroMs !== undefined && atMs <= this.now()) return Promise.resolve(action());
    return new Promise((resolve) => {
      const place = entries.findIndex((entry) => entry.atMs <= atMs);
      entries.splice(isFirst ? entries.length : place, 0, {
        atMs,
        exact,
        act: (cancelled) => resolve(cancelled ? undefined : action()),
      });
      if (isFirst) this.#wait();
    });
  }

  cancel(): void {
    this.#cancelled = true;
    for (const entry of this.#entries.splice(0)) entry.act(true);
    this.#wait();
  }

  readonly #run = (): void => {
    const untilMs = performance.now() + this.#sliceMs;
    while ((this.#entries.at(-1)?.atMs ?? Number.POSITIVE_INFINITY) <= this.now() && performance.now() < untilMs) {
      const entry = this.#entries.pop() as Entry;
      if (entry.exact) this.#lastExactMs = entry.atMs;
      entry.act(false);
    }
    this.#wait();
  };

  #wait(): void {
    clearTimeout(this.#timer);
    clearImmediate(this.#immediate);
    const next = this.#entries.at(-1);
    if (!next || this.#zeroMs === undefined) return;
    const round = next.exact && next.atMs - this.#lastExactMs >= EXACT_SPACING_MS ? Math.floor : Math.ceil;
    const waitMs = round(next.atMs - this.now());
    if (waitMs < 1) this.#immediate = setImmediate(this.#run);
    else this.#timer = setTimeout(this.#run, Math.min(waitMs, LONGEST_TIMER_MS));
  }
}
