import { InputError } from "../../errors.ts";
import { checkUnstreamedSlo, type Slo } from "../report/slo.ts";
import type { Pricing } from "../sweep/cost.ts";
import {
  DEFAULT_MAX_TIME_S,
  DEFAULT_RANGES,
  hasFixedLength,
  type Loads,
  type SweepPlan,
  seeksLimit,
} from "../sweep/search.ts";
import type { SloTarget } from "../sweep/types.ts";
import { checkLoadOptions } from "./load-plan.ts";
import type { RunOptions } from "./options.ts";

export interface SweepOptions extends Omit<RunOptions, "concurrency" | "rate" | "slo">, Pricing {
  concurrency?: Loads;
  rate?: Loads;
  /** `hasPreset` says that the limits came from an MLPerf preset. */
  slo?: { limits: Slo; hasPreset: boolean };
  percentile?: SloTarget["percentile"];
  staggerEach?: number;
  maxTime?: number;
  stream: boolean;
}

export function highestLoad(loads: Loads): number {
  return Array.isArray(loads) ? Math.max(...loads) : loads.to;
}

/** The options of the run that makes the point at `load`. */
export function optionsAtLoad({ axis }: SweepPlan, options: SweepOptions, load: number): RunOptions {
  const { concurrency: cap, staggerEach } = options;
  return {
    ...options,
    concurrency: axis === "concurrency" ? load : cap && highestLoad(cap),
    rate: axis === "rate" ? load : undefined,
    stagger: staggerEach === undefined ? options.stagger : staggerEach * load,
    slo: options.slo?.limits,
  };
}

export function planSweep(options: SweepOptions): SweepPlan {
  const { concurrency, rate, slo, percentile, numPrompts, duration, targetRate, pricePerHour } = options;
  // MLPerf's limits are for Poisson arrivals, and a target rate is open traffic too.
  const axis = rate || ((slo?.hasPreset || targetRate) && !concurrency) ? "rate" : "concurrency";
  const loads = options[axis] ?? DEFAULT_RANGES[axis];
  if (rate && concurrency && !(Array.isArray(concurrency) && concurrency.length === 1)) {
    throw new InputError("A sweep moves one thing. With --rate, give -c one number, the most requests in flight.");
  }
  if (axis === "rate" && (options.stagger ?? options.staggerEach) !== undefined) {
    throw new InputError("At a rate there are no clients to stagger. Drop the flag, or sweep -c.");
  }
  if (percentile && !slo) throw new InputError("--percentile says where the limits of --slo apply. Add --slo.");
  if (!options.stream) checkUnstreamedSlo(slo?.limits);
  const objective = slo ? { slo: slo.limits, percentile: percentile ?? "p99" } : null;
  const pricing = { targetRate, pricePerHour };
  const plan: SweepPlan = { axis, loads, objective, requests: numPrompts, durationS: duration, pricing };
  const choosesLengths = seeksLimit(plan) && !Array.isArray(loads) && !hasFixedLength(plan);
  plan.maxTimeS = options.maxTime ?? (choosesLengths ? DEFAULT_MAX_TIME_S : undefined);
  checkLoadOptions(optionsAtLoad(plan, options, highestLoad(loads)));
  if (axis === "rate" || numPrompts === undefined || numPrompts >= highestLoad(loads)) return plan;
  // A point with fewer requests than clients would never reach the concurrency that it is labelled with.
  if (!concurrency) return { ...plan, loads: { ...DEFAULT_RANGES.concurrency, to: numPrompts } };
  throw new InputError(`-n ${numPrompts} is too few for ${highestLoad(loads)} clients. Raise it, or drop it.`);
}
