import type { TokenizedExchange } from "./length-filter.ts";
import { type SyntheticSource, syntheticRequests } from "./synthetic.ts";
import type { BenchRequest, Workload, WorkloadFacts } from "./types.ts";

/** All that a workload's requests are made from, as plain data that can be posted to a worker thread. */
export interface WorkloadPlan {
  facts: WorkloadFacts;
  source: SyntheticSource | { kind: "list"; usable: TokenizedExchange[] };
}

export interface PlannedWorkload extends Workload {
  plan: WorkloadPlan;
}

/** Any thread gets the very same requests from the same plan. */
export function workloadFrom(plan: WorkloadPlan): PlannedWorkload {
  const { source, facts } = plan;
  const requestAt = (index: number): BenchRequest => {
    const { promptIds, outputTokens } =
      source.kind === "list"
        ? (source.usable[index % source.usable.length] as TokenizedExchange)
        : syntheticRequests(source, index);
    return { index, turn: 0, prompt: promptIds, inputTokens: promptIds.length, outputTokens };
  };
  return { ...facts, plan, requestAt, nextTurn: () => undefined, warmUpAt: requestAt };
}
