import { availableParallelism } from "node:os";
import type { LoadPlan } from "../../bench/load/plan.ts";
import type { LoadShape } from "../../bench/record.ts";
import { counted, grouped } from "../../bench/words.ts";
import { InputError } from "../../errors.ts";
import { DEFAULT_CONCURRENCY, type LoadFlags } from "../flags/load.ts";

/** A thread stamps about 50,000 chunks a second, which is this many streams of the fastest kind. */
const STREAMS_A_THREAD = 250;
const MOST_THREADS = 16;
/** For want of better knowledge: how long a run at a rate lasts, and how long a request does. */
const TYPICAL_S = 10;

export function rateOf({ rate, arrival, burstiness, rampTo }: LoadFlags): LoadShape | undefined {
  if (rate === undefined) {
    const flag = (arrival && "--arrival") || (burstiness && "--burstiness") || (rampTo && "--ramp-to");
    if (flag) throw new InputError(`${flag} shapes a rate. Add --rate.`);
    return undefined;
  }
  if (arrival === "gamma" && !burstiness) throw new InputError("--arrival gamma needs --burstiness, such as 0.5.");
  if (arrival && arrival !== "gamma" && burstiness)
    throw new InputError(`--arrival ${arrival} has no --burstiness. Drop one.`);
  return {
    kind: "rate",
    perS: rate,
    burstiness: arrival === "constant" ? null : (burstiness ?? 1),
    rampToPerS: rampTo,
  };
}

/** How many requests to send, where neither a flag nor a file says. */
export function defaultCountOf({ concurrency, rate }: LoadFlags): number {
  if (concurrency !== undefined) return 2 * concurrency;
  return Math.max(2 * DEFAULT_CONCURRENCY, Math.ceil((rate ?? 0) * TYPICAL_S));
}

/** `timed` says that the workload has arrival times of its own. */
export function planOf(flags: LoadFlags, timed: boolean): LoadPlan {
  const { stagger, duration, warmup: warmUp, seed } = flags;
  if (timed && stagger !== undefined) throw new InputError("A trace has its own start times. Drop --stagger.");
  const schedule = rateOf(flags) ?? (timed ? { kind: "trace" } : undefined);
  return {
    shape: schedule ?? { kind: "concurrency", staggerMs: 1000 * (stagger ?? 0) },
    concurrency: flags.concurrency ?? (schedule ? 0 : DEFAULT_CONCURRENCY),
    durationMs: duration && 1000 * duration,
    warmUp,
    seed,
  };
}

/** Half the cores are left for a server on the same machine, and for the report. */
export function threadsFor({ workers }: LoadFlags, { concurrency, shape }: LoadPlan, count: number): number {
  const rate = shape.kind === "rate" ? Math.max(shape.perS, shape.rampToPerS ?? 0) : STREAMS_A_THREAD / TYPICAL_S;
  const streams = Math.min(count, concurrency || rate * TYPICAL_S);
  const cores = Math.max(1, Math.floor(availableParallelism() / 2));
  return Math.min(
    concurrency || count,
    count,
    workers ?? Math.min(Math.ceil(streams / STREAMS_A_THREAD), cores, MOST_THREADS),
  );
}

function gapsOf(burstiness: number | null): string {
  if (burstiness === null) return "constant";
  return burstiness === 1 ? "Poisson" : `gamma ${burstiness}`;
}

export function describeLoad({ shape, concurrency, warmUp }: LoadPlan): string {
  const warm = warmUp > 0 ? `, after ${counted(warmUp, "warm-up request")} a client` : "";
  if (shape.kind === "concurrency") {
    const stagger = shape.staggerMs > 0 ? `, started over ${shape.staggerMs / 1000} s` : "";
    return `concurrency ${grouped(concurrency)}${stagger}${warm}`;
  }
  const limit = concurrency > 0 ? `, at most ${grouped(concurrency)} in flight` : "";
  if (shape.kind === "trace") return `at the trace's times${limit}${warm}`;
  const ramp = shape.rampToPerS === undefined ? "" : ` to ${shape.rampToPerS}`;
  return `${shape.perS}${ramp} requests/s (${gapsOf(shape.burstiness)})${limit}${warm}`;
}
