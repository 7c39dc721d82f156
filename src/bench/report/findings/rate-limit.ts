import type { RequestRecord } from "../../record.ts";
import { counted, formatAmount, grouped, printable } from "../../words.ts";
import { Level, type Timeline } from "../timeline.ts";
import type { Detector, Evidence } from "./evidence.ts";

export const RATE_LIMITED = "http-429";
/** A limiter counts by the second at the finest, so a shorter span shows only its burst. */
const MIN_SPAN_MS = 900;
const MAX_MESSAGE_LENGTH = 200;

/** Requests that were answered with 429, and the rate at which the others were let through. */
export class RateLimit implements Detector {
  readonly #timeline: Timeline;
  readonly #accepted: Level;
  #count = 0;
  #first = { sentMs: Number.POSITIVE_INFINITY, message: "" };
  #lastMs = Number.NEGATIVE_INFINITY;
  #longestRetryMs = 0;

  constructor(timeline: Timeline) {
    this.#timeline = timeline;
    this.#accepted = new Level(timeline);
  }

  add(record: RequestRecord): void {
    const { sentMs } = record;
    if (record.outcome !== "failed" || record.error.cause !== RATE_LIMITED) {
      this.#accepted.add(sentMs, record.endMs);
      return;
    }
    this.#count++;
    if (sentMs < this.#first.sentMs) this.#first = { sentMs, message: record.error.message };
    this.#lastMs = Math.max(this.#lastMs, sentMs);
    this.#longestRetryMs = Math.max(this.#longestRetryMs, record.error.retryAfterMs ?? 0);
  }

  rateLimited({ metrics: { requests } }: Evidence): string | undefined {
    if (this.#count === 0) return undefined;
    const waits =
      this.#longestRetryMs > 0 ? ` It asked for waits of up to ${grouped(this.#longestRetryMs / 1000, 1)} s.` : "";
    return [
      `${grouped(this.#count)} of ${counted(requests.sent, "request")} got 429; latency and throughput leave them out. ` +
        `${this.#describeAllowed(requests.sent - this.#count)}${waits}`,
      printable(this.#first.message, MAX_MESSAGE_LENGTH),
      "The run measured a limit on requests or on the queue. Lower the load, or raise that limit.",
    ].join("\n");
  }

  /** The burst that a limiter allows before its first 429 is left out of the rate. */
  #describeAllowed(accepted: number): string {
    const spanMs = this.#lastMs - this.#first.sentMs;
    const { started } = this.#accepted.read();
    const between = started(this.#timeline.binOf(this.#lastMs)) - started(this.#timeline.binOf(this.#first.sentMs));
    if (spanMs < MIN_SPAN_MS || between === 0)
      return `The server let ${counted(accepted, "request")} through, in too short a run to show the rate that it allows.`;
    const rate = Number(((1000 * between) / spanMs).toPrecision(2));
    return `The server allowed about ${formatAmount(rate, "requests/s")}.`;
  }
}
