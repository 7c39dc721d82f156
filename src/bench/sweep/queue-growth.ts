import { median } from "simple-statistics";
import type { RequestRecord } from "../record.ts";

/** A server that falls this share short of the rate makes TTFT grow by the same share of the elapsed time. */
const LEAST_SHORTFALL = 0.05;
const LEAST_FACTOR = 1.5;
const LEAST_REQUESTS = 15;

/** A short run at too high a rate can end before its queue breaks any limit. The queue's growth gives it away. */
export class QueueGrowth {
  readonly #requests: { dueMs: number; waitMs: number }[] = [];

  add({ dueMs, endMs, chunksMs: [firstMs = endMs], outcome, turn, agent }: RequestRecord): void {
    // Only a session's first request comes on the schedule. Embeddings have no chunks, and wait until their end.
    if (turn || agent) return;
    if (outcome === "completed") this.#requests.push({ dueMs, waitMs: firstMs - dueMs });
  }

  /** The median wait for a first chunk in the run's first and last thirds, if it grew. */
  growth(): [earlyMs: number, lateMs: number] | undefined {
    if (this.#requests.length < LEAST_REQUESTS) return undefined;
    const inOrder = this.#requests.toSorted((a, b) => a.dueMs - b.dueMs);
    const third = Math.floor(inOrder.length / 3);
    const middleOf = (requests: typeof inOrder) => ({
      dueMs: median(requests.map(({ dueMs }) => dueMs)),
      waitMs: median(requests.map(({ waitMs }) => waitMs)),
    });
    const [early, late] = [middleOf(inOrder.slice(0, third)), middleOf(inOrder.slice(-third))];
    const isSteep = late.waitMs - early.waitMs > LEAST_SHORTFALL * (late.dueMs - early.dueMs);
    return isSteep && late.waitMs > LEAST_FACTOR * early.waitMs ? [early.waitMs, late.waitMs] : undefined;
  }
}
