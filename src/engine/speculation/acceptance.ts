/** How fast the shared weights and a request's own bias follow what happens. */
const SHARED_RATE = 0.01;
const REQUEST_RATE = 0.1;
const MAX_LOGIT = 6;

const toLogit = (probability: number) =>
  Math.max(-MAX_LOGIT, Math.min(Math.log(probability / (1 - probability)), MAX_LOGIT));

/** Platt scaling of a proposer's probabilities. Greedy requests share one, and sampled requests another. */
export class Calibration {
  slope = 1;
  bias = 0;
}

/** Turns a proposer's guess at a token's chance into one request's real chance, by online logistic regression. */
export class Acceptance {
  readonly #shared: Calibration;
  #bias = 0;

  constructor(shared: Calibration) {
    this.#shared = shared;
  }

  estimate(probability: number): number {
    const { slope, bias } = this.#shared;
    return 1 / (1 + Math.exp(-(slope * toLogit(probability) + bias + this.#bias)));
  }

  observe(probability: number, wasRight: boolean): void {
    const error = Number(wasRight) - this.estimate(probability);
    this.#shared.slope += SHARED_RATE * error * toLogit(probability);
    this.#shared.bias += SHARED_RATE * error;
    this.#bias += REQUEST_RATE * error;
  }
}
