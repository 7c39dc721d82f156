import { dirname, relative, resolve, sep } from "node:path";
import { Mistakes } from "../../bench/experiment/document.ts";
import { readText } from "../../bench/experiment/file.ts";
import {
  type ExperimentContext,
  isFinished,
  listRuns,
  readRun,
  runExperiment,
  summarizeExperiment,
} from "../../bench/run/experiment.ts";
import { type ExperimentPlan, planExperiment } from "../../bench/run/experiment-plan.ts";
import type { Monitor } from "../../bench/run/monitor.ts";
import { listSecretParts, secretHider } from "../../bench/targets/secrets.ts";
import { counted, withoutControls } from "../../bench/words.ts";
import { InputError, messageOf } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { createFlagTable } from "../flags/experiment.ts";
import { DEFAULT_RESULTS_DIR, type FileFlags } from "../flags/results.ts";
import { withMonitor } from "../monitor.ts";
import { ExperimentFolder } from "../output/experiment-folder.ts";
import { openOverviewFiles, saveOverview } from "../output/overview.ts";
import { exitStatusOf } from "../output/runs.ts";

export interface ExperimentFlags extends FileFlags {
  dryRun?: boolean;
  fresh?: boolean;
  resultsDir?: string;
  strict?: boolean;
}

function hideInMessages(monitor: Monitor, hide: (text: string) => string): Monitor {
  return {
    ...monitor,
    debug: (message) => monitor.debug(hide(message)),
    info: (message) => monitor.info(hide(message)),
    warn: (message) => monitor.warnOnce(hide(message)),
    warnOnce: (message) => monitor.warnOnce(hide(message)),
    onProgress: (status) => monitor.onProgress({ ...status, label: hide(status.label) }),
  };
}

async function describePlan(plan: ExperimentPlan, isFresh: boolean, context: ExperimentContext): Promise<string> {
  const parts: string[] = [];
  const total = { runs: 0, finished: 0 };
  for (const server of plan.servers) {
    const runs = listRuns(server);
    if (!isFresh) for (const run of runs) run.saved = await readRun(run, context);
    const finished = runs.filter(isFinished);
    total.runs += runs.length;
    total.finished += finished.length;
    const rows = server.cells.map((cell) => {
      const done = finished.filter((run) => run.cell === cell).length;
      return `  ${cell.workload} / ${cell.load}: ${counted(cell.options.runs, "run")}${done > 0 ? `, ${done} finished` : ""}`;
    });
    parts.push([withoutControls(`${server.label}: ${server.shown}`), ...rows].join("\n"));
  }
  const kept = total.finished > 0 ? `, of which ${total.finished} finished before` : "";
  return `${parts.join("\n\n")}\n\n${counted(total.runs, "run")} on ${counted(plan.servers.length, "server")}${kept}.\n`;
}

/** `ownFlags` are those of the command line, which the file can't set. */
export async function runExperimentFile(path: string, flags: ExperimentFlags, ownFlags: string[]): Promise<number> {
  const text = await readText(path);
  let secrets: string[] = [];
  let hider = secretHider(secrets);
  const hide = (words: string) => hider(words);
  const folder = new ExperimentFolder(flags.resultsDir ?? DEFAULT_RESULTS_DIR, path, hide);
  const files = openOverviewFiles(flags, { "the experiment file": path });
  const identity = relative(folder.path, resolve(path));
  const fileFolder = dirname(resolve(path));
  const startFolder = process.cwd();

  async function run(monitor: Monitor): Promise<number> {
    // This makes every path in the file relative to it, whichever flag or command takes the path.
    process.chdir(fileFolder);
    function onSecrets(values: string[]): void {
      secrets = values.flatMap(listSecretParts);
      hider = secretHider(secrets);
    }
    const input = { text, identity, flags: createFlagTable(ownFlags), mistakes: new Mistakes(path), onSecrets };
    const plan = await planExperiment(input, monitor);
    const datasets = plan.servers.flatMap(({ cells }) => cells.map(({ options }) => options.dataset));
    files.refuseOverwriting(Object.fromEntries(datasets.map((each) => [`the dataset ${each}`, each])));
    const context = { store: folder, monitor, secrets };
    if (flags.dryRun) {
      process.stdout.write(hide(await describePlan(plan, flags.fresh ?? false, context)));
      return EXIT.done;
    }

    const unlock = await folder.lock();
    try {
      if (flags.fresh) for (const each of plan.servers.flatMap(listRuns)) folder.forget(each);
      const runs = await runExperiment(plan, context);
      const overview = summarizeExperiment(plan, runs, (reason) => hide(reason.replaceAll(folder.path + sep, "")));
      folder.saveOverview(overview, files);
      saveOverview(files, overview, { folder: folder.name });
      const left = runs.filter((each) => !isFinished(each)).length;
      if (left > 0) monitor.info(`${counted(left, "run")} did not finish. The same command tries only those again.`);
      if (monitor.wasInterrupted()) return EXIT.interrupted;
      const isAnswered = overview.workloads.every(({ best }) => best !== null);
      return isAnswered ? exitStatusOf(overview.verdict, flags.strict, files) : EXIT.failed;
    } finally {
      await unlock();
    }
  }

  try {
    return await withMonitor((monitor) => run(hideInMessages(monitor, hide)));
  } catch (error) {
    if (secrets.length === 0) throw error;
    // A new error, since the old one's stack and cause may hold a secret too.
    throw new (error instanceof InputError ? InputError : Error)(hide(messageOf(error)));
  } finally {
    process.chdir(startFolder);
  }
}
