import { availableParallelism } from "node:os";
import { InputError } from "../../errors.ts";
import { countInShard, type LoadPlan, plannedRequests } from "../load/plan.ts";
import { describeConcurrency, describeRate } from "../load-words.ts";
import type { LoadPattern } from "../record.ts";
import { counted, grouped } from "../words.ts";
import type { Workload, WorkloadFacts } from "../workload/types.ts";
import { DEFAULT_SERVER_CONCURRENCY, type LoadOptions } from "./options.ts";

/** A thread timestamps about 50,000 chunks a second, which is this many streams at 200 tokens/s. */
const STREAMS_A_THREAD = 250;
const MOST_THREADS = 16;
/** A guess at how long a request lasts, and the default length of a run at a rate. */
const TYPICAL_S = 10;

function parseRate({ rate, arrival, burstiness, rampTo }: LoadOptions): LoadPattern | undefined {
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

/** Refuses what can be refused before anything is opened. */
export function checkLoadOptions(options: LoadOptions): void {
  parseRate(options);
}

/** How many requests to send, where neither a flag nor a file says. */
export function chooseRequestCount({ concurrency, rate }: LoadOptions): number {
  if (rate === undefined) return 2 * (concurrency ?? DEFAULT_SERVER_CONCURRENCY);
  return Math.max(2 * DEFAULT_SERVER_CONCURRENCY, Math.ceil(rate * TYPICAL_S));
}

function checkShard({ shard, concurrency }: LoadPlan, { count }: WorkloadFacts): void {
  const [fewest, what] = concurrency > 0 && concurrency < count ? [concurrency, "client"] : [count, "request"];
  if (!shard || shard.count <= fewest) return;
  throw new InputError(
    `${counted(fewest, what)} can't be shared among ${grouped(shard.count)} shards. Use fewer shards, or raise ` +
      `${what === "client" ? "--concurrency" : "-n"}, which counts those of all the shards.`,
  );
}

export function planLoad(options: LoadOptions, workload: WorkloadFacts, defaultConcurrency: number): LoadPlan {
  const { stagger, duration, warmup: warmUp, seed, shard, startAt: startAtMs } = options;
  const { timed } = workload;
  if (timed && stagger !== undefined) throw new InputError("A trace has its own start times. Drop --stagger.");
  const schedule = parseRate(options) ?? (timed ? { kind: "trace" } : undefined);
  const plan: LoadPlan = {
    pattern: schedule ?? { kind: "concurrency", staggerMs: 1000 * (stagger ?? 0) },
    concurrency: options.concurrency ?? (schedule ? 0 : defaultConcurrency),
    durationMs: duration && 1000 * duration,
    warmUp,
    seed,
    shard,
    startAtMs,
  };
  checkShard(plan, workload);
  return plan;
}

/** Half the cores are left for a server on the same machine, and for the report. */
export function chooseThreadCount(
  { workers }: LoadOptions,
  { concurrency, pattern, shard }: LoadPlan,
  { count }: WorkloadFacts,
) {
  const rate = pattern.kind === "rate" ? Math.max(pattern.perS, pattern.rampToPerS ?? 0) : STREAMS_A_THREAD / TYPICAL_S;
  const streams = countInShard(Math.min(count, concurrency || rate * TYPICAL_S), shard);
  const cores = Math.max(1, Math.floor(availableParallelism() / 2));
  const wanted = workers ?? Math.min(Math.ceil(streams / STREAMS_A_THREAD), cores, MOST_THREADS);
  return Math.max(1, Math.min(wanted, countInShard(Math.min(concurrency || count, count), shard)));
}

export function describeExtent(plan: LoadPlan, workload: Workload): string {
  const { durationMs, shard } = plan;
  const { count, requestCount, multiTurn } = workload;
  const bounds = [
    Number.isFinite(requestCount) &&
      counted(requestCount, "request") + (multiTurn ? ` in ${counted(count, "conversation")}` : ""),
    durationMs !== undefined && `${durationMs / 1000} s`,
  ];
  const whole = bounds.filter(Boolean).join(" or ");
  if (!shard) return whole;
  const own = plannedRequests(plan, workload);
  return `shard ${shard.index}/${shard.count}${Number.isFinite(own) ? ` (${counted(own, "request")})` : ""} of ${whole}`;
}

export function describeLoad({ pattern, concurrency, warmUp }: LoadPlan, { count, multiTurn }: WorkloadFacts): string {
  const warm = warmUp > 0 ? `, after ${counted(warmUp, "warm-up request")} a client` : "";
  if (pattern.kind === "concurrency") {
    const stagger = pattern.staggerMs > 0 ? `, started over ${pattern.staggerMs / 1000} s` : "";
    return `${describeConcurrency(concurrency, count)}${stagger}${warm}`;
  }
  const limit = concurrency > 0 ? `, at most ${grouped(concurrency)} in flight` : "";
  if (pattern.kind === "trace") return `at the trace's times${limit}${warm}`;
  return `${describeRate(pattern, multiTurn)}${limit}${warm}`;
}
