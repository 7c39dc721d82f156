import type { BenchRequest, Message } from "./types.ts";

/** What one turn adds to its conversation. */
export interface TurnSpec extends Omit<BenchRequest, "index" | "turn" | "prompt"> {
  /** The messages before this turn. Text and token prompts have them inside `content`. */
  history?: Message[];
  content: string | Int32Array;
}

/** A warm-up request has a negative index, and borrows the lengths of the timed request that this returns. */
export const toRunIndex = (index: number) => (index < 0 ? -1 - index : index);
