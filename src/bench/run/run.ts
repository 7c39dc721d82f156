// One run: build the workload, plan the load, send it, and turn the records into a report.

import { setTimeout as sleep } from "node:timers/promises";
import type { Dataset } from "../datasets/dataset.ts";
import type { RunHooks } from "../load/driver.ts";
import { countClients, countInShard, type LoadPlan, plannedRequests } from "../load/plan.ts";
import { describeAnswers } from "../load-words.ts";
import type { RequestRecord, RunIdentity } from "../record.ts";
import { environment } from "../report/environment.ts";
import type { RunConditions } from "../report/findings/evidence.ts";
import { labelOf } from "../report/labels.ts";
import { type Report, ReportBuilder } from "../report/report.ts";
import { DEFAULT_SLOW_AFTER_MS } from "../report/slo.ts";
import type { RunDescription, RunResult } from "../saved/run-result.ts";
import { counted, grouped, type Row } from "../words.ts";
import type { PlannedWorkload } from "../workload/plan.ts";
import type { WorkloadOptions } from "../workload/types.ts";
import { buildWorkload } from "../workload/workload.ts";
import { openGpuSampler } from "./gpu/sampler.ts";
import { describeExtent, describeLoad, planLoad } from "./load-plan.ts";
import { type DescribeActivity, LiveMetrics, type Monitor } from "./monitor.ts";
import type { DatasetOptions, LoadOptions, RunOptions } from "./options.ts";
import type { Verifiable } from "./verify/verifier.ts";

/** A dataset, and the server or the engine that it is sent to. It is opened once, and run any number of times. */
export interface Benchmark {
  dataset: Dataset;
  /** Used where neither `concurrency` nor a schedule is given. */
  defaultConcurrency: number;
  /** The dataset's options, and what the target needs of its prompts. */
  workloadOptions(load: LoadOptions): WorkloadOptions;
  /** Sets the target up, calls `begin` once, and sends the workload with the hooks that `begin` returns. */
  send(run: PlannedRun, begin: (target: TargetInfo) => RunHooks): Promise<TargetResult>;
  /** Fetches the server's Prometheus page, if it has one. The in-process engine lacks this method. */
  readMetrics?(): Promise<string | undefined>;
  /** Given where it was opened with `verify`. */
  verifiable?: Verifiable | undefined;
  close(): Promise<void>;
}

export interface PlannedRun {
  options: RunOptions;
  workload: PlannedWorkload;
  plan: LoadPlan;
}

/** What is known of the target just before the first request. */
export interface TargetInfo extends Pick<RunConditions, "server"> {
  model: string;
  /** The report's first rows. */
  heading: Row[];
  /** Added to the description of the load. */
  loadNote?: string;
  /** The target's part of the result's `settings`. */
  settings: object;
  describeActivity: DescribeActivity;
}

/** What is known of a finished run beyond its records. */
export interface TargetResult {
  identity: RunIdentity;
  conditions: RunConditions;
  /** The target's own counters: `rows` for the text report, and `context` for the JSON result. */
  summarize?(report: Report): { rows: Row[]; context: object };
}

/** Receives a run's description and records while it goes on, so that they can be saved at once. */
export interface RunListener {
  begin(about: RunDescription): void;
  record(record: RequestRecord): void;
}

/** Connections are opened this long before `--start-at`. Opened sooner, they might be closed as idle. */
const CONNECT_LEAD_MS = { base: 1000, perClient: 1 };
/** A start this much after `--start-at` gets a warning. */
const LATE_START_MS = 100;

export function pickDatasetOptions(options: DatasetOptions): WorkloadOptions {
  const { maxPromptLen, maxTotalLen, shuffle, repeat, cacheBust, turns, speed, imageDir, timeUnit } = options;
  return { maxPromptLen, maxTotalLen, shuffle, repeat, cacheBust, turns, speed, imageDir, timeUnit };
}

export async function planRun(
  benchmark: Omit<Benchmark, "send" | "close">,
  options: RunOptions,
  monitor: Monitor,
): Promise<PlannedRun> {
  const { numPrompts, duration, maxTokens, seed, startAt, stagger = 0 } = options;
  const workload = await buildWorkload(benchmark.dataset, {
    ...benchmark.workloadOptions(options),
    count: numPrompts ?? (duration === undefined ? undefined : Number.POSITIVE_INFINITY),
    durationS: options.rate === undefined ? duration : undefined,
    maxTokens,
    seed,
    // Shards that start together must generate the same shared prefix.
    cacheKey: options.shard && startAt,
    onProgress: monitor.onProgress,
  });
  const plan = planLoad(options, workload, benchmark.defaultConcurrency);
  for (const notice of workload.notices) monitor.warnOnce(notice);
  if (workload.timed && plan.pattern.kind === "rate")
    monitor.warnOnce("--rate replaces the trace's times. Its lengths are kept.");
  if (duration !== undefined && stagger > duration)
    monitor.warnOnce(
      "The clients start over a longer time than --duration, so the last never send. Raise it, or stagger less.",
    );
  return { options, workload, plan };
}

function describeRun(
  benchmark: Benchmark,
  { options, workload, plan }: PlannedRun,
  target: TargetInfo,
): RunDescription {
  const { name: dataset, kind } = benchmark.dataset;
  const { turns, speed, inputsPerRequest } = benchmark.workloadOptions(options);
  const { model, heading, loadNote = "", server } = target;
  const { maxTokens, slo, slowAfter, maxErrorRate } = options;
  const label = options.label ?? labelOf({ ...target.settings, model });
  const load = [describeExtent(plan, workload), describeAnswers(maxTokens), describeLoad(plan, workload)];
  return {
    model,
    dataset,
    concurrency: countInShard(plan.concurrency, plan.shard),
    skippedRecords: workload.skipped,
    setup: [["Label", label], ...heading, ["Workload", `${dataset}: ${load.filter(Boolean).join(", ")}${loadNote}`]],
    settings: {
      label,
      ...target.settings,
      model,
      dataset,
      workload: workload.fingerprint,
      numPrompts: workload.count,
      multiTurn: workload.multiTurn,
      turns: turns === Number.POSITIVE_INFINITY ? "all" : turns,
      inputsPerRequest,
      speed,
      repeatedPrompts: workload.repeatedPrompts,
      maxTokens: maxTokens ?? null,
      concurrency: plan.concurrency,
      load: plan.pattern,
      durationS: options.duration ?? null,
      thinkTimeS: options.thinkTime,
      maxThinkTimeS: options.maxThinkTime,
      cancelRate: options.cancelRate,
      warmup: plan.warmUp,
      shard: plan.shard ?? null,
      seed: plan.seed,
      maxErrorRate,
      verify: plan.sample && benchmark.verifiable?.reference.name,
    },
    options: {
      slo,
      slowAfterMs: slowAfter === undefined ? DEFAULT_SLOW_AFTER_MS : 1000 * slowAfter,
      maxErrorRate,
      server,
      workloadChanges: workload.changes,
      syntheticPrompts: kind === "synthetic" || kind === "trace",
    },
  };
}

async function waitForStartTime({ plan, workload }: PlannedRun, signal: AbortSignal, monitor: Monitor): Promise<void> {
  if (plan.startAtMs === undefined) return;
  const leadMs = CONNECT_LEAD_MS.base + CONNECT_LEAD_MS.perClient * countClients(plan, workload);
  const waitMs = plan.startAtMs - Date.now() - leadMs;
  if (waitMs <= 0) return;
  monitor.info(`Starting at ${new Date(plan.startAtMs).toISOString()}.`);
  await sleep(waitMs, undefined, { signal }).catch(() => {});
}

/**
 * Makes one run, and saves nothing. A server gets prompts that it has not seen, and a model gets a fresh engine.
 * After Ctrl-C this result, and every later one, is `interrupted`, unless the run had ended and only its scoring stopped.
 */
export async function runBenchmark(
  benchmark: Benchmark,
  options: RunOptions,
  monitor: Monitor,
  listener?: RunListener,
): Promise<RunResult> {
  const run = await planRun(benchmark, options, monitor);
  const { plan, workload } = run;
  const verifier =
    benchmark.verifiable && options.verify !== undefined
      ? new (await import("./verify/verifier.ts")).Verifier(benchmark.verifiable, run, monitor)
      : undefined;
  plan.sample = await verifier?.prepare();
  const gpus = await openGpuSampler(options);
  let about!: RunDescription;
  let builder!: ReportBuilder;
  let lastEndMs = 0;
  let live: LiveMetrics | undefined;
  let endWarmUp = () => {};

  function begin(target: TargetInfo): RunHooks {
    about = describeRun(benchmark, run, target);
    builder = new ReportBuilder(about.options);
    listener?.begin(about);
    const signal = monitor.catchInterrupt();
    endWarmUp = monitor.beginWait(plan.warmUp > 0 ? "Warming up" : "Starting");
    return {
      signal,
      async onWarmedUp(failures) {
        endWarmUp();
        if (failures > 0) monitor.warn(`${counted(failures, "warm-up request")} failed.`);
        await waitForStartTime(run, signal, monitor);
        await gpus?.start();
        const extent = { requests: plannedRequests(plan, workload), durationMs: plan.durationMs };
        live = new LiveMetrics(monitor, extent, target.describeActivity);
      },
      onSampled: (sampled, record) => verifier?.add(sampled, record),
      onRecord(record) {
        builder.add(record);
        lastEndMs = Math.max(lastEndMs, record.endMs);
        listener?.record(record);
        live?.add(record);
      },
    };
  }
  const { identity, conditions, summarize } = await benchmark.send(run, begin).finally(() => {
    endWarmUp();
    live?.finish();
    return gpus?.stop();
  });

  const lateMs = identity.originMs - (plan.startAtMs ?? Number.POSITIVE_INFINITY);
  if (lateMs > LATE_START_MS)
    monitor.warn(`The run began ${grouped(lateMs / 1000, 1)} s after --start-at. Allow longer.`);
  const workloadChanges = [...workload.changes, ...(conditions.workloadChanges ?? [])];
  const gpu =
    gpus?.summarize(identity.originMs, identity.originMs + lastEndMs) ??
    (options.gpus ? { count: options.gpus } : conditions.gpu);
  const interrupted = monitor.wasInterrupted();
  const scores = await verifier?.finish();
  const reportOptions = {
    ...about.options,
    ...conditions,
    workloadChanges,
    gpu,
    scores,
    interrupted,
  };
  const report = builder.report(reportOptions);
  const { rows = [], context = {} } = summarize?.(report) ?? {};
  return {
    ...about,
    report,
    options: reportOptions,
    target: rows,
    context: {
      run: identity,
      peakMemoryBytes: process.resourceUsage().maxRSS * 1024,
      ...context,
      settings: about.settings,
      environment: environment(),
    },
  };
}

/** Yields the result of each of `options.runs` runs as it ends. Ctrl-C starts no further run. */
export async function* repeatBenchmark(
  benchmark: Benchmark,
  options: RunOptions & { runs: number },
  monitor: Monitor,
  listener?: RunListener,
): AsyncGenerator<RunResult> {
  for (let run = 0; run < options.runs; run++) {
    yield await runBenchmark(benchmark, options, monitor, listener);
    if (monitor.wasInterrupted()) return;
  }
}
