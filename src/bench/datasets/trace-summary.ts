import { grouped, type Row } from "../words.ts";
import type { Arrival } from "./trace.ts";

/** What load a trace puts on a server. */
export class TraceSummary {
  /** No row has an earlier time than the row before it. */
  isOrdered = true;
  readonly #lengths = { inputTokens: { sum: 0, max: 0 }, outputTokens: { sum: 0, max: 0 } };
  #count = 0;
  #withBlocks = 0;
  firstMs = Number.POSITIVE_INFINITY;
  lastMs = Number.NEGATIVE_INFINITY;

  add(arrival: Arrival): void {
    this.#count++;
    if (arrival.blockIds.length > 0) this.#withBlocks++;
    this.isOrdered &&= arrival.timeMs >= this.lastMs;
    this.firstMs = Math.min(this.firstMs, arrival.timeMs);
    this.lastMs = Math.max(this.lastMs, arrival.timeMs);
    for (const name of ["inputTokens", "outputTokens"] as const) {
      this.#lengths[name].sum += arrival[name];
      this.#lengths[name].max = Math.max(this.#lengths[name].max, arrival[name]);
    }
  }

  rows(): Row[] {
    if (this.#count === 0) return [];
    const spanS = (this.lastMs - this.firstMs) / 1000;
    const rate = Number(((this.#count - 1) / spanS).toPrecision(3));
    const arrivals = spanS > 0 ? `over ${grouped(spanS, 1)} s, ${rate} a second; --speed scales that` : "all at once";
    const tokens = ({ sum, max }: { sum: number; max: number }) =>
      `${grouped(sum / this.#count)} tokens on average, ${grouped(max)} at most`;
    return [
      ["Arrivals", arrivals + (this.isOrdered ? "" : " (rows are out of order, and are replayed by their times)")],
      [
        "Input",
        `${tokens(this.#lengths.inputTokens)}, made up${this.#withBlocks > 0 ? " to share prefixes as hash_ids say" : ""}`,
      ],
      ["Output", tokens(this.#lengths.outputTokens)],
    ];
  }
}
