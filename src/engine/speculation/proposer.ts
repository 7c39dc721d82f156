import type { RequestSpec } from "../scheduler/request.ts";

/** A sequence's verified tokens. It is the same object from step to step, so a proposer may keep state for it. */
export interface Context {
  readonly tokens: Int32Array;
  readonly length: number;
}

/** The tokens that are proposed for one sequence in one step. */
export interface Draft {
  readonly context: Context;
  readonly spec: RequestSpec;
  readonly tokenIds: readonly number[];
  /** The estimated chance that all of them are accepted. */
  readonly chance: number;
  /** The most time that is worth spending on context that the proposer has yet to read. */
  readonly maxCatchUpMs: number;
  /** Appends a token, with the proposer's own guess at its chance. Returns whether another would be of any use. */
  add(tokenId: number, probability: number): boolean;
}

/** This step's estimated times. A proposer whose own work is slow weighs it against them. */
export interface Costs {
  /** The step without drafts. */
  stepMs: number;
  /** What an accepted token saves. */
  tokenMs: number;
  /** What verifying a token costs. */
  rowMs: number;
}

/** Guesses the next tokens. A wrong guess costs only time, because the model verifies every one. */
export interface Proposer {
  /** If `observeRejected` improves later drafts: how many more accepted tokens a draft's first rejected token brings. */
  readonly rejectionValue?: number;
  /**
   * Reads long stretches of context that it has not seen, such as a prompt. This serves all later steps, so its time is
   * not charged to this step's drafts. Returns the drafts that it is ready to fill.
   */
  catchUp(drafts: readonly Draft[], costs: Costs): readonly Draft[];
  propose(drafts: readonly Draft[], costs: Costs): void;
  /** Only the first `accepted` tokens of its draft were right. `samples` are what the model drew after each of the others. */
  observeRejected?(context: Context, accepted: number, samples: readonly number[]): void;
  /** The sequence has finished, or was preempted. */
  release(context: Context): void;
  /** Forgets what it has cached and learned. Every sequence has been released. */
  reset?(): void;
}
