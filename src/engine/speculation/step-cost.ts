/**
 * Learns what a decode step costs on this machine, at this batch size and context length:
 *
 *   ms = plain + (wait, if it could not overlap the step before) + (fixed, if it has drafts) + row × draft tokens
 *
 * A Kalman filter tracks the four terms. The plain time may drift quickly and the others only slowly, so a busy host
 * or a growing context is not mistaken for the cost of drafts.
 */

/** A step in which every sequence decodes. */
export interface StepShape {
  sequences: number;
  draftTokens: number;
  waited: boolean;
}

type Terms = [plain: number, wait: number, fixed: number, row: number];
const PLAIN = 0;
const FIXED = 2;
const ROW = 3;

/** The first guess is that reading the weights takes as long as computing this many rows. */
const WEIGHT_ROWS = 16;
/** Standard deviations, as shares of each term's scale: at first, and added by each step. */
const INITIAL_ERROR: Terms = [0.5, 0.1, 0.05, 4];
const DRIFT: Terms = [0.02, 0.002, 0.002, 0.02];
const MEASUREMENT_ERROR = 0.06;
/** A prefill brings in a sequence with another context length. */
const JUMP_AFTER_PREFILL = 0.15;
/** A step that is further off than this many standard deviations was most likely interrupted. */
const MAX_DEVIATIONS = 2.5;
/** A fixed cost that is estimated too high stops drafts, and so is never corrected. It fades until they are tried again. */
const FIXED_COST_DECAY = 0.997;

const dot = (a: readonly number[], b: readonly number[]) =>
  a.reduce((sum, value, at) => sum + value * (b[at] as number), 0);

const listFactors = ({ draftTokens, waited }: StepShape) => [1, Number(waited), Number(draftTokens > 0), draftTokens];

export class StepCost {
  #terms: Terms = [0, 0, 0, 0];
  readonly #covariance = this.#terms.map((): Terms => [0, 0, 0, 0]);
  #sequences = 0;

  /** 0 until a step has been measured. */
  get plainMs(): number {
    return this.#terms[PLAIN];
  }

  get fixedMs(): number {
    return this.#terms[FIXED];
  }

  get rowMs(): number {
    return this.#terms[ROW];
  }

  estimateExtraMs(shape: StepShape): number {
    return dot(this.#terms, listFactors(shape)) - this.plainMs;
  }

  /** Carries the estimates over to another batch size, with less trust in them the further that is. */
  resize(sequences: number): void {
    const before = this.#sequences;
    if (before === 0 || sequences === before) return;
    const change = Math.min(Math.abs(Math.log(sequences / before)), 1);
    this.#terms[PLAIN] *= (sequences + WEIGHT_ROWS) / (before + WEIGHT_ROWS);
    this.#sequences = sequences;
    this.#addUncertainty([change / 2, 0, 0, change]);
  }

  notePrefill(): void {
    this.#addUncertainty([JUMP_AFTER_PREFILL, 0, 0, 0]);
  }

  /** The first step must have no drafts. */
  observe(shape: StepShape, ms: number): void {
    if (this.plainMs === 0) {
      this.#sequences = shape.sequences;
      this.#terms = [ms, 0, 0, ms / (shape.sequences + WEIGHT_ROWS)];
      this.#addUncertainty(INITIAL_ERROR);
      return;
    }
    this.resize(shape.sequences);
    this.#addUncertainty(DRIFT);
    const factors = listFactors(shape);
    const predicted = dot(this.#terms, factors);
    const spread = this.#covariance.map((row) => dot(row, factors));
    const variance = dot(spread, factors) + (MEASUREMENT_ERROR * predicted) ** 2;
    const limit = MAX_DEVIATIONS * Math.sqrt(variance);
    const error = Math.max(-limit, Math.min(ms - predicted, limit));
    // The uncertainty stays after an outlier, in case it is the estimates that are wrong.
    const isOutlier = Math.abs(ms - predicted) > limit;
    const least = Math.min(this.plainMs, ms) / 2;
    for (const [term, row] of this.#covariance.entries()) {
      const gain = (spread[term] as number) / variance;
      this.#terms[term] = Math.max((this.#terms[term] as number) + gain * error, term === PLAIN ? least : 0);
      if (!isOutlier) for (const [other, value] of spread.entries()) (row[other] as number) -= gain * value;
    }
    this.#terms[FIXED] *= FIXED_COST_DECAY;
  }

  #addUncertainty(shares: Terms): void {
    for (const [term, row] of this.#covariance.entries()) {
      const scale = term === ROW ? Math.max(this.rowMs, this.plainMs / (this.#sequences + WEIGHT_ROWS)) : this.plainMs;
      (row[term] as number) += ((shares[term] as number) * scale) ** 2;
    }
  }
}
