export interface BudgetPolicy {
  /** Default: every running decode, plus `PROMPT_TOKENS`. */
  numTokensPerIter?: number | undefined;
  maxPrefillIters?: number | undefined;
}

const PROMPT_TOKENS = 256;
/** Beyond this position attention outweighs the matrix products, so a token counts for more than one. */
const LONG_CONTEXT = 4096;
/** Chunks under 16 tokens would spend their time reading weights. */
const MAX_TOKEN_COST = PROMPT_TOKENS / 16;

/** Shares out the prompt tokens of one step, once its decodes are in. */
export class StepBudget {
  readonly #policy: BudgetPolicy;
  readonly #size: number;
  #left: number;

  constructor(policy: BudgetPolicy, decodes: number) {
    this.#policy = policy;
    this.#size = policy.numTokensPerIter === undefined ? PROMPT_TOKENS : policy.numTokensPerIter - decodes;
    this.#left = this.#size;
  }

  get spent(): boolean {
    return this.#left <= 0;
  }

  /** About how many more steps than this one so many prompt tokens would take. */
  extraSteps(tokens: number): number {
    return Math.ceil(Math.max(0, tokens - this.#left) / this.#size);
  }

  /** The length of the next chunk of a prompt of `length` tokens, computed up to `start`. */
  take(start: number, length: number): number {
    const { numTokensPerIter, maxPrefillIters } = this.#policy;
    const cost = numTokensPerIter === undefined ? Math.min(Math.max(1, start / LONG_CONTEXT), MAX_TOKEN_COST) : 1;
    const least = maxPrefillIters === undefined ? 1 : Math.ceil(length / maxPrefillIters);
    const count = Math.min(length - start, Math.max(least, Math.ceil(this.#left / cost)));
    this.#left -= count * cost;
    return count;
  }
}
