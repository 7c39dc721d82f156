// What a search needs from a point's records, beyond its report.
import { mean, median, quantileSorted } from "simple-statistics";
import type { RequestRecord } from "../record.ts";
import { LatencySamples } from "../report/latencies.ts";
import type { Slo } from "../report/slo.ts";
import { QueueGrowth } from "./queue-growth.ts";
import type { PointCounts, SloTarget } from "./types.ts";

/** A request, or a whole session: what comes on the schedule of a rate. */
interface Arrival {
  dueMs: number;
  /** When its first output came. */
  firstMs: number;
  endMs: number;
}

export class PointTally {
  readonly queueGrowth = new QueueGrowth();
  readonly #objective: SloTarget | null;
  readonly #samples = new LatencySamples();
  readonly #latencies: Record<keyof Slo, number[]> = { ttftMs: [], tpotMs: [], e2eMs: [] };
  readonly #arrivals = new Map<number, Arrival>();

  constructor(objective: SloTarget | null) {
    this.#objective = objective;
  }

  add(record: RequestRecord): void {
    this.queueGrowth.add(record);
    if (record.outcome !== "completed" && record.outcome !== "cancelled") return;
    const { index, dueMs, endMs, chunksMs } = record;
    const [firstMs = endMs] = chunksMs;
    const earlier = this.#arrivals.get(index) ?? { dueMs, firstMs, endMs };
    this.#arrivals.set(index, {
      dueMs: Math.min(earlier.dueMs, dueMs),
      firstMs: Math.min(earlier.firstMs, firstMs),
      endMs: Math.max(earlier.endMs, endMs),
    });
    if (record.outcome === "cancelled" || !this.#objective) return;
    for (const [key, ms] of Object.entries(this.#samples.add(record)))
      if (ms !== undefined && key in this.#objective.slo) this.#latencies[key as keyof Slo].push(ms);
  }

  counts(): PointCounts {
    const arrivals = [...this.#arrivals.values()];
    return {
      arrivals: arrivals.length,
      meanStayS: arrivals.length > 0 ? mean(arrivals.map(({ dueMs, endMs }) => endMs - dueMs)) / 1000 : 0,
      overLimit: this.#countOverLimit(),
      servedPerS: measureServedRate(arrivals),
    };
  }

  #countOverLimit(): number {
    if (!this.#objective) return 0;
    const { slo, percentile } = this.#objective;
    const counts = (Object.entries(slo) as [keyof Slo, number][]).map(([key, limitMs]) => {
      const latencies = this.#latencies[key];
      if (latencies.length === 0) return 0;
      // Scaled so, a limit on the mean is exceeded by half of the requests when the mean is at the limit.
      const threshold = percentile === "mean" ? (limitMs * median(latencies)) / mean(latencies) : limitMs;
      return latencies.filter((ms) => ms > threshold).length;
    });
    return Math.max(...counts);
  }
}

/** Completions a second, leaving out the start, when the server fills, and the end, when it empties. */
function measureServedRate(arrivals: Arrival[]): number {
  if (arrivals.length === 0) return 0;
  const sorted = (key: keyof Arrival) => arrivals.map((arrival) => arrival[key]).sort((a, b) => a - b);
  const [dues, firsts, ends] = [sorted("dueMs"), sorted("firstMs"), sorted("endMs")];
  const overall = (1000 * ends.length) / ((ends.at(-1) as number) - (dues[0] as number));
  const [fromMs, toMs] = [quantileSorted(ends, 0.2), firsts.at(-1) as number];
  const completions = ends.filter((ms) => ms > fromMs && ms <= toMs).length;
  return completions < ends.length / 4 ? overall : Math.max(overall, (1000 * completions) / (toMs - fromMs));
}
