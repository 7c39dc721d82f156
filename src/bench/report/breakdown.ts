import type { RequestRecord } from "../record.ts";
import type { RequestLatencies } from "./latencies.ts";
import { type Distribution, Samples } from "./samples.ts";

/** The completed requests of one turn or one model. */
export interface GroupMetrics {
  name: string;
  requests: number;
  meanInputTokens: number;
  /** The share of the prompt tokens that came from the prefix cache. Null if the usage does not say. */
  cachedShare: number | null;
  ttftMs: Distribution | null;
  tpotMs: Distribution | null;
  e2eMs: Distribution | null;
}

/** These two bound the memory of a mix of many LoRA adapters. */
const MAX_GROUPS = 64;
const EXACT_SAMPLES = 10_000;
const OVERFLOW = { name: "others", order: Number.POSITIVE_INFINITY };

function createGroup(order: number) {
  const samples = () => new Samples(EXACT_SAMPLES);
  return { order, input: 0, cached: undefined as number | undefined, ttft: samples(), tpot: samples(), e2e: samples() };
}

/** Latencies for each group of a run's requests. */
export class Breakdown {
  readonly #groups = new Map<string, ReturnType<typeof createGroup>>();

  add(key: { name: string; order: number }, record: RequestRecord, latencies: RequestLatencies): void {
    const { name, order } = this.#groups.has(key.name) || this.#groups.size < MAX_GROUPS ? key : OVERFLOW;
    const group = this.#groups.get(name) ?? createGroup(order);
    this.#groups.set(name, group);
    group.input += record.inputTokens;
    if (record.cachedTokens !== undefined) group.cached = (group.cached ?? 0) + record.cachedTokens;
    if (latencies.ttftMs !== undefined) group.ttft.add(latencies.ttftMs);
    if (latencies.tpotMs !== undefined) group.tpot.add(latencies.tpotMs);
    group.e2e.add(latencies.e2eMs);
  }

  metrics(): GroupMetrics[] {
    return [...this.#groups]
      .sort(([nameA, a], [nameB, b]) => a.order - b.order || nameA.localeCompare(nameB, "en", { numeric: true }))
      .map(([name, { input, cached, ttft, tpot, e2e }]) => ({
        name,
        requests: e2e.count,
        meanInputTokens: input / e2e.count,
        cachedShare: cached !== undefined && input > 0 ? cached / input : null,
        ttftMs: ttft.distribution(),
        tpotMs: tpot.distribution(),
        e2eMs: e2e.distribution(),
      }));
  }
}
