export interface BudgetPolicy {
  backend: "cpu" | "cuda";
  /** Default: on a CPU every running decode plus `PROMPT_TOKENS`, on a GPU `GPU_STEP_TOKENS`. */
  numTokensPerIter?: number | undefined;
  maxPrefillIters?: number | undefined;
}

const PROMPT_TOKENS = 256;
const GPU_STEP_TOKENS = 8192;
/** Beyond this position attention outweighs the matrix products, so a token counts for more than one. */
const LONG_CONTEXT = 4096;
/** Chunks under 16 tokens would spend their time reading weights. */
const MAX_TOKEN_COST = PROMPT_TOKENS / 16;

const SHORT_PROMPT_STEPS = 8;

function promptTokens({ backend, numTokensPerIter }: BudgetPolicy, decodes: number): number {
  if (numTokensPerIter !== undefined) return numTokensPerIter - decodes;
  return backend === "cuda" ? Math.max(GPU_STEP_TOKENS - decodes, PROMPT_TOKENS) : PROMPT_TOKENS;
}

/** No step has more tokens than this, whatever the pool. */
export function maxStepTokens(config: BudgetPolicy & { maxBatchSize: number; sessionLen: number }): number {
  const { maxBatchSize, sessionLen, maxPrefillIters } = config;
  // The last chunk may start on the budget's last token.
  const overrun = maxPrefillIters === undefined ? 0 : Math.ceil(sessionLen / maxPrefillIters) - 1;
  return Math.min(maxBatchSize + promptTokens(config, maxBatchSize) + overrun, maxBatchSize * sessionLen);
}

/** Shares out the prompt tokens of one step, once its decodes are in. */
export class StepBudget {
  readonly #policy: BudgetPolicy;
  #size: number;
  #left: number;

  constructor(policy: BudgetPolicy, decodes: number) {
    this.#policy = policy;
    this.#size = promptTokens(policy, decodes);
    this.#left = this.#size;
  }

  get spent(): boolean {
    return this.#left <= 0;
  }

  /** About how many more steps than this one so many prompt tokens would take. */
  extraSteps(tokens: number): number {
    return Math.ceil(Math.max(0, tokens - this.#left) / this.#size);
  }

  /** A longer one lets shorter ones pass, unless `maxPrefillIters` has promised it its steps. */
  get longestShortPrompt(): number {
    return this.#policy.maxPrefillIters === undefined ? SHORT_PROMPT_STEPS * this.#size : Number.POSITIVE_INFINITY;
  }

  /** Runs `use` on half of an untouched budget. What it leaves is not lost. */
  lendHalf(use: () => void): void {
    const kept = Math.ceil(this.#size / 2);
    this.#left = this.#size -= kept;
    use();
    this.#size += kept;
    this.#left += kept;
  }

  /** The length of the next chunk of a prompt of `length` tokens, computed up to `start`. */
  take(start: number, length: number): number {
    const { backend, numTokensPerIter, maxPrefillIters } = this.#policy;
    const shrinks = backend === "cpu" && numTokensPerIter === undefined;
    const cost = shrinks ? Math.min(Math.max(1, start / LONG_CONTEXT), MAX_TOKEN_COST) : 1;
    const least = maxPrefillIters === undefined ? 1 : Math.ceil(length / maxPrefillIters);
    const count = Math.min(length - start, Math.max(least, Math.ceil(this.#left / cost)));
    this.#left -= count * cost;
    return count;
  }
}
