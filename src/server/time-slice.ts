import { setImmediate as nextTurn } from "node:timers/promises";

const SLICE_MS = 5;

/** One thread writes every stream. Long work for a single request runs in slices, so that the streams go on. */
export class TimeSlice {
  #beganMs = performance.now();

  /** Once the slice is used up, waits for the next turn of the event loop and starts another. */
  async yieldIfSpent(): Promise<void> {
    if (performance.now() - this.#beganMs < SLICE_MS) return;
    await nextTurn();
    this.#beganMs = performance.now();
  }
}
