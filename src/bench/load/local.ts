import type { RunIdentity } from "../record.ts";
import type { Target } from "../targets/target.ts";
import type { Workload } from "../workload/types.ts";
import { drive } from "./driver.ts";
import type { RunHooks } from "./hooks.ts";
import { type LoadPlan, type Start, startOf } from "./plan.ts";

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
    warmedUp: async (failures) => hooks.onWarmedUp?.(failures),
    async ready() {
      start = startOf(plan, workload, 0);
      return start;
    },
  });
  return (start as Start).run;
}
