import { runPage, sideBySidePage } from "../../bench/html/run.ts";
import { Trace } from "../../bench/html/trace.ts";
import type { RequestRecord } from "../../bench/record.ts";
import { csvCells, RUN_COLUMNS } from "../../bench/report/csv.ts";
import { definitionText } from "../../bench/report/definitions.ts";
import { pooledReport } from "../../bench/report/pooled.ts";
import { type Report, ReportBuilder, worstVerdict } from "../../bench/report/report.ts";
import { reportText } from "../../bench/report/text.ts";
import { type ReportedGroup, type RunGroup, sideBySideRows } from "../../bench/saved/run-groups.ts";
import { type RunDescription, type RunResult, toJsonResult } from "../../bench/saved/run-result.ts";
import { textTable } from "../../bench/text-table.ts";
import type { Row } from "../../bench/words.ts";
import { EXIT } from "../exit.ts";
import type { ResultFlags } from "../flags/results.ts";
import { CsvFile } from "./csv-file.ts";
import { type Inputs, jsonText, OutputFile, optionalOutput, readerStream } from "./file.ts";
import { RecordWriter } from "./record-writer.ts";
import type { ResultsFolder } from "./results-folder.ts";
import { Saver } from "./saving.ts";

/** What `--json` saves of a run, or of repeats of one. */
function toJson(results: RunResult[], report: Report): object {
  const first = results[0] as RunResult;
  if (results.length === 1) return toJsonResult(first);
  const { settings, environment } = first.context;
  return { ...report, skippedRecords: first.skippedRecords, settings, environment, runs: results.map(toJsonResult) };
}

function toSideBySideJson(results: RunResult[], groups: ReportedGroup[]): object {
  return {
    schema: 1,
    kind: "side-by-side",
    verdict: worstVerdict(groups.map(({ report }) => report)),
    groups: groups.map(({ name, runs, report }) => ({ name, runs, result: report })),
    runs: results.map(toJsonResult),
  };
}

/** Where the results of one or more runs go. Making one checks every path; a write that fails later spoils no other. */
export class RunOutputs {
  readonly #flags: Partial<ResultFlags>;
  readonly #csv: CsvFile | undefined;
  readonly #json: OutputFile | undefined;
  readonly #html: OutputFile | undefined;
  readonly #records: OutputFile | undefined;
  readonly #folder: ResultsFolder | undefined;
  #writer: RecordWriter | undefined;
  #runs: number;
  /** Of saved runs only. Live runs are all repeats of one. */
  #groups: RunGroup[] | undefined;
  /** For each run, the records of all its repeats, where it has any. */
  readonly #pools: (ReportBuilder | undefined)[] = [];
  /** One a run, where there is a page to draw. */
  readonly #traces: Trace[] = [];
  /** Stands in the CSV for a missing label. A pipe's header can't gain the column later. */
  #noLabel: "" | undefined;
  readonly #saved = new Set<RunResult>();
  readonly #saver = new Saver();

  constructor(flags: Partial<ResultFlags> & { runs?: number }, inputs: Inputs, folder?: ResultsFolder) {
    this.#flags = flags;
    this.#runs = flags.runs ?? 1;
    this.#csv = flags.csv === undefined ? undefined : new CsvFile(flags.csv, RUN_COLUMNS, flags.append);
    this.#json = optionalOutput("--json", flags.json);
    this.#html = optionalOutput("--html", flags.html);
    this.#records = optionalOutput("--records", flags.records);
    this.#folder = folder;
    OutputFile.checkDistinct(this.#files, inputs);
  }

  /** Comes before a run's first record. */
  begin(about: RunDescription): void {
    this.#writer ??= new RecordWriter([this.#records, this.#folder?.file("records.jsonl")], this.#saver);
    this.#writer.begin(about);
    if (this.#runs > 1) this.#pools.push(this.#pools[0] ?? new ReportBuilder(about.options));
    if (this.#html) this.#traces.push(new Trace());
  }

  /** In place of `begin`, for runs that ended long ago, whose records come in any order. */
  beginSaved(runs: RunDescription[], groups: RunGroup[]): void {
    this.#runs = runs.length;
    this.#groups = groups;
    if (runs.some(({ settings }) => settings.label !== undefined)) this.#noLabel = "";
    if (this.#html) this.#traces.push(...runs.map(() => new Trace()));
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
    const { report, setup, target, context, settings } = result;
    this.#writer?.end(result);
    this.#saver.attempt(this.#csv, (file) => file.addRow(csvCells(result), settings.label ?? this.#noLabel));
    if (this.#saved.size > 0) this.#print("\n");
    this.#saved.add(result);
    const place: Row[] = this.#runs > 1 ? [["Run", `${this.#saved.size} of ${this.#runs}`]] : [];
    this.#print(reportText(report, [...place, ...setup], target, this.#flags));
    if (context.definitions) this.#print(`\n${definitionText(report, context.definitions)}`);
  }

  /** Saves and prints what remains, and gives the exit status. */
  finish(results: RunResult[]): number {
    for (const result of results) this.save(result);
    const groups = (this.#groups ?? [{ name: "", runs: [...results.keys()] }]).map((group) => ({
      ...group,
      report: this.#reportGroup(group, results),
    }));
    const only = groups.length === 1 ? groups[0]?.report : undefined;
    const json = jsonText(only ? toJson(results, only) : toSideBySideJson(results, groups));
    for (const file of [this.#json, this.#folder?.file("result.json")])
      this.#saver.attempt(file, (to) => to.replace(json));
    const { effectiveRps, strict } = this.#flags;
    const drawn = results.map((result, at) => ({ ...result, effectiveRps, trace: this.#traces[at] as Trace }));
    this.#saver.attempt(this.#html, (file) =>
      file.replace(only ? runPage(drawn, only) : sideBySidePage(drawn, groups)),
    );
    if (!only) this.#print(`\n${textTable(sideBySideRows(groups))}\n`);
    else if (results.length > 1)
      this.#print(`\n${reportText(only, [["Runs", `all ${results.length}`]], [], this.#flags)}`);
    this.#saver.announce(this.#files, this.#folder?.saved);

    if (only?.interrupted && !this.#groups) return EXIT.interrupted;
    const verdict = worstVerdict(groups.map(({ report }) => report));
    const passed = verdict === "valid" || (verdict === "suspect" && !strict);
    return passed && !this.#saver.hasFailed ? EXIT.done : EXIT.failed;
  }

  get #files(): (OutputFile | undefined)[] {
    return [this.#csv, this.#json, this.#html, this.#records];
  }

  #reportGroup({ runs }: RunGroup, results: RunResult[]): Report {
    const reports = runs.map((at) => (results[at] as RunResult).report);
    if (reports.length === 1) return reports[0] as Report;
    const pool = this.#pools[runs[0] as number] as ReportBuilder;
    return pooledReport(pool.report({ maxErrorRate: 1 }), reports);
  }

  #print(text: string): void {
    readerStream(this.#files).write(text);
  }
}
