import { PULSE, STEP_TOKENS } from "./worker/messages.ts";

const TIMEOUT_TICKS = 60;
/** A step with more tokens than this gets a proportionally longer timeout, because each of its layers takes longer. */
const BASE_STEP_TOKENS = 1024;

/**
 * Detects that the worker has stopped making progress. It counts its own timer ticks instead of elapsed time, so a
 * blocked event loop or a suspended process costs one tick and does not look like a stall.
 */
export class Watchdog {
  /** Set while images are being decoded. A worker that is outside a step may then be waiting for them. */
  isDecoding = false;
  readonly #heartbeat: Int32Array;
  readonly #tickMs: number;
  readonly #onStall: (why: string) => void;
  #timer: NodeJS.Timeout | undefined;
  #lastPulse = 0;
  #silentTicks = 0;

  constructor(heartbeat: Int32Array, tickMs: number, onStall: (why: string) => void) {
    this.#heartbeat = heartbeat;
    this.#tickMs = tickMs;
    this.#onStall = onStall;
  }

  /** An idle worker has no heartbeat, so watch it only while it has work. */
  setWatching(watching: boolean): void {
    if (watching) {
      this.#timer ??= setInterval(() => this.#tick(), this.#tickMs);
    } else {
      clearInterval(this.#timer);
      this.#timer = undefined;
      this.#silentTicks = 0;
    }
  }

  /** Call it for each message from the worker, which shows progress just as the heartbeat does. */
  noteProgress(): void {
    this.#silentTicks = 0;
  }

  /** True from halfway to the timeout, so that health checks fail before requests do. */
  get unresponsive(): boolean {
    return this.#silentTicks >= this.#timeoutTicks / 2;
  }

  get #timeoutTicks(): number {
    return TIMEOUT_TICKS * Math.max(1, Atomics.load(this.#heartbeat, STEP_TOKENS) / BASE_STEP_TOKENS);
  }

  #tick(): void {
    const pulse = Atomics.load(this.#heartbeat, PULSE);
    const tokens = Atomics.load(this.#heartbeat, STEP_TOKENS);
    const mayBeWaiting = this.isDecoding && tokens === 0;
    this.#silentTicks = pulse === this.#lastPulse && !mayBeWaiting ? this.#silentTicks + 1 : 0;
    this.#lastPulse = pulse;
    if (this.#silentTicks < this.#timeoutTicks) return;

    const seconds = (this.#silentTicks * this.#tickMs) / 1000;
    this.setWatching(false);
    this.#onStall(
      tokens > 0
        ? `no layer of a ${tokens}-token step finished in ${seconds} s. Check whether the machine is swapping`
        : `its thread neither started a step nor answered in ${seconds} s`,
    );
  }
}
