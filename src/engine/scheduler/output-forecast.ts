import type { Request } from "./request.ts";

const HISTORY = 64;
const FIRST_GUESS = 256;

function hasFixedLength({ spec }: Request): boolean {
  return spec.stopTokenIds.length === 0 && !spec.listenerMayStop;
}

/**
 * Guesses how long answers will be from how long recent ones were.
 * `maxTokens` alone is no guide: it is usually the whole session, and reserving that leaves the cache nearly empty.
 */
export class OutputForecast {
  readonly #recent = new Int32Array(HISTORY).fill(FIRST_GUESS);
  #recorded = 0;

  record(request: Request, outputLength: number): void {
    if (!hasFixedLength(request)) this.#recent[this.#recorded++ % HISTORY] = outputLength;
  }

  /** The tokens still to come after `produced`; at least one. */
  remaining(request: Request, produced: number): number {
    const guess = hasFixedLength(request) ? request.outputLimit : this.#longerThan(produced, request.spec.id);
    return Math.min(Math.max(guess, request.spec.minTokens), request.outputLimit) - produced;
  }

  /** Each request starts at its own place in the history, so that together they end as spread out as real ones. */
  #longerThan(produced: number, start: number): number {
    for (let offset = 0; offset < HISTORY; offset++) {
      const length = this.#recent[(start + offset) % HISTORY] as number;
      if (length > produced) return length;
    }
    return 2 * produced;
  }
}
