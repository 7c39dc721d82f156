import { DEFAULT_RANGES, type Loads, requestsAt, type SweepPlan } from "../../bench/sweep/search.ts";
import { InputError } from "../../errors.ts";
import { checkUnstreamedSlo } from "../flags/slo.ts";
import { checkLoadFlags } from "../measure/load-plan.ts";
import type { MeasureFlags } from "../measure/measure.ts";
import type { SweepFlags } from "../sweep.ts";

export function highestOf(loads: Loads): number {
  return Array.isArray(loads) ? Math.max(...loads) : loads.to;
}

/** The flags of the one run that makes a point. */
export function flagsAt({ axis }: SweepPlan, flags: SweepFlags, load: number): MeasureFlags {
  const { concurrency: cap, numPrompts, duration, staggerEach } = flags;
  return {
    ...flags,
    concurrency: axis === "concurrency" ? load : cap && highestOf(cap),
    rate: axis === "rate" ? load : undefined,
    numPrompts: numPrompts ?? (duration === undefined ? requestsAt(axis, load) : undefined),
    stagger: staggerEach === undefined ? flags.stagger : staggerEach * load,
    slo: flags.slo?.limits,
  };
}

export function sweepPlanOf(flags: SweepFlags): SweepPlan {
  const { concurrency, rate, slo, percentile, numPrompts } = flags;
  // MLPerf's limits are for Poisson arrivals.
  const axis = rate || (slo?.hasPreset && !concurrency) ? "rate" : "concurrency";
  const loads = flags[axis] ?? DEFAULT_RANGES[axis];
  if (rate && concurrency && !(Array.isArray(concurrency) && concurrency.length === 1)) {
    throw new InputError("A sweep moves one thing. With --rate, give -c one number, the most requests in flight.");
  }
  if (axis === "rate" && (flags.stagger ?? flags.staggerEach) !== undefined) {
    throw new InputError("At a rate there are no clients to stagger. Drop the flag, or sweep -c.");
  }
  if (percentile && !slo) throw new InputError("--percentile says where the limits of --slo apply. Add --slo.");
  if (!flags.stream) checkUnstreamedSlo(slo?.limits);
  const objective = slo ? { slo: slo.limits, percentile: percentile ?? "p99" } : null;
  const plan: SweepPlan = { axis, loads, objective, requests: numPrompts };
  checkLoadFlags(flagsAt(plan, flags, highestOf(loads)));
  if (axis === "rate" || numPrompts === undefined || numPrompts >= highestOf(loads)) return plan;
  // A point with fewer requests than clients would bear the name of a load that it never made.
  if (!concurrency) return { ...plan, loads: { ...DEFAULT_RANGES.concurrency, to: numPrompts } };
  throw new InputError(`-n ${numPrompts} is too few for ${highestOf(loads)} clients. Raise it, or drop it.`);
}
