const HEARTBEAT_MS = 10;
/** Timers keep whole milliseconds, and may fire this late on a thread with nothing to do. */
const TIMER_SLACK_MS = 2;

/**
 * Estimates how long bytes lay in the kernel before this thread read them. Each turn of the event loop polls once, so
 * what it finds came since the last poll: halfway through the work done since then, on average, or at the very end of
 * a sleep. A thread that was kept off the processor seems to have slept, so a heartbeat looks out for that.
 */
export class ReadLag {
  readonly #heartbeat = setInterval(() => this.#beat(), HEARTBEAT_MS).unref();
  #beatMs = performance.now();
  #inTurn = false;
  #polledMs = this.#beatMs;
  #turnEndedMs = this.#beatMs;
  #idleMs = performance.nodeTiming.idleTime;
  /** When the bytes of this turn are thought to have come. */
  #arrivedMs = 0;

  /** For bytes read at `nowMs`. */
  at(nowMs: number): number {
    if (!this.#inTurn) this.#beginTurn(nowMs);
    return nowMs - this.#arrivedMs;
  }

  close(): void {
    clearInterval(this.#heartbeat);
  }

  #beat(): void {
    const nowMs = performance.now();
    this.at(nowMs);
    this.#beatMs = nowMs;
  }

  #beginTurn(nowMs: number): void {
    const { idleTime } = performance.nodeTiming;
    const sleptMs = idleTime - this.#idleMs;
    const awakeMs = sleptMs > 0 ? this.#turnEndedMs + sleptMs : this.#polledMs;
    const beatDueMs = this.#beatMs + HEARTBEAT_MS + TIMER_SLACK_MS;
    this.#arrivedMs = (Math.min(awakeMs, beatDueMs, nowMs) + nowMs) / 2;
    this.#idleMs = idleTime;
    this.#polledMs = nowMs;
    this.#inTurn = true;
    setImmediate(this.#endTurn);
  }

  readonly #endTurn = (): void => {
    this.#inTurn = false;
    this.#turnEndedMs = performance.now();
  };
}
