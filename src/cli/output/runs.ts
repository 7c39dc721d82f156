import { type DrawnRun, runPage } from "../../bench/html/run.ts";
import { Trace } from "../../bench/html/trace.ts";
import type { RequestRecord } from "../../bench/record.ts";
import { csvCells, RUN_COLUMNS } from "../../bench/report/csv.ts";
import { definitionText } from "../../bench/report/definitions.ts";
import { pooledReport } from "../../bench/report/pooled.ts";
import { type Report, ReportBuilder, type Verdict } from "../../bench/report/report.ts";
import { reportText } from "../../bench/report/text.ts";
import type { RunGroup } from "../../bench/saved/run-groups.ts";
import { runMarkdown } from "../../bench/saved/run-markdown.ts";
import { type RunDescription, type RunResult, toJsonResult } from "../../bench/saved/run-result.ts";
import type { Row } from "../../bench/words.ts";
import { EXIT } from "../exit.ts";
import type { ResultFlags } from "../flags/results.ts";
import { type Inputs, jsonText } from "./file.ts";
import { RecordWriter } from "./record-writer.ts";
import { ResultFiles } from "./result-files.ts";
import type { ResultsFolder } from "./results-folder.ts";

/** What `--json` saves of a run, or of repeats of one. */
function toJson(results: RunResult[], report: Report): object {
  const first = results[0] as RunResult;
  if (results.length === 1) return toJsonResult(first);
  const { settings, environment } = first.context;
  return { ...report, skippedRecords: first.skippedRecords, settings, environment, runs: results.map(toJsonResult) };
}

/** A page of more runs than this has no timelines, which would make it too large to send. */
const MOST_TRACED = 12;

export function exitStatusOf(verdict: Verdict, strict: boolean | undefined, files: ResultFiles): number {
  const passed = verdict === "valid" || (verdict === "suspect" && !strict);
  return passed && !files.hasFailed ? EXIT.done : EXIT.failed;
}

/** Saves and prints a run, or its repeats. The constructor checks every path. */
export class RunOutputs {
  readonly #flags: Partial<ResultFlags>;
  readonly #files: ResultFiles;
  readonly #folder: ResultsFolder | undefined;
  #writer: RecordWriter | undefined;
  #runs: number;
  /** For each run, the records of all its repeats, where it has any. */
  readonly #pools: (ReportBuilder | undefined)[] = [];
  /** One a run, where there is a page to draw. */
  readonly #traces: Trace[] = [];
  readonly #saved = new Set<RunResult>();

  constructor(flags: Partial<ResultFlags> & { runs?: number }, inputs: Inputs, folder?: ResultsFolder) {
    this.#flags = flags;
    this.#runs = flags.runs ?? 1;
    this.#folder = folder;
    this.#files = new ResultFiles(flags, inputs, RUN_COLUMNS);
  }

  /** Comes before a run's first record. */
  begin(about: RunDescription): void {
    this.#writer ??= new RecordWriter([this.#files.named.records, this.#folder?.file("records.jsonl")], this.#files);
    this.#writer.begin(about);
    if (this.#runs > 1) this.#pools.push(this.#pools[0] ?? new ReportBuilder(about.options));
    if (this.#files.named.html) this.#traces.push(new Trace());
  }

  /** In place of `begin`, for runs that ended long ago, whose records come in any order. */
  beginSaved(runs: RunDescription[], groups: RunGroup[]): void {
    this.#runs = runs.length;
    if (this.#files.named.html && (groups.length === 1 || runs.length <= MOST_TRACED))
      this.#traces.push(...runs.map(() => new Trace()));
    for (const { runs: members } of groups.filter((group) => group.runs.length > 1)) {
      const pool = new ReportBuilder(runs[members[0] as number]?.options);
      for (const member of members) this.#pools[member] = pool;
    }
  }

  /** `run` counts from 0, and is the one begun last unless given. */
  record(record: RequestRecord, run = -1): void {
    this.#writer?.record(record);
    this.#pools.at(run)?.add(record);
    this.#traces.at(run)?.add(record);
  }

  /** Saves and prints a run that has ended, so that a crash in the next one does not lose it. */
  save(result: RunResult): void {
    if (this.#saved.has(result)) return;
    const { report, setup, target, context } = result;
    this.#writer?.end(result);
    this.#files.attempt(this.#files.csv, (csv) => csv.addRows([csvCells(result)]));
    if (this.#saved.size > 0) this.#files.print("\n");
    this.#saved.add(result);
    const place: Row[] = this.#runs > 1 ? [["Run", `${this.#saved.size} of ${this.#runs}`]] : [];
    this.#files.print(reportText(report, [...place, ...setup], target, this.#flags));
    if (context.definitions) this.#files.print(`\n${definitionText(report, context.definitions)}`);
  }

  /** Saves and prints what remains of a run or its repeats, and gives the exit status. */
  finish(results: RunResult[], report = this.pool(results, [...results.keys()])): number {
    this.#runs = Math.max(this.#runs, results.length);
    for (const result of results) this.save(result);
    const json = () => jsonText(toJson(results, report));
    this.#files.replace(this.#folder?.file("result.json"), json);
    this.#files.save({
      json,
      html: () => runPage(this.addTraces(results), report),
      markdown: () => runMarkdown(results, report, this.#flags),
    });
    if (results.length > 1)
      this.#files.print(`\n${reportText(report, [["Runs", `all ${results.length}`]], [], this.#flags)}`);
    this.#files.announce(this.#folder?.saved);
    return exitStatusOf(report.verdict, this.#flags.strict, this.#files);
  }

  addTraces(results: RunResult[]): DrawnRun[] {
    const { effectiveRps } = this.#flags;
    return results.map((result, at) => ({ ...result, effectiveRps, trace: this.#traces[at] }));
  }

  /** The report of the results at `members`, which are repeats of one run, over all their records. */
  pool(results: RunResult[], members: number[]): Report {
    const reports = members.map((at) => (results[at] as RunResult).report);
    if (reports.length === 1) return reports[0] as Report;
    const pool = this.#pools[members[0] as number] as ReportBuilder;
    return pooledReport(pool.report({ maxErrorRate: 1 }), reports);
  }
}
