import type { BenchPrompt, BenchRequest } from "./types.ts";

/** What one turn adds to its conversation. */
export interface TurnSpec extends Omit<BenchRequest, "index" | "turn" | "prompt"> {
  /** Where prompts are messages, a string is what the user says. */
  content: BenchPrompt;
  /** A later turn whose content is its whole prompt, with no earlier turn before it. */
  standsAlone?: boolean;
  /** Its content starts with a recorded tool call, which takes the place of the server's last answer. */
  followsToolCall?: boolean;
}

/** A warm-up request has a negative index, and borrows the lengths of the timed request that this returns. */
export const toRunIndex = (index: number) => (index < 0 ? -1 - index : index);
