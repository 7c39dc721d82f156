import { setTimeout as sleep } from "node:timers/promises";
import { clientsOf, type LoadPlan, plannedRequests, shareOf } from "../../bench/load/plan.ts";
import { describeAnswers } from "../../bench/load-words.ts";
import { environment } from "../../bench/report/environment.ts";
import { Tally } from "../../bench/report/report.ts";
import { counted, grouped, type Row } from "../../bench/words.ts";
import type { PlannedWorkload } from "../../bench/workload/plan.ts";
import { buildWorkload } from "../../bench/workload/workload.ts";
import type { LoadFlags } from "../flags/load.ts";
import { figureOptionsOf, type ResultFlags } from "../flags/results.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";
import type { RunOutputs, RunResult } from "../output/runs.ts";
import type { ProgressDisplay } from "../progress-display.ts";
import { VERSION } from "../version.ts";
import { LiveFigures } from "./live-figures.ts";
import { describeExtent, describeLoad, planOf } from "./load-plan.ts";
import type { Stage, Subject } from "./subject.ts";

export type MeasureFlags = LoadFlags & Pick<ResultFlags, "maxErrorRate" | "slo" | "slowAfter">;

export interface Watch {
  display: ProgressDisplay;
  /** Hears of the run as it goes. */
  outputs?: Pick<RunOutputs, "begin" | "record"> | undefined;
}

interface Trial {
  flags: MeasureFlags;
  workload: PlannedWorkload;
  plan: LoadPlan;
}

/** Before `--start-at`, to open connections in. Opened sooner, they might be closed as idle. */
const PREPARING_MS = { base: 1000, perClient: 1 };
/** A start this much after `--start-at` is worth a warning. */
const LATE_START_MS = 100;

const warned = new Set<string>();
/** Until the first run there is nothing to save, so Ctrl-C exits at once. */
let interruption: AbortSignal | undefined;

export function wasInterrupted(): boolean {
  return interruption?.aborted ?? false;
}

function warnOnce(notice: string): void {
  if (!warned.has(notice)) log.warn(notice);
  warned.add(notice);
}

function workloadOf(subject: Subject, flags: LoadFlags, display: ProgressDisplay): Promise<PlannedWorkload> {
  const { numPrompts, duration, maxTokens, seed, startAt } = flags;
  return buildWorkload(subject.dataset, {
    ...subject.workloadOptions(flags),
    count: numPrompts ?? (duration === undefined ? undefined : Number.POSITIVE_INFINITY),
    durationS: flags.rate === undefined ? duration : undefined,
    maxTokens,
    seed,
    // Shards that start together must spell a shared prefix alike.
    cacheKey: flags.shard && startAt,
    onProgress: display.update,
  });
}

async function untilNearStart({ plan, workload }: Trial, signal: AbortSignal): Promise<void> {
  if (plan.startAtMs === undefined) return;
  const waitMs = plan.startAtMs - Date.now() - PREPARING_MS.base - PREPARING_MS.perClient * clientsOf(plan, workload);
  if (waitMs <= 0) return;
  log.info(`Starting at ${new Date(plan.startAtMs).toISOString()}.`);
  await sleep(waitMs, undefined, { signal }).catch(() => {});
}

async function run(trial: Trial, stage: Stage, signal: AbortSignal, tally: Tally, { display, outputs }: Watch) {
  const { plan, workload } = trial;
  const warmedUp = display.begin(plan.warmUp > 0 ? "Warming up" : "Starting");
  let live: LiveFigures | undefined;
  const onWarmedUp = async (failures: number) => {
    warmedUp();
    if (failures > 0) log.warn(`${counted(failures, "warm-up request")} failed.`);
    await untilNearStart(trial, signal);
    const extent = { requests: plannedRequests(plan, workload), durationMs: plan.durationMs };
    live = new LiveFigures(display, extent, stage.activity);
  };
  try {
    return await stage.run({
      signal,
      onWarmedUp,
      onRecord(record) {
        tally.add(record);
        outputs?.record(record);
        live?.add(record);
      },
    });
  } finally {
    live?.finish();
  }
}

function settingsOf({ dataset }: Subject, { flags, workload, plan }: Trial, stage: Stage) {
  return {
    ...stage.settings,
    model: stage.model,
    dataset: dataset.name,
    workload: workload.fingerprint,
    numPrompts: workload.count,
    repeatedPrompts: workload.repeatedPrompts,
    maxTokens: flags.maxTokens ?? null,
    concurrency: plan.concurrency,
    load: plan.shape,
    durationS: flags.duration ?? null,
    warmup: plan.warmUp,
    shard: plan.shard ?? null,
    seed: plan.seed,
    maxErrorRate: flags.maxErrorRate,
  };
}

/**
 * One run, from workload to result. It saves nothing, and prints only progress and warnings. A server gets prompts that
 * it has not seen, and a model a fresh engine. After Ctrl-C the result, and any later one, is `interrupted`.
 */
export async function measure(subject: Subject, flags: MeasureFlags, watch: Watch): Promise<RunResult> {
  const workload = await workloadOf(subject, flags, watch.display);
  const plan = planOf(flags, workload, subject.defaultConcurrency);
  const trial = { flags, workload, plan };
  workload.notices.forEach(warnOnce);
  if (workload.timed && plan.shape.kind === "rate")
    warnOnce("--rate replaces the trace's times. Its lengths are kept.");
  if (flags.duration !== undefined && (flags.stagger ?? 0) > flags.duration)
    warnOnce(
      "The clients start over a longer time than --duration, so the last never send. Raise it, or stagger less.",
    );
  const stage = await subject.stage(workload, plan, flags);

  const { name: dataset } = subject.dataset;
  const parts = [describeExtent(plan, workload), describeAnswers(flags.maxTokens), describeLoad(plan, workload)];
  const load = `${dataset}: ${parts.filter(Boolean).join(", ")}${stage.loadNote ?? ""}`;
  const setup: Row[] = [...stage.heading, ["Workload", load]];
  const about = { model: stage.model, dataset, concurrency: shareOf(plan.concurrency, plan.shard), setup };
  const settings = settingsOf(subject, trial, stage);
  const asked = { ...figureOptionsOf(flags), maxErrorRate: flags.maxErrorRate, server: stage.server };
  watch.outputs?.begin({ ...about, settings, options: asked });

  interruption ??= interruptible();
  const tally = new Tally(asked);
  const { identity, circumstances, counts } = await run(trial, stage, interruption, tally, watch);
  const lateMs = identity.originMs - (plan.startAtMs ?? Number.POSITIVE_INFINITY);
  if (lateMs > LATE_START_MS) log.warn(`The run began ${grouped(lateMs / 1000, 1)} s after --start-at. Allow longer.`);

  const options = { ...asked, ...circumstances, interrupted: interruption.aborted };
  const report = tally.report(options);
  const { rows = [], context = {} } = counts?.(report) ?? {};
  return {
    ...about,
    report,
    options,
    target: rows,
    context: {
      run: identity,
      peakMemoryBytes: process.resourceUsage().maxRSS * 1024,
      ...context,
      settings,
      environment: { llmbench: VERSION, ...environment() },
    },
  };
}
