import { createReadStream, statSync } from "node:fs";
import type { Comparison } from "../../bench/compare/types.ts";
import { comparisonPage } from "../../bench/html/comparison.ts";
import { sweepPage } from "../../bench/html/sweep.ts";
import { reportSavedRuns } from "../../bench/run/report.ts";
import { readSavedJson } from "../../bench/saved/files.ts";
import { recordPaths, STDIN } from "../../bench/saved/record-file.ts";
import type { Sweep } from "../../bench/sweep/types.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import type { ResultFlags } from "../flags/results.ts";
import { withMonitor } from "../monitor.ts";
import { OutputFile } from "../output/file.ts";
import { RunOutputs } from "../output/runs.ts";

/** A flag that is not given is taken from the records. */
export type ReportFlags = Partial<ResultFlags>;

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

export async function runReport(given: string[], flags: ReportFlags): Promise<number> {
  const paths = given.flatMap(recordPaths);
  for (const path of paths) if (await isSavedJson(path)) return drawSaved(path, paths.length === 1, flags);
  if (flags.append && flags.csv === undefined) throw new InputError("--append needs --csv.");
  const outputs = new RunOutputs(flags, Object.fromEntries(paths.map((path) => [`the records in ${path}`, path])));
  return outputs.finish(await withMonitor((monitor) => reportSavedRuns(paths, flags, monitor, outputs)));
}
