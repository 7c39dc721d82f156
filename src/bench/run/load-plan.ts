import { availableParallelism } from "node:os";
import { InputError } from "../../errors.ts";
import { countInShard, type LoadPlan, plannedRequests } from "../load/plan.ts";
import { describeConcurrency, describeRate } from "../load-words.ts";
import type { LoadPattern } from "../record.ts";
import { counted, grouped, percent } from "../words.ts";
import type { Workload, WorkloadFacts } from "../workload/types.ts";
import { DEFAULT_SERVER_CONCURRENCY, type LoadOptions, type ServerBenchmarkOptions } from "./options.ts";

/** A thread timestamps about 50,000 chunks a second, which is this many streams at 200 tokens/s. */
const STREAMS_A_THREAD = 250;
const MOST_THREADS = 16;
/** A guess at how long a request lasts, and the default length of a run at a rate. */
const TYPICAL_S = 10;

type FlagsOfRun = LoadOptions & Partial<Pick<ServerBenchmarkOptions, "speed" | "stream">>;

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

/** Refuses flags that would do nothing to this workload. */
function checkUserFlags(options: FlagsOfRun, { pattern }: LoadPlan, workload: Workload): void {
  const { thinkTime, maxThinkTime, cancelRate, speed, stream } = options;
  if (cancelRate && stream === false)
    throw new InputError("--cancel-rate hangs up in the middle of a stream. Drop it, or --no-stream.");
  if (cancelRate && workload.warmUpAt(0).outputTokens === 0)
    throw new InputError("--cancel-rate needs streamed answers, which embeddings and rerank do not have. Drop it.");
  if (workload.multiTurn) return;
  if (speed !== undefined && pattern.kind === "rate")
    throw new InputError("--speed cannot be used with --rate, which replaces the dataset's times. Drop one.");
  if (maxThinkTime !== undefined)
    throw new InputError(
      "--max-think-time caps the waits between turns, and this workload has no later turns. Drop it.",
    );
  if (thinkTime && pattern.kind !== "concurrency") {
    throw new InputError(
      "--think-time waits between turns, or between one client's requests. Here a rate or a trace starts every " +
        "request. Add --turns, or drop it.",
    );
  }
}

export function planLoad(options: FlagsOfRun, workload: Workload, defaultConcurrency: number): LoadPlan {
  const { stagger, duration, warmup: warmUp, seed, shard, startAt: startAtMs } = options;
  const { thinkTime, maxThinkTime, cancelRate } = options;
  const { timed } = workload;
  if (timed && stagger !== undefined) throw new InputError("A trace has its own start times. Drop --stagger.");
  const schedule = parseRate(options) ?? (timed ? { kind: "trace" } : undefined);
  const plan: LoadPlan = {
    pattern: schedule ?? { kind: "concurrency", staggerMs: 1000 * (stagger ?? 0) },
    concurrency: options.concurrency ?? (schedule ? 0 : defaultConcurrency),
    durationMs: duration && 1000 * duration,
    warmUp,
    seed,
    thinkMs: thinkTime && { min: 1000 * thinkTime[0], max: 1000 * thinkTime[1] },
    maxThinkMs: maxThinkTime && 1000 * maxThinkTime,
    cancelRate,
    shard,
    startAtMs,
  };
  checkUserFlags(options, plan, workload);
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

function describePattern({ pattern, concurrency }: LoadPlan, { count, multiTurn }: WorkloadFacts): string {
  if (pattern.kind === "concurrency") {
    const stagger = pattern.staggerMs > 0 ? `, started over ${pattern.staggerMs / 1000} s` : "";
    return `${describeConcurrency(concurrency, count)}${stagger}`;
  }
  const limit = concurrency > 0 ? `, at most ${grouped(concurrency)} in flight` : "";
  return `${pattern.kind === "trace" ? "at the trace's times" : describeRate(pattern, multiTurn)}${limit}`;
}

export function describeLoad(plan: LoadPlan, workload: WorkloadFacts): string {
  const { warmUp, thinkMs, maxThinkMs, cancelRate } = plan;
  const parts = [
    describePattern(plan, workload),
    thinkMs && `think time ${[...new Set([thinkMs.min / 1000, thinkMs.max / 1000])].join(" to ")} s`,
    maxThinkMs !== undefined && `think time at most ${maxThinkMs / 1000} s`,
    cancelRate && `${percent(cancelRate)} cancelled`,
    warmUp > 0 && `after ${counted(warmUp, "warm-up request")} a client`,
  ];
  return parts.filter(Boolean).join(", ");
}
