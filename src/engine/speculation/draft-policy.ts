import type { Costs } from "./proposer.ts";
import { StepCost, type StepShape } from "./step-cost.ts";

/** Each step adds this share of its time to the credit, so that speculation which has lost is tried again. */
const TRIAL_SHARE = 0.005;
/** In plain steps. A pause ends at `resume`. The floor keeps one interrupted step from pausing drafts for long. */
const CREDIT = { initial: 1.25, resume: 0.25, min: -1, max: 8 };
/** The share of time saved is an exponential moving average. These are the latest step's weight, and its first value. */
const SAVING_EMA_WEIGHT = 1 / 24;
const INITIAL_SAVING = 0.15;
/** Catching up on a request may always take this share of the time that the request has left. */
const MIN_CATCH_UP_SHARE = 0.01;
/**
 * Bounds on a row's cost, as shares of a token's. So a token that is worth almost nothing is not verified, even if
 * noise makes rows look free. A nearly certain one always is, which corrects a cost that is too high.
 */
const ROW_COST = { min: 0.015, max: 0.9 };
/** Every other estimate is relative to a plain step, so one is measured at least this often. */
const MAX_STEPS_UNMEASURED = 128;
/** The first steps are slow, and show nothing about the later ones. */
const WARM_UP_STEPS = 3;

/** What speculation did in a decode step. */
export interface StepOutcome extends StepShape {
  acceptedTokens: number;
  /** Whether any sequence was ready for a draft. */
  proposed: boolean;
  catchUpMs: number;
  proposeMs: number;
}

/**
 * Decides when drafts pay, from measured times. Output does not depend on drafts, so it does not depend on these.
 *
 * A token is verified if its chance of acceptance, times what a token costs, exceeds what one more row costs. That can
 * still lose, to wrong estimates or to the proposer's own time. So the time that drafts save is kept as credit, and a
 * step risks no more than that. When none is left, speculation pauses until plain steps have earned some.
 */
export class DraftPolicy {
  readonly #cost = new StepCost();
  /** The share of the plain time that recent steps saved. */
  #saving = INITIAL_SAVING;
  /** In plain steps. */
  #credit = CREDIT.initial;
  #isPaused = false;
  #mostDraftTokens = 0;
  #warmUpSteps = WARM_UP_STEPS;
  #stepsUnmeasured = 0;

  get isActive(): boolean {
    return !this.#isPaused && this.#warmUpSteps === 0 && this.#stepsUnmeasured < MAX_STEPS_UNMEASURED;
  }

  /** What a step with drafts costs beside their rows, such as the loss of a CUDA graph. */
  get fixedMs(): number {
    return this.#cost.fixedMs;
  }

  estimateCosts(sequences: number): Costs {
    this.#cost.resize(sequences);
    const { plainMs, rowMs } = this.#cost;
    // An accepted token spares a later one, which speculation would have made cheaper too.
    const tokenMs = (plainMs / sequences) * (1 - Math.max(this.#saving, 0) / 2);
    const boundedRowMs = Math.max(ROW_COST.min * tokenMs, Math.min(rowMs, ROW_COST.max * tokenMs));
    return { stepMs: plainMs, tokenMs, rowMs: boundedRowMs };
  }

  /** The most draft tokens in a step. A row's cost is not trusted far beyond the sizes at which it was measured. */
  findTokenLimit(sequences: number): number {
    const { plainMs, rowMs } = this.#cost;
    const trusted = Math.max(2 * this.#mostDraftTokens, sequences);
    return Math.min(Math.ceil((this.#credit * plainMs) / rowMs), trusted);
  }

  /** The most time that is worth spending to start drafting for a request that has `remaining` tokens to go. */
  findCatchUpMs({ tokenMs }: Costs, remaining: number): number {
    return Math.max(this.#saving, MIN_CATCH_UP_SHARE) * tokenMs * remaining;
  }

  /** `ms` runs from the end of the previous step to the end of this one. */
  observeDecode(outcome: StepOutcome, ms: number): void {
    const { sequences, draftTokens, waited, acceptedTokens, catchUpMs, proposeMs } = outcome;
    const stepMs = ms - catchUpMs - proposeMs;
    if (stepMs <= 0) return;
    this.#cost.observe(outcome, stepMs);
    this.#warmUpSteps = Math.max(this.#warmUpSteps - 1, 0);
    this.#stepsUnmeasured = draftTokens > 0 || waited ? this.#stepsUnmeasured + 1 : 0;

    const { plainMs } = this.#cost;
    const stepsSaved = acceptedTokens / sequences;
    const saved = stepsSaved - (this.#cost.estimateExtraMs(outcome) + proposeMs) / plainMs;
    if (outcome.proposed || waited)
      this.#saving += SAVING_EMA_WEIGHT * (Math.max(saved / (1 + stepsSaved), -1) - this.#saving);
    this.#credit = Math.max(CREDIT.min, Math.min(this.#credit + TRIAL_SHARE + saved, CREDIT.max));
    this.#isPaused = this.#credit <= (this.#isPaused ? CREDIT.resume : 0);
    this.#mostDraftTokens = Math.max(this.#mostDraftTokens, draftTokens);
  }

  observePrefill(): void {
    this.#cost.notePrefill();
  }

  /** Forgets how well drafts did, and keeps what steps cost. */
  reset(): void {
    this.#saving = INITIAL_SAVING;
    this.#credit = CREDIT.initial;
    this.#isPaused = false;
  }
}
