// How a simulated user acts: thinking, cancelling and backing off. Think times and cancels depend only on the seed and
// the request, so they are the same whichever thread or shard sends it.
import { deriveSeed, uniformAt } from "../../random.ts";
import type { Failure } from "../record.ts";
import type { LoadPlan } from "./plan.ts";

/** A request's place: its conversation, and its number among that conversation's requests. */
export interface Place {
  index: number;
  step: number;
}

/** Keeps each kind of draw independent of the others, and of the workload's own for the same seed. */
const SEED_OFFSETS = { think: 2 ** 50, cancel: 2 ** 51, cancelPoint: 2 ** 52 };
/** Multiples of irrational numbers spread evenly, so even a short run cancels close to the share asked for. */
const STRIDES = { index: (Math.sqrt(5) - 1) / 2, step: Math.SQRT2 };

const BACKOFF_MS = { first: 1000, most: 30_000 };
const MAX_RETRY_AFTER_MS = 60_000;
const RATE_LIMITED = /^(http-429|grpc-RESOURCE_EXHAUSTED)$/;

function drawAt(seed: number, { index, step }: Place): number {
  return uniformAt(deriveSeed(seed, step), index);
}

/** How long to wait before a request, given the dataset's own wait. */
export function thinkTimeAt({ thinkMs, maxThinkMs = Infinity, seed }: LoadPlan, place: Place, recordedMs = 0): number {
  if (!thinkMs) return Math.min(recordedMs, maxThinkMs);
  return thinkMs.min + (thinkMs.max - thinkMs.min) * drawAt(seed + SEED_OFFSETS.think, place);
}

/** After how many chunks the user hangs up. Undefined for an answer that is read to its end. */
export function cancelPointAt({ cancelRate, seed }: LoadPlan, place: Place, outputTokens: number): number | undefined {
  if (!cancelRate || outputTokens < 2) return undefined;
  const draw = uniformAt(seed + SEED_OFFSETS.cancel, 0) + place.index * STRIDES.index + place.step * STRIDES.step;
  if (draw % 1 >= cancelRate) return undefined;
  return 1 + Math.floor((outputTokens - 1) * drawAt(seed + SEED_OFFSETS.cancelPoint, place));
}

/** Keeps one client from sending while the server has asked it not to. */
export class Backoff {
  /** The client may send again from this time on. */
  untilMs = 0;
  #nextMs = BACKOFF_MS.first;

  /** Takes note of a request that ended at `endMs`, with its failure if it failed. */
  update(endMs: number, failure: Failure | undefined): void {
    let waitMs = 0;
    // A gateway that rounds down to `Retry-After: 0` is still refusing, so that counts as no header.
    if (failure?.retryAfterMs) waitMs = Math.min(failure.retryAfterMs, MAX_RETRY_AFTER_MS);
    else if (failure && RATE_LIMITED.test(failure.cause)) {
      // The jitter keeps clients that were refused together from returning together.
      waitMs = this.#nextMs * (1 - Math.random() / 2);
      this.#nextMs = Math.min(2 * this.#nextMs, BACKOFF_MS.most);
    } else this.#nextMs = BACKOFF_MS.first;
    if (waitMs > 0) this.untilMs = Math.max(this.untilMs, endMs + waitMs);
  }
}
