// A sweep: one run at each of several loads, with the next load chosen from the points so far.
import { setTimeout as sleep } from "node:timers/promises";
import { InputError, messageOf } from "../../errors.ts";
import { isTimed } from "../datasets/dataset.ts";
import { arrivalNoun, describeAnswers } from "../load-words.ts";
import { throughputText } from "../report/text.ts";
import { type RunResult, toJsonResult } from "../saved/run-result.ts";
import { type MetricsReader, MetricsSampler } from "../server-metrics.ts";
import { concludeSweep, loadName, pointName } from "../sweep/conclude.ts";
import { judgeStep } from "../sweep/point.ts";
import { hasFixedLength, type SweepPlan, seeksLimit } from "../sweep/search.ts";
import { nextStep, type Step } from "../sweep/steps.ts";
import { PointTally } from "../sweep/tally.ts";
import type { MeasuredPoint, Point, Sweep } from "../sweep/types.ts";
import { counted, grouped, listed } from "../words.ts";
import type { Monitor } from "./monitor.ts";
import type { RunOptions } from "./options.ts";
import { type Benchmark, type RunListener, runBenchmark } from "./run.ts";
import { optionsAtLoad, type SweepOptions } from "./sweep-plan.ts";

/** Receives a sweep's results as they come, so that they can be saved at once. */
export interface SweepListener {
  beginPoint(load: number): RunListener;
  /** An interrupted run has a result, but makes no point. */
  endPoint(result: RunResult, point: Point | undefined): void;
  /** Called once at the end, also when an error ends the sweep early. */
  end(sweep: Sweep): void;
}

const DRAIN_POLL_MS = 100;
/** If the server's count of requests has not fallen for this long, they belong to other clients. */
const DRAIN_TIMEOUT_MS = 15_000;
const RECOVERY_ATTEMPTS = 3;
/** How long a search takes on a server that answers 10 to 20 requests a second. */
const USUAL_MINUTES = { least: 10, most: 40 };

/**
 * Waits until the server's metrics, if it has any, count no request. The server may still be working on requests that
 * the last point gave up on, and the next point must not pay for them.
 */
export async function waitUntilDrained(readMetrics: MetricsReader, monitor: Monitor): Promise<void> {
  const sampler = await MetricsSampler.start(readMetrics, DRAIN_POLL_MS);
  if (!sampler) return;
  const endWait = monitor.beginWait("Waiting for the server to drain");
  const open = () => (sampler.latest.running ?? 0) + (sampler.latest.waiting ?? 0);
  let fewest = { count: Number.POSITIVE_INFINITY, sinceMs: performance.now() };
  while (open() > 0 && !monitor.wasInterrupted() && performance.now() - fewest.sinceMs < DRAIN_TIMEOUT_MS) {
    if (open() < fewest.count) fewest = { count: open(), sinceMs: performance.now() };
    await sleep(DRAIN_POLL_MS);
  }
  await sampler.stop();
  endWait();
  if (open() > 0 && !monitor.wasInterrupted())
    monitor.warn(`The server is still busy with ${counted(open(), "request")}, which the next point shares it with.`);
}

/** Sends one request after a point with failures. If the server has died, every later load would seem too high. */
async function checkRecovered(benchmark: Benchmark, { maxTokens, seed }: RunOptions, monitor: Monitor): Promise<void> {
  const oneRequest = { concurrency: 1, numPrompts: 1, warmup: 0, maxErrorRate: 0, maxTokens, seed };
  for (let attempt = 1; ; attempt++) {
    const { report } = await runBenchmark(benchmark, oneRequest, monitor);
    if (report.interrupted || report.requests.completed > 0) return;
    if (attempt === RECOVERY_ATTEMPTS) {
      throw new Error(
        `The server no longer answers even a lone request, so the sweep ends. ${report.findings[0]?.message ?? ""}`,
      );
    }
    await sleep(attempt * 1000);
  }
}

function describeTime(seconds: number): string {
  return seconds < 120 ? `${grouped(Math.ceil(seconds))} s` : `${grouped(seconds / 60)} minutes`;
}

function describePlan(plan: SweepPlan): string {
  const { axis, loads, maxTimeS } = plan;
  if (Array.isArray(loads)) return `Sweeping ${axis} over ${listed(loads.map(String))}.`;
  const confirms = seeksLimit(plan) && !hasFixedLength(plan);
  const then = confirms ? "narrowing in and confirming the answer with a long run" : "narrowing in";
  const until = seeksLimit(plan) ? `a load fails, and then ${then}` : "throughput levels off";
  const { least, most } = USUAL_MINUTES;
  const isLong = confirms && Number(maxTimeS) > 60 * most;
  const usual = isLong ? `often takes ${least} to ${most} minutes, and ` : "";
  const quicker = isLong ? ` For a quick look, list the loads: ${axis === "rate" ? "--rate" : "-c"} 1,4,16.` : "";
  const time =
    maxTimeS === undefined ? "" : ` This ${usual}stops after about ${describeTime(maxTimeS)} at most (--max-time).`;
  return `Sweeping ${axis} from ${loads.start ?? loads.from} to at most ${loads.to}, doubling until ${until}.${time}${quicker} Ctrl-C keeps the finished points.`;
}

function describeLongRun({ axis }: SweepPlan, { stage, load, expectedS = 0 }: Step, multiTurn: boolean | undefined) {
  const task = stage === "confirm" ? "Confirming" : "Refining the limit at";
  return `${task} ${loadName(axis, load, multiTurn)}, for about ${describeTime(expectedS)}.`;
}

function describePoint({ axis }: SweepPlan, point: Point): string {
  const { meets, misses, result } = point;
  const outcome = meets ? "meets the SLO" : listed(misses) || result.verdict;
  return `At ${pointName(axis, point)}: ${throughputText(result)}; ${outcome}`;
}

function describeSetup({ setup, dataset, settings }: RunResult, { numPrompts, duration, maxTokens }: SweepOptions) {
  const extent = [numPrompts && counted(numPrompts, arrivalNoun(settings.multiTurn)), duration && `${duration} s`]
    .filter(Boolean)
    .join(" or ");
  return {
    subject: setup.flatMap(([label, value]) => (label === "Workload" ? [] : value)).join(", "),
    workload: [dataset, describeAnswers(maxTokens), extent && `${extent} a point`].filter(Boolean).join(", "),
  };
}

export async function sweepBenchmark(
  benchmark: Benchmark,
  plan: SweepPlan,
  options: SweepOptions,
  monitor: Monitor,
  listener: SweepListener,
): Promise<Sweep> {
  if (isTimed(benchmark.dataset) && plan.axis === "concurrency")
    throw new InputError("The dataset has its own start times. Give --rate, to send its requests at rates of yours.");
  const points: MeasuredPoint[] = [];
  const startedMs = performance.now();
  let setup = { subject: "", workload: "" };

  async function measurePoint(step: Step): Promise<MeasuredPoint | undefined> {
    const { stage, load, arrivals = options.numPrompts } = step;
    // The long runs each get their own lengths and arrivals, so that they are independent tests of the answer.
    const seed = options.seed + (stage === "search" ? 0 : points.length);
    const runOptions = optionsAtLoad(plan, { ...options, seed, numPrompts: arrivals }, load);
    if (stage !== "search") monitor.info(describeLongRun(plan, step, points[0]?.result.settings?.multiTurn));
    if (benchmark.readMetrics) {
      await waitUntilDrained(benchmark.readMetrics, monitor);
      if (points.at(-1)?.result.requests.failed) await checkRecovered(benchmark, runOptions, monitor);
    }
    const tally = new PointTally(plan.objective);
    const runListener = listener.beginPoint(load);
    const result = await runBenchmark(benchmark, runOptions, monitor, {
      begin: (about) => runListener.begin(about),
      record(record) {
        tally.add(record);
        runListener.record(record);
      },
    });
    const point = result.report.interrupted ? undefined : judgeStep(plan, step, toJsonResult(result), tally);
    listener.endPoint(result, point);
    if (point) setup = describeSetup(result, options);
    return point;
  }

  function end(interrupted: boolean, outOfTime = false): Sweep {
    const sweep = concludeSweep(plan, points, { ...setup, interrupted, outOfTime });
    listener.end(sweep);
    return sweep;
  }

  monitor.info(describePlan(plan));
  const next = () => nextStep(plan, points, (performance.now() - startedMs) / 1000);
  try {
    for (let step = next(); step !== undefined; step = next()) {
      if (step === "out of time") return end(false, true);
      const point = await measurePoint(step);
      if (!point && points.length === 0)
        monitor.warn("Interrupted before the first point had finished, so there is no result.");
      if (!point) return end(true);
      points.push(point);
      monitor.info(describePoint(plan, point));
      if (monitor.wasInterrupted()) return end(true);
    }
  } catch (error) {
    end(true);
    // An InputError says that nothing ran, which is no longer true after the first point.
    throw points.length > 0 && error instanceof InputError ? new Error(messageOf(error)) : error;
  }
  return end(false);
}
