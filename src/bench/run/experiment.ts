// Makes an experiment's runs, one server at a time. Every result is computed from saved records, so a run that was kept
// from earlier is judged as a new one is, under the file's present SLO.

import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { InputError, messageOf } from "../../errors.ts";
import { buildOverview } from "../overview/overview.ts";
import type { FailedRun, Overview, OverviewRun } from "../overview/types.ts";
import { throughputText } from "../report/text.ts";
import { RecordFile } from "../saved/record-file.ts";
import { type JsonResult, type RunResult, toJsonResult } from "../saved/run-result.ts";
import { SCORING_INTERRUPTED } from "../scores.ts";
import { counted } from "../words.ts";
import type { Cell, ExperimentPlan, PlannedServer } from "./experiment-plan.ts";
import { type LaunchedServer, launchServer } from "./launch.ts";
import type { Monitor } from "./monitor.ts";
import { reportSavedRuns } from "./report.ts";
import { type RunListener, runBenchmark } from "./run.ts";
import { openServerBenchmark } from "./server.ts";

/** One repeat of a cell, from 1. */
export interface ExperimentRun {
  cell: Cell;
  repeat: number;
  /** Absent until the run has been made to its end. */
  saved?: OverviewRun | undefined;
  failure?: string;
}

/** Where an experiment's files go. */
export interface ExperimentStore {
  recordsPath(run: ExperimentRun): string;
  logPath(server: string): string;
  /** Replaces the run's records. `end` throws if they could not be written. */
  write(run: ExperimentRun): RunListener & { end(result: RunResult): void; close(): void };
  saveResult(run: ExperimentRun, result: JsonResult): void;
}

export interface ExperimentContext {
  store: ExperimentStore;
  monitor: Monitor;
  /** Hidden in the servers' logs. */
  secrets: string[];
}

/** Requests fail a moment before their server is known to have exited. */
const DEATH_NOTICE_MS = 500;

/** Each repeat covers all of a server's cells before the next begins, so that drift shows as noise in every cell. */
export function listRuns({ cells }: PlannedServer): ExperimentRun[] {
  return cells
    .flatMap((cell) => Array.from({ length: cell.options.runs }, (_, index) => ({ cell, repeat: index + 1 })))
    .sort((a, b) => a.repeat - b.repeat);
}

function nameRun({ cell: { server, workload, load, options }, repeat }: ExperimentRun): string {
  return [server, workload, load].join(" / ") + (options.runs > 1 ? ` (run ${repeat} of ${options.runs})` : "");
}

export function isFinished({ saved }: ExperimentRun): boolean {
  return saved !== undefined && saved.result.verdict !== "invalid";
}

/** Undefined where the records are missing, damaged or cut short. */
export async function readRun(
  run: ExperimentRun,
  { store, monitor }: ExperimentContext,
): Promise<OverviewRun | undefined> {
  const { server, commandHash, workload, load, options } = run.cell;
  const path = store.recordsPath(run);
  if (!existsSync(path)) return undefined;
  const silent = { ...monitor, warn() {} };
  const saved = await reportSavedRuns([new RecordFile(path)], options, silent).catch((error) => {
    if (!(error instanceof InputError)) throw error;
  });
  const [only, ...others] = saved?.results ?? [];
  if (!only || others.length > 0 || only.report.interrupted || only.options.caveats?.length) return undefined;
  // Its answers were not kept, so only a new run can verify them.
  if (only.options.scores?.problem === SCORING_INTERRUPTED) return undefined;
  const result = toJsonResult(only);
  const replica = { pricePerHour: options.pricePerHour, gpus: result.gpu?.count };
  return { result, server, commandHash, workload, load, ...replica, misses: saved?.listQueueMisses(0) };
}

async function measure(
  run: ExperimentRun,
  url: string,
  signal: AbortSignal,
  context: ExperimentContext,
): Promise<void> {
  const monitor = { ...context.monitor, catchInterrupt: () => signal, wasInterrupted: () => signal.aborted };
  // Without the SLO, which is applied when the records are read.
  const options = { ...run.cell.options, url, label: run.cell.server, slo: undefined };
  const writer = context.store.write(run);
  try {
    const benchmark = await openServerBenchmark(options, monitor);
    try {
      if (!signal.aborted) writer.end(await runBenchmark(benchmark, options, monitor, writer));
    } finally {
      await benchmark.close();
    }
  } finally {
    writer.close();
  }
}

function describeResult(result: JsonResult): string {
  const { verdict, requests, findings } = result;
  const codes = findings.length > 0 ? ` (${findings.map(({ code }) => code).join(", ")})` : "";
  return `${counted(requests.completed, "request")}, ${throughputText(result)}: ${verdict}${codes}`;
}

/** Throws if the server can't go on, which fails the runs that it has left. */
async function runOnOneServer(
  { label, launch }: PlannedServer,
  runs: ExperimentRun[],
  announce: (run: ExperimentRun) => void,
  context: ExperimentContext,
): Promise<void> {
  const { store, monitor, secrets } = context;
  const interrupt = monitor.catchInterrupt();
  let server: LaunchedServer | undefined;
  if (launch) {
    monitor.info(`Starting ${label}`);
    const endWait = monitor.beginWait(label);
    server = await launchServer({ ...launch, logPath: store.logPath(label), secrets, signal: interrupt }).finally(
      endWait,
    );
  }
  const death = new AbortController();
  server?.exited.then(() => death.abort());
  const signal = AbortSignal.any([interrupt, death.signal]);
  try {
    for (const run of runs) {
      if (interrupt.aborted) return;
      announce(run);
      run.saved = undefined;
      try {
        await measure(run, server?.url ?? (run.cell.options.url as string), signal, context);
        run.saved = await readRun(run, context);
      } catch (error) {
        run.failure = messageOf(error);
      }
      if (server && !isFinished(run) && !interrupt.aborted) await Promise.race([server.exited, sleep(DEATH_NOTICE_MS)]);
      const dead = server?.isRunning() === false ? server : undefined;
      // The death says more than the failed requests that it caused.
      if (dead && !isFinished(run)) Object.assign(run, { saved: undefined, failure: undefined });
      if (run.saved) store.saveResult(run, run.saved.result);
      if (dead) throw new Error(await dead.describeExit());
      if (run.saved) monitor.info(`  ${describeResult(run.saved.result)}`);
      else if (!interrupt.aborted) {
        run.failure ??= "The run sent no request.";
        monitor.info(`  Failed: ${run.failure}`);
      }
    }
  } finally {
    await server?.stop();
  }
}

/** Makes the runs that are not finished yet. A failure is kept with its run, and Ctrl-C leaves the rest unmade. */
export async function runExperiment(plan: ExperimentPlan, context: ExperimentContext): Promise<ExperimentRun[]> {
  const { store, monitor } = context;
  const byServer = plan.servers.map((server) => ({ server, runs: listRuns(server) }));
  const all = byServer.flatMap(({ runs }) => runs);
  for (const run of all) run.saved = await readRun(run, context);
  const kept = all.filter(isFinished).length;
  if (kept > 0)
    monitor.info(`Kept ${kept} of ${counted(all.length, "run")} from before. To measure them again, add --fresh.`);

  let done = kept;
  const interrupt = monitor.catchInterrupt();
  for (const { server, runs } of byServer) {
    // A run that failed before goes last. If it kills its server again, the others have had their turn.
    const wasTried = (run: ExperimentRun) => Number(existsSync(store.recordsPath(run)));
    const left = runs.filter((run) => !isFinished(run)).sort((a, b) => wasTried(a) - wasTried(b));
    if (left.length === 0 || interrupt.aborted) continue;
    let place = done;
    try {
      await runOnOneServer(server, left, (run) => monitor.info(`[${++place}/${all.length}] ${nameRun(run)}`), context);
    } catch (error) {
      if (interrupt.aborted) break;
      monitor.warn(`${server.label}: ${messageOf(error)}`);
      for (const run of left) if (!run.saved) run.failure ??= messageOf(error);
    }
    done += left.length;
  }
  return all;
}

/** `clean` makes a failure's message fit to be saved. */
export function summarizeExperiment(
  { title, objective }: ExperimentPlan,
  runs: ExperimentRun[],
  clean: (reason: string) => string,
): Overview {
  const failures = runs.flatMap(({ cell: { server, workload, load }, saved, failure }): FailedRun[] =>
    saved ? [] : [{ server, workload, load, reason: clean(failure ?? "The experiment was interrupted.") }],
  );
  return buildOverview(
    runs.flatMap(({ saved }) => saved ?? []),
    { title, objective, failures },
  );
}
