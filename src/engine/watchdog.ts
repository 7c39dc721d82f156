import { PULSE, STEP_TOKENS } from "./worker/messages.ts";

const PATIENCE_TICKS = 60;
/** A step of more tokens than this gets more time in proportion, since each of its layers takes longer. */
const ORDINARY_STEP_TOKENS = 1024;

/**
 * Notices when the engine's thread stops making progress.
 * It counts its own ticks, not elapsed time: a blocked event loop or a suspended process costs one tick however long it lasts.
 */
export class Watchdog {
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

  /** An idle engine has no pulse, so watch only while it owes something. */
  setWatching(watching: boolean): void {
    if (watching) {
      this.#timer ??= setInterval(() => this.#tick(), this.#tickMs);
    } else {
      clearInterval(this.#timer);
      this.#timer = undefined;
      this.#silentTicks = 0;
    }
  }

  /** A message from the thread is a sign of life too. */
  heardFrom(): void {
    this.#silentTicks = 0;
  }

  get overdue(): boolean {
    return this.#silentTicks >= this.#patience / 2;
  }

  get #patience(): number {
    return PATIENCE_TICKS * Math.max(1, Atomics.load(this.#heartbeat, STEP_TOKENS) / ORDINARY_STEP_TOKENS);
  }

  #tick(): void {
    const pulse = Atomics.load(this.#heartbeat, PULSE);
    this.#silentTicks = pulse === this.#lastPulse ? this.#silentTicks + 1 : 0;
    this.#lastPulse = pulse;
    if (this.#silentTicks < this.#patience) return;

    const tokens = Atomics.load(this.#heartbeat, STEP_TOKENS);
    const seconds = (this.#silentTicks * this.#tickMs) / 1000;
    this.setWatching(false);
    this.#onStall(
      tokens > 0
        ? `no layer of a ${tokens}-token step finished in ${seconds} s. Check whether the machine is swapping`
        : `its thread neither started a step nor answered in ${seconds} s`,
    );
  }
}
