import { randomBytes } from "node:crypto";
import type { LoadShape, RunIdentity } from "../record.ts";
import type { WorkloadFacts } from "../workload/types.ts";

export interface LoadPlan {
  shape: LoadShape;
  /** The most requests in flight. 0 lets a schedule have any number. */
  concurrency: number;
  durationMs?: number;
  /** Requests that each client sends before the clock starts. A schedule with no limit is one client. */
  warmUp: number;
  seed: number;
}

export function closedLoop(concurrency: number): LoadPlan {
  return { shape: { kind: "concurrency", staggerMs: 0 }, concurrency, warmUp: 0, seed: 0 };
}

/** How many clients have something to send. */
export function clientsOf({ concurrency }: LoadPlan, { count }: WorkloadFacts): number {
  return Math.min(concurrency, count);
}

export function toMicrosecond(ms: number): number {
  return Math.round(ms * 1000) / 1000;
}

/** `zeroMs` is on this thread's clock. */
export function identityOf(plan: LoadPlan, workload: WorkloadFacts, zeroMs: number): RunIdentity {
  return {
    id: randomBytes(6).toString("hex"),
    originMs: toMicrosecond(performance.timeOrigin + zeroMs),
    workload: workload.fingerprint,
    planned: plan.durationMs === undefined ? workload.requestCount : 0,
    concurrency: plan.concurrency,
    load: plan.shape,
    durationMs: plan.durationMs,
    expectsCacheHits: workload.expectsCacheHits,
  };
}
