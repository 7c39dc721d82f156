import { DEFAULT_DATASET } from "../../bench/datasets/dataset.ts";
import { describeAnswers } from "../../bench/load-words.ts";
import { throughputText } from "../../bench/report/text.ts";
import { Backlog } from "../../bench/sweep/backlog.ts";
import { concludeSweep, loadName } from "../../bench/sweep/conclude.ts";
import { pointOf } from "../../bench/sweep/point.ts";
import { nextLoad, type SweepPlan, seeksEdge } from "../../bench/sweep/search.ts";
import type { Point } from "../../bench/sweep/types.ts";
import { listed } from "../../bench/words.ts";
import { InputError, messageOf } from "../../errors.ts";
import { DEFAULT_ENGINE_CONCURRENCY } from "../flags/load.ts";
import type { SamplingFlags } from "../flags/sampling.ts";
import { log } from "../log.ts";
import { measure } from "../measure/measure.ts";
import { openServer, type ServerSubject } from "../measure/server-subject.ts";
import type { Subject } from "../measure/subject.ts";
import { jsonOf, type RunResult } from "../output/runs.ts";
import { SweepOutputs } from "../output/sweep.ts";
import { type ProgressDisplay, withProgress } from "../progress-display.ts";
import type { SweepFlags } from "../sweep.ts";
import { requireRecovery, untilIdle } from "./sweep-drain.ts";
import { flagsAt, highestOf, sweepPlanOf } from "./sweep-plan.ts";

interface Sweeping {
  plan: SweepPlan;
  flags: SweepFlags;
  subject: Subject | ServerSubject;
  outputs: SweepOutputs;
  display: ProgressDisplay;
}

async function openModel(model: string, flags: SweepFlags, display: ProgressDisplay): Promise<Subject> {
  const [{ openEngine }, { refuseSwappedDataset }] = await Promise.all([
    import("../measure/engine-subject.ts"),
    import("./swapped.ts"),
  ]);
  if (flags.dataset !== undefined) refuseSwappedDataset("sweep", flags.dataset, model, flags);
  const maxBatchSize = flags.maxBatchSize ?? Math.max(DEFAULT_ENGINE_CONCURRENCY, highestOf(flags.concurrency ?? [1]));
  const engineFlags = { ...(flags as SweepFlags & SamplingFlags), maxBatchSize };
  const subject = await openEngine(flags.dataset ?? DEFAULT_DATASET, model, engineFlags, display);
  // A point may go round a small file, so its prompts are kept out of the prefix cache as a server's are.
  const remote = subject.dataset.kind === "file";
  return { ...subject, workloadOptions: (load) => ({ ...subject.workloadOptions(load), remote }) };
}

async function measureAt(
  load: number,
  previous: Point | undefined,
  { plan, flags, subject, outputs, display }: Sweeping,
) {
  const loadFlags = flagsAt(plan, flags, load);
  if ("readMetrics" in subject) {
    await untilIdle(subject, display);
    if (previous?.result.requests.failed) await requireRecovery(subject, loadFlags, display);
  }
  const backlog = plan.axis === "rate" ? new Backlog() : undefined;
  const recorder = outputs.recorder(load);
  const result = await measure(subject, loadFlags, {
    display,
    outputs: {
      ...recorder,
      record(record) {
        backlog?.add(record);
        recorder.record(record);
      },
    },
  });
  const point = result.report.interrupted ? undefined : pointOf(load, jsonOf(result), plan.objective, backlog);
  outputs.save(result, point);
  return { result, point };
}

function openingLine(plan: SweepPlan): string {
  const { axis, loads } = plan;
  if (Array.isArray(loads)) return `Sweeping ${axis} over ${listed(loads.map(String))}.`;
  const first = loadName(axis, loads.start ?? loads.from);
  const then = seeksEdge(plan) ? "a load fails, and then narrowing in" : "throughput levels off";
  return `Sweeping from ${first} to at most ${loads.to}, doubling until ${then}. Ctrl-C keeps the finished points.`;
}

function progressLine({ axis }: SweepPlan, { load, meets, misses, result }: Point): string {
  const outcome = meets ? "meets the objective" : listed(misses) || result.verdict;
  return `At ${loadName(axis, load)}: ${throughputText(result)}; ${outcome}`;
}

function namesOf({ setup, dataset }: RunResult, { numPrompts, duration, maxTokens }: SweepFlags) {
  const extent = [numPrompts && `${numPrompts} requests`, duration && `${duration} s`].filter(Boolean).join(" or ");
  return {
    subject: setup.flatMap(([label, value]) => (label === "Workload" ? [] : value)).join(", "),
    workload: [dataset, describeAnswers(maxTokens), extent && `${extent} a point`].filter(Boolean).join(", "),
  };
}

async function sweep(sweeping: Sweeping): Promise<number> {
  const { plan, flags, outputs } = sweeping;
  const points: Point[] = [];
  let names = { subject: "", workload: "" };
  const finish = (interrupted: boolean) => outputs.finish(concludeSweep(plan, points, { ...names, interrupted }));
  log.info(openingLine(plan));
  try {
    for (let load = nextLoad(plan, points); load !== undefined; load = nextLoad(plan, points)) {
      const { result, point } = await measureAt(load, points.at(-1), sweeping);
      if (!point && points.length === 0)
        log.warn("Interrupted before the first point had finished, so there is no result.");
      if (!point) return finish(true);
      points.push(point);
      names = namesOf(result, flags);
      log.info(progressLine(plan, point));
    }
  } catch (error) {
    finish(true);
    // Bad input is for when nothing ran.
    throw points.length > 0 && error instanceof InputError ? new Error(messageOf(error)) : error;
  }
  return finish(false);
}

/** Sweeps `model` in this process, or else the server at `--url`. */
export function runSweep(model: string | undefined, given: SweepFlags): Promise<number> {
  const plan = sweepPlanOf(given);
  const outputs = new SweepOutputs(given, plan.axis);
  // Only a count that the user gave can be too many for a file.
  const flags = { ...given, repeat: given.repeat ?? given.numPrompts === undefined };
  return withProgress(async (display) => {
    const subject = await (model === undefined
      ? openServer({ ...flags, url: flags.url as string }, display)
      : openModel(model, flags, display));
    try {
      if (subject.dataset.kind === "trace" && plan.axis === "concurrency") {
        throw new InputError("A trace has its own start times. Give --rate, to send its lengths at rates of yours.");
      }
      return await sweep({ plan, flags, subject, outputs, display });
    } finally {
      await subject.close();
    }
  });
}
