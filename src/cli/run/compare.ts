import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { compareRuns } from "../../bench/compare/compare.ts";
import { benchmarkActionEntries, vllmResult } from "../../bench/compare/exports.ts";
import { comparisonJunit, comparisonMarkdown, comparisonText } from "../../bench/compare/formats.ts";
import { defaultMetrics } from "../../bench/compare/metrics.ts";
import { listResultFiles, type Run, readRuns } from "../../bench/compare/runs.ts";
import { refuseTailMetrics } from "../../bench/compare/slices.ts";
import type { Comparison } from "../../bench/compare/types.ts";
import { comparisonPage } from "../../bench/html/comparison.ts";
import type { ComparisonListener, Role } from "../../bench/run/compare.ts";
import { checkLoadOptions } from "../../bench/run/load-plan.ts";
import { toJsonResult } from "../../bench/saved/run-result.ts";
import { EXIT } from "../exit.ts";
import { type GateFlags, parseGateFlags } from "../flags/gate.ts";
import { withMonitor } from "../monitor.ts";
import { jsonText, optionalOutput } from "../output/file.ts";
import { RecordWriter } from "../output/record-writer.ts";
import { ResultFiles } from "../output/result-files.ts";
import { emptyFolder, ResultsFolder } from "../output/results-folder.ts";
import type { LiveFlags, SideArguments } from "./compare-sides.ts";

interface CompareFlags extends GateFlags {
  json?: string;
  html?: string;
  markdown?: string;
  junit?: string;
  vllmJson?: string;
  benchmarkAction?: string;
}

/** The flags of a comparison between two servers or engines. */
export interface LiveCompareFlags extends CompareFlags, LiveFlags {
  runs: number;
  save?: string;
}

/** Saves and prints a comparison, and gives the exit status. */
function finish(
  files: ResultFiles,
  comparison: Comparison,
  candidate: Run[],
  flags: CompareFlags,
  folder?: ResultsFolder,
): number {
  const json = () => jsonText(comparison);
  files.replace(folder?.file("comparison.json"), json);
  files.save({
    json,
    html: () => comparisonPage(comparison),
    markdown: () => comparisonMarkdown(comparison),
    junit: () => comparisonJunit(comparison, flags.inconclusive === "fail"),
    vllmJson: () => jsonText(vllmResult(candidate)),
    benchmarkAction: () => jsonText(benchmarkActionEntries(candidate, flags.metrics ?? defaultMetrics(candidate))),
  });
  files.announce(folder?.saved);
  files.print(comparisonText(comparison));

  // More runs would not settle an unfair comparison, so it may not be waved through as noise.
  const inconclusive = flags.inconclusive === "pass" && comparison.unfair.length > 0 ? undefined : flags.inconclusive;
  const outcome = comparison.decision === "inconclusive" ? (inconclusive ?? "inconclusive") : comparison.decision;
  if (files.hasFailed || outcome === "regression" || outcome === "fail") return EXIT.failed;
  return outcome === "pass" ? EXIT.done : EXIT.inconclusive;
}

export function compareSaved(baselinePath: string | undefined, candidatePath: string, flags: CompareFlags): number {
  const inputs = [baselinePath ?? [], candidatePath].flat().flatMap(listResultFiles);
  const files = new ResultFiles(flags, Object.fromEntries(inputs.map((path) => [`the result ${path}`, path])));
  const baseline = baselinePath === undefined ? undefined : readRuns(baselinePath);
  const candidate = readRuns(candidatePath);
  return finish(files, compareRuns(baseline, candidate, parseGateFlags(flags)), candidate.runs, flags);
}

/** Keeps each side's records in one file, and each run's result in the side's folder. */
function keepRuns(folder: ResultsFolder, save: string | undefined, files: ResultFiles): ComparisonListener {
  const writers: Partial<Record<Role, RecordWriter>> = {};
  return {
    beginRun: (role) => ({
      begin(about) {
        writers[role] ??= new RecordWriter([folder.file(`${role}.jsonl`)], files);
        writers[role].begin(about);
      },
      record: (record) => writers[role]?.record(record),
    }),
    endRun(role, turn, result) {
      writers[role]?.end(result);
      if (result.report.interrupted) return;
      const name = join(role, `${turn}.json`);
      for (const file of [folder.file(name), optionalOutput("--save", save && join(save, name))])
        files.replace(file, () => jsonText(toJsonResult(result)));
    },
  };
}

function temporaryFile(name: string): string {
  const folder = mkdtempSync(join(tmpdir(), "llmbench-"));
  process.once("exit", () => rmSync(folder, { recursive: true, force: true }));
  return join(folder, name);
}

export async function compareLiveSides(sides: SideArguments, flags: LiveCompareFlags): Promise<number> {
  const { runs, save, maxTime: maxTimeS } = flags;
  const gate = parseGateFlags(flags);
  checkLoadOptions(flags);
  if (maxTimeS !== undefined) refuseTailMetrics(gate);
  const files = new ResultFiles(flags, { "the dataset": flags.dataset });
  if (save !== undefined) for (const role of Object.keys(sides)) emptyFolder("--save", join(save, role));
  const folder = new ResultsFolder("compare", flags);
  const listener = keepRuns(folder, save, files);

  // Comparing saved results needs no HTTP client, so it is loaded only here.
  const [{ compareLive }, { chooseTargets }] = await Promise.all([
    import("../../bench/run/compare.ts"),
    import("./compare-sides.ts"),
  ]);
  const targets = chooseTargets(sides, flags, (name) => folder.file(name)?.path ?? temporaryFile(name));
  const options = { targets, run: flags, runs, maxTimeS, gate, listener };
  const compared = await withMonitor((monitor) => compareLive(options, monitor));
  if (!compared) return EXIT.interrupted;
  const status = finish(files, compared.comparison, compared.candidate, flags, folder);
  return compared.interrupted ? EXIT.interrupted : status;
}
