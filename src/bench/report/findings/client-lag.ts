import type { RequestRecord } from "../../record.ts";
import { grouped, percent } from "../../words.ts";
import { type Distribution, Samples } from "../samples.ts";
import type { Detector, Evidence } from "./evidence.ts";

/** Lag matters once it passes both the floor and the share of the metric that it is part of. */
const LIMITS = {
  median: { floorMs: 5, share: 0.05 },
  tail: { floorMs: 20, share: 0.1 },
  gaps: { floorMs: 10, share: 0.5 },
};

/** A suspension matters once it is this long, or this share of the run. */
const SUSPENSION = { alwaysMs: 5000, share: 0.01 };

/** Up to this many samples take less memory than the histogram that replaces them. */
const EXACT_SAMPLES = 10_000;

const CROWDED = { clientShare: 1 / 3, busyShare: 0.85 };

function matters(lagMs: number, metricMs: number, { floorMs, share }: typeof LIMITS.median): boolean {
  return lagMs > floorMs && lagMs > share * metricMs;
}

function inWaits(lag: Distribution | null, waits: Distribution | null, name: string): string | undefined {
  if (!lag || !waits) return undefined;
  if (!matters(lag.p50, waits.p50, LIMITS.median) && !matters(lag.p99, waits.p99, LIMITS.tail)) return undefined;
  return (
    `It added about ${grouped(lag.p50, 1)} ms to the median ${name} of ${grouped(waits.p50, 1)} ms, and ` +
    `${grouped(lag.p99, 1)} ms at p99 ("Client's lag").`
  );
}

/** A client can keep up, and still slow a server by taking the cores that it needs. */
function crowding(use: Evidence["sharedMachine"]): string | undefined {
  if (!use || use.clientShare < CROWDED.clientShare || use.busyShare < CROWDED.busyShare) return undefined;
  return `It took ${percent(use.clientShare)} of the cores that it shares with the server, which were ${percent(use.busyShare)} busy.`;
}

export class ClientLateness implements Detector {
  readonly #sending = new Samples(EXACT_SAMPLES);
  readonly #reading = new Samples(EXACT_SAMPLES);
  readonly #sendingInLatency = new Samples(EXACT_SAMPLES);
  #suspendedMs = 0;

  wasSuspended({ metrics }: Evidence): boolean {
    const leastMs = Math.min(SUSPENSION.alwaysMs, SUSPENSION.share * 1000 * metrics.durationS);
    return this.#suspendedMs > leastMs;
  }

  add({ outcome, lag, dueMs, sentMs }: RequestRecord): void {
    this.#suspendedMs = Math.max(this.#suspendedMs, lag?.suspendedMs ?? 0);
    if (outcome !== "completed" || !lag) return;
    this.#sending.add(lag.sendMs);
    this.#sendingInLatency.add(Math.min(lag.sendMs, sentMs - dueMs));
    this.#reading.add(lag.worstReadMs);
  }

  clientLag(evidence: Evidence): string | undefined {
    const {
      metrics: { clientLagMs, ttftMs, itlMs, e2eMs },
      sharedMachine,
    } = evidence;
    const sendMs = this.#sending.distribution()?.mean ?? 0;
    const inLatencyMs = this.#sendingInLatency.distribution()?.mean ?? 0;
    const readMs = this.#reading.distribution()?.p50 ?? 0;
    const signs = [
      this.wasSuspended(evidence) &&
        `It did not run for ${grouped(this.#suspendedMs / 1000, 1)} s, as when a process is suspended or swapped out.`,
      inWaits(clientLagMs, ttftMs ?? e2eMs, ttftMs ? "TTFT" : "latency"),
      e2eMs &&
        matters(sendMs, e2eMs.mean, LIMITS.median) &&
        `Its send delay was ${grouped(sendMs, 1)} ms on average, so the server had less load than was asked for. ` +
          `The latencies and "Client's lag" include ${inLatencyMs > 0 ? `${grouped(inLatencyMs, 1)} ms` : "none"} of that delay.`,
      itlMs &&
        matters(readMs, itlMs.p99, LIMITS.gaps) &&
        `In half the streams a chunk lay unread for ${grouped(readMs, 1)} ms or more, which distorts ITL.`,
      crowding(sharedMachine),
    ].filter(Boolean);
    if (signs.length === 0) return undefined;
    return (
      `This client fell behind, so the metrics are partly its own. ${signs.join(" ")} Lower the load, or run the ` +
      "client on idle cores of its own; `llmbench calibrate` shows what this machine can carry."
    );
  }
}
