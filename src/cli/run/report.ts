import { isDeepStrictEqual } from "node:util";
import { comparisonMarkdown, comparisonText } from "../../bench/compare/formats.ts";
import { comparisonPage } from "../../bench/html/comparison.ts";
import { type DrawnRun, foldedRuns } from "../../bench/html/run.ts";
import { sweepPage } from "../../bench/html/sweep.ts";
import { buildOverview, findSharedObjective } from "../../bench/overview/overview.ts";
import { joinRuns, listObjectives, readSavedFile, type SavedFile } from "../../bench/overview/saved.ts";
import type { Overview, OverviewRun } from "../../bench/overview/types.ts";
import { labelOf } from "../../bench/report/labels.ts";
import { mergeChecksNotMade } from "../../bench/report/report.ts";
import { reportSavedRuns } from "../../bench/run/report.ts";
import { type FoundFile, findSavedFiles } from "../../bench/saved/find.ts";
import { RecordFile } from "../../bench/saved/record-file.ts";
import { fromJsonResult, toJsonResult } from "../../bench/saved/run-result.ts";
import { sweepMarkdown, sweepText } from "../../bench/sweep/formats.ts";
import type { SloTarget } from "../../bench/sweep/types.ts";
import { counted, listSome } from "../../bench/words.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import type { ResultFlags } from "../flags/results.ts";
import { log } from "../log.ts";
import { withMonitor } from "../monitor.ts";
import type { Inputs } from "../output/file.ts";
import { openOverviewFiles, saveOverview } from "../output/overview.ts";
import { ResultFiles } from "../output/result-files.ts";
import { exitStatusOf, RunOutputs } from "../output/runs.ts";

/** A value for each label. The one under `undefined` is for the rest. */
export type ByLabel = Map<string | undefined, number>;

/** A flag that is not given is taken from what was saved. */
export interface ReportFlags extends Partial<ResultFlags> {
  percentile?: SloTarget["percentile"];
  pricePerHour?: ByLabel;
  gpus?: ByLabel;
  title?: string;
}

const MOST_NAMED = 8;

/** A file that was found in a folder and is not llmbench's is named and skipped. One that the user named is refused. */
function readJsonFiles(found: FoundFile[]): SavedFile[] {
  const others = found.filter(({ kind }) => kind === "other").map(({ path }) => path);
  if (others.length > 0) log.info(`Skipped what is neither a result nor records: ${listSome(others, MOST_NAMED)}.`);
  return found.flatMap(({ path, kind, wasFound }) => {
    try {
      return kind === "json" ? readSavedFile(path) : [];
    } catch (error) {
      if (!wasFound || !(error instanceof InputError)) throw error;
      log.warn(`Skipped a file: ${error.message}`);
      return [];
    }
  });
}

/** Shows a sweep or a comparison as its own command did. */
function showAgain(file: SavedFile & { kind: "sweep" | "comparison" }, flags: ReportFlags, inputs: Inputs): number {
  const outputs = new ResultFiles(flags, inputs);
  let texts: string[];
  try {
    texts =
      file.kind === "sweep"
        ? [sweepPage, sweepMarkdown, sweepText].map((render) => render(file.saved))
        : [comparisonPage, comparisonMarkdown, comparisonText].map((render) => render(file.saved));
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    throw new InputError(`${file.path} lacks part of a ${file.kind}. Give the file as --json saved it.`, {
      cause: error,
    });
  }
  const [page = "", markdown = "", text = ""] = texts;
  outputs.save({ html: () => page, markdown: () => markdown });
  outputs.print(text);
  outputs.announce();
  return outputs.hasFailed ? EXIT.failed : EXIT.done;
}

function applyByLabel(
  runs: OverviewRun[],
  key: "pricePerHour" | "gpus",
  flag: string,
  values: ByLabel = new Map(),
): void {
  const nameOf = ({ server, result }: OverviewRun) => server ?? labelOf(result.settings);
  const labels = [...new Set(runs.map(nameOf))];
  const unknown = [...values.keys()].find((label) => label !== undefined && !labels.includes(label));
  if (unknown !== undefined)
    throw new InputError(
      `${flag} names "${unknown}", but no run has that label. The labels are ${listSome(labels, MOST_NAMED)}.`,
    );
  for (const run of runs) run[key] = values.get(nameOf(run)) ?? values.get(undefined) ?? run[key];
}

function chooseObjective(
  runs: OverviewRun[],
  files: SavedFile[],
  { slo, percentile }: ReportFlags,
): SloTarget | undefined {
  const saved = listObjectives(files);
  const percentiles = new Set(saved.map((each) => each.percentile));
  const statistic = percentile ?? (percentiles.size === 1 ? [...percentiles][0] : undefined) ?? "p99";
  if (slo) return { slo, percentile: statistic };
  const own = saved.length > 0 ? saved : runs.flatMap(({ result }) => result.goodput ?? []);
  const shared = findSharedObjective(own.map((each) => ({ slo: each.slo, percentile: statistic })));
  if (!shared && own.length > 0) log.warn("The runs had different SLOs, so none is applied. Give one with --slo.");
  if (!shared && percentile) throw new InputError("--percentile needs --slo.");
  return shared;
}

/** Only records can be judged again. A result keeps its verdict, and loses a goodput that was for another SLO. */
function keepAsJudged(runs: OverviewRun[], { slo, slowAfter, maxErrorRate }: ReportFlags): void {
  for (const run of runs) {
    if (slo && !isDeepStrictEqual(slo, run.result.goodput?.slo)) run.result = { ...run.result, goodput: null };
  }
  if (runs.length > 0 && (slowAfter ?? maxErrorRate) !== undefined)
    log.warn(
      `--slow-after and --max-error-rate need records, so they leave ${counted(runs.length, "result")} as saved.`,
    );
}

function setSideBySide(runs: OverviewRun[], files: SavedFile[], flags: ReportFlags): Overview {
  applyByLabel(runs, "pricePerHour", "--price-per-hour", flags.pricePerHour);
  applyByLabel(runs, "gpus", "--gpus", flags.gpus);
  if (runs.some(({ result }) => result.run.shard))
    log.warn(
      "Some results are of one shard, and show only its part of the load. Shards are merged from their records.",
    );
  const earlier = files.flatMap(({ kind, saved }) => (kind === "side-by-side" ? saved : []));
  const once = <T>(items: T[], keyOf: (item: T) => unknown) => [
    ...new Map(items.map((item) => [JSON.stringify(keyOf(item)), item])).values(),
  ];
  const comparisons = [
    ...earlier.flatMap((saved) => saved.comparisons ?? []),
    ...files.flatMap(({ kind, saved }) => (kind === "comparison" ? saved : [])),
  ];
  return buildOverview(runs, {
    title: flags.title ?? earlier.find((saved) => saved.runs.length === runs.length)?.title,
    objective: chooseObjective(runs, files, flags),
    failures: once(
      earlier.map((saved) => saved.failures ?? []),
      (failures) => failures,
    ).flat(),
    comparisons: once(comparisons, ({ baseline, candidate, summary }) => [baseline, candidate, summary]),
  });
}

export async function runReport(paths: string[], flags: ReportFlags): Promise<number> {
  const found = findSavedFiles(paths, flags.json);
  const files = readJsonFiles(found);
  const records = found.filter(({ kind }) => kind === "records");
  const inputs = Object.fromEntries([
    ...records.map(({ path }) => [`the records in ${path}`, path]),
    ...files.map(({ path }) => [`the result ${path}`, path]),
  ]);
  const asksToRank = [flags.percentile, flags.pricePerHour, flags.gpus, flags.title].some(Boolean);
  const alone = files.length === 1 && records.length === 0 && !asksToRank ? files[0] : undefined;
  const asksMore = [
    flags.slo,
    flags.csv,
    flags.append,
    flags.json,
    flags.strict,
    flags.slowAfter,
    flags.maxErrorRate,
  ].some((flag) => flag !== undefined);
  if ((alone?.kind === "sweep" || alone?.kind === "comparison") && !asksMore) return showAgain(alone, flags, inputs);

  // Which of the two is used is known only once the records have been read.
  const [sideBySide, outputs] = [openOverviewFiles(flags, inputs), new RunOutputs(flags, inputs)];
  const recordFiles = records.map(({ path, wasFound }) => new RecordFile(path, wasFound));
  const { results, groups, listQueueMisses } = await withMonitor((monitor) =>
    reportSavedRuns(recordFiles, flags, monitor, outputs),
  );
  const computed = results.map(toJsonResult);
  const fromRecords = computed.map((result, at) => ({ result, misses: listQueueMisses(at) }));
  const runs = joinRuns(fromRecords, files);
  if (runs.length === 0 && !files.some(({ kind }) => kind === "comparison" || kind === "side-by-side"))
    throw new InputError(`There is no result or whole record in ${listSome(paths, MOST_NAMED)}.`);
  const uncomputed = runs.filter(({ result }) => !computed.includes(result));
  const isOneRun = groups.length === 1 && uncomputed.length === 0 && !files.some(({ kind }) => kind !== "result");
  if (isOneRun && !asksToRank) return outputs.finish(results);
  keepAsJudged(uncomputed, flags);
  if (alone?.kind === "result" && !flags.slo) {
    const repeats = runs.map(({ result }) => fromJsonResult(result));
    return outputs.finish(repeats, { ...alone.saved, checksNotMade: mergeChecksNotMade([alone.saved]) });
  }

  const overview = setSideBySide(runs, files, flags);
  const drawn = outputs.addTraces(results);
  const pooled = groups
    .map(({ name, runs: members }) => ({
      name,
      runs: members.map((at) => runs.findIndex(({ result }) => result === computed[at])),
      result: outputs.pool(results, members),
      drawn: members.map((at) => drawn[at] as DrawnRun),
    }))
    .filter((group) => !group.runs.includes(-1));
  const details = pooled.flatMap(({ name, drawn, result }) =>
    drawn[0]?.trace ? [foldedRuns(name, drawn, result)] : [],
  );
  saveOverview(sideBySide, { ...overview, groups: pooled.map(({ drawn: _, ...group }) => group) }, { details });
  return exitStatusOf(overview.verdict, flags.strict, sideBySide);
}
