/** A thread that misses its timer by this long was not running. Shorter delays are left to `ReadLag`. */
const LEAST_MS = 500;
/** A request that leaves this soon after a suspension was held up by it. */
const AFTERMATH_MS = 50;

/** Notices when this thread did not run, as under Ctrl-Z, a frozen container or heavy swapping. */
export class Suspensions {
  readonly #tickMs: number;
  #spans: { fromMs: number; toMs: number }[] = [];
  #lastTickMs = performance.now();

  /** The owner calls `tick` every `tickMs`. */
  constructor(tickMs: number) {
    this.#tickMs = tickMs;
  }

  tick(nowMs = performance.now()): void {
    const fromMs = this.#lastTickMs + this.#tickMs;
    if (nowMs - fromMs >= LEAST_MS) this.#spans.push({ fromMs, toMs: nowMs });
    this.#lastTickMs = nowMs;
  }

  /** It ticks first, because a request can end after a suspension before any timer has run. */
  totalSince(sinceMs: number): number {
    this.tick();
    return this.#spans.reduce((sum, { fromMs, toMs }) => sum + (toMs + AFTERMATH_MS > sinceMs ? toMs - fromMs : 0), 0);
  }

  reset(): void {
    this.#spans = [];
    this.#lastTickMs = performance.now();
  }
}
