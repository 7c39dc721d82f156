import { createReadStream, statSync } from "node:fs";
import type { Comparison } from "../../bench/compare/types.ts";
import { comparisonPage } from "../../bench/html/comparison.ts";
import { sweepPage } from "../../bench/html/sweep.ts";
import type { ReportOptions } from "../../bench/report/report.ts";
import { readSavedJson } from "../../bench/saved/json-file.ts";
import { runsOf, surveyParts } from "../../bench/saved/parts.ts";
import { RecordFile, recordPaths, STDIN } from "../../bench/saved/record-file.ts";
import { SavedRun } from "../../bench/saved/saved-run.ts";
import type { Sweep } from "../../bench/sweep/types.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { checkUnstreamedSlo } from "../flags/slo.ts";
import { log } from "../log.ts";
import { OutputFile } from "../output/file.ts";
import { RunOutputs } from "../output/runs.ts";
import { withProgress } from "../progress-display.ts";
import type { ReportFlags } from "../report.ts";

async function isSavedJson(path: string): Promise<boolean> {
  if (path === STDIN || !statSync(path).isFile()) return false;
  // Reading the records reports a file that can't be read.
  const head = await createReadStream(path, { encoding: "utf8", end: 63 })
    .toArray()
    .catch(() => []);
  return /^\s*\{\s*"schema"/.test(head.join(""));
}

function drawSaved(path: string, isAlone: boolean, { html, ...others }: ReportFlags & { logLevel?: string }): number {
  const saved = readSavedJson(path);
  if (saved.kind !== "sweep" && saved.kind !== "comparison")
    throw new InputError(`${path} is a result, which has no requests in it. Give a file saved with --records.`);
  if (!isAlone || html === undefined || Object.keys(others).some((name) => name !== "logLevel"))
    throw new InputError(`${path} is a ${saved.kind}, which can only be drawn: llmbench report ${path} --html FILE`);
  const output = new OutputFile("--html", html);
  OutputFile.checkDistinct([output], { [path]: path });
  let page: string;
  try {
    page = saved.kind === "sweep" ? sweepPage(saved as Sweep) : comparisonPage(saved as Comparison);
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    throw new InputError(`${path} lacks part of a ${saved.kind}. Give the file as --json saved it.`, { cause: error });
  }
  output.replace(page);
  return EXIT.done;
}

function askedOptions({ slo, slowAfter, maxErrorRate }: ReportFlags): Partial<ReportOptions> {
  return {
    ...(slo && { slo }),
    ...(slowAfter !== undefined && { slowAfterMs: 1000 * slowAfter }),
    ...(maxErrorRate !== undefined && { maxErrorRate }),
  };
}

/** Runs are pooled as repeats of one another, which these are not. */
function warnOfPooling(runs: SavedRun[]): void {
  const loads = new Set(runs.map(({ identity: run }) => JSON.stringify([run.workload, run.concurrency, run.load])));
  if (loads.size > 1) log.warn("The runs differ in workload or load, so their figures together mix unlike things.");
  const endOf = ({ identity, parts }: SavedRun) => identity.originMs + Math.max(...parts.map((part) => part.lengthMs));
  if (runs.some((run, at) => at > 0 && run.identity.originMs < endOf(runs[at - 1] as SavedRun)))
    log.warn("Some runs were made at the same time, but their rates are not added: only shards (--shard) are merged.");
}

export async function runReport(given: string[], flags: ReportFlags): Promise<number> {
  const paths = given.flatMap(recordPaths);
  for (const path of paths) if (await isSavedJson(path)) return drawSaved(path, paths.length === 1, flags);
  if (flags.append && flags.csv === undefined) throw new InputError("--append needs --csv.");
  const outputs = new RunOutputs(flags, Object.fromEntries(paths.map((path) => [`the records in ${path}`, path])));

  const results = await withProgress(async (display) => {
    const files = paths.map((path) => new RecordFile(path));
    const surveyed = display.begin("Checking the records");
    const parts = await surveyParts(files, log.warn);
    surveyed();
    const runs = runsOf(parts).map((each) => new SavedRun(each, askedOptions(flags)));
    if (runs.some(({ identity }) => identity.streamed === false)) checkUnstreamedSlo(flags.slo);
    warnOfPooling(runs);
    for (const { message } of runs.flatMap(({ about }) => about.options.caveats ?? [])) log.warn(message);

    const places = new Map(runs.flatMap((run, at) => run.parts.map((part) => [part.run.id, at])));
    outputs.beginSaved(runs.map(({ about }) => about));
    const tallied = display.begin("Working out the figures");
    for (const file of files) {
      for await (const saved of file.records()) {
        const at = places.get(saved.run.id) as number;
        outputs.record((runs[at] as SavedRun).add(saved), at);
      }
    }
    tallied();
    return runs.map((run) => run.result());
  });
  return outputs.finish(results);
}
