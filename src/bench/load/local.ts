import type { RequestRecord, RunIdentity } from "../record.ts";
import type { Target } from "../targets/target.ts";
import type { Workload } from "../workload/types.ts";
import { drive, type Start } from "./driver.ts";
import { identityOf, type LoadPlan } from "./plan.ts";

export interface RunHooks {
  /** Stops sending, and interrupts the requests in flight. */
  signal: AbortSignal;
  /** Hears of each request as it ends. Nothing else keeps the records. */
  onRecord(record: RequestRecord): void;
}

/** One run, on this thread. */
export async function runHere(
  workload: Workload,
  target: Target,
  plan: LoadPlan,
  hooks: RunHooks,
): Promise<RunIdentity> {
  let next = 0;
  let start: Start | undefined;
  await drive(workload, target, plan, {
    ...hooks,
    thread: 0,
    threads: 1,
    claim: () => next++,
    // The engine stamps its own tokens, and batches what is submitted together.
    sliceMs: Number.POSITIVE_INFINITY,
    warmedUp: async () => {},
    async ready() {
      const zeroMs = performance.now();
      start = { zeroMs, run: identityOf(plan, workload, zeroMs) };
      return start;
    },
  });
  return (start as Start).run;
}
