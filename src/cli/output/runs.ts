import { runPage } from "../../bench/html/run.ts";
import { Trace } from "../../bench/html/trace.ts";
import type { RequestRecord } from "../../bench/record.ts";
import { csvCells, RUN_COLUMNS } from "../../bench/report/csv.ts";
import { definitionText } from "../../bench/report/definitions.ts";
import { pooledReport } from "../../bench/report/pooled.ts";
import { type Report, ReportBuilder } from "../../bench/report/report.ts";
import { reportText } from "../../bench/report/text.ts";
import { type RunDescription, type RunResult, toJsonResult } from "../../bench/saved/run-result.ts";
import type { Row } from "../../bench/words.ts";
import { EXIT } from "../exit.ts";
import type { ResultFlags } from "../flags/results.ts";
import { CsvFile } from "./csv-file.ts";
import { type Inputs, jsonText, OutputFile, optionalOutput, readerStream } from "./file.ts";
import { RecordWriter } from "./record-writer.ts";
import { Saver } from "./saving.ts";

/** Where the results of one or more runs go. Making one checks every path; a write that fails later spoils no other. */
export class RunOutputs {
  readonly #flags: Partial<ResultFlags>;
  readonly #csv: CsvFile | undefined;
  readonly #json: OutputFile | undefined;
  readonly #html: OutputFile | undefined;
  readonly #records: OutputFile | undefined;
  readonly #writer = new RecordWriter();
  #runs: number;
  #areSaved = false;
  /** The records of all runs, where there are to be several. */
  #pool: ReportBuilder | undefined;
  /** One a run, where there is a page to draw. */
  readonly #traces: Trace[] = [];
  readonly #saved = new Set<RunResult>();
  readonly #saver = new Saver();

  constructor(flags: Partial<ResultFlags> & { runs?: number }, inputs: Inputs) {
    this.#flags = flags;
    this.#runs = flags.runs ?? 1;
    this.#csv = flags.csv === undefined ? undefined : new CsvFile(flags.csv, RUN_COLUMNS, flags.append);
    this.#json = optionalOutput("--json", flags.json);
    this.#html = optionalOutput("--html", flags.html);
    this.#records = optionalOutput("--records", flags.records);
    OutputFile.checkDistinct(this.#files, inputs);
  }

  /** Comes before a run's first record. */
  begin(about: RunDescription): void {
    this.#writer.open(about);
    if (this.#runs > 1) this.#pool ??= new ReportBuilder(about.options);
    if (this.#html) this.#traces.push(new Trace());
  }

  /** In place of `begin`, for runs that ended long ago, whose records come in any order. */
  beginSaved(runs: RunDescription[]): void {
    this.#runs = runs.length;
    this.#areSaved = true;
    for (const about of runs) this.begin(about);
  }

  /** `run` counts from 0, and is the one begun last unless given. */
  record(record: RequestRecord, run = -1): void {
    this.#saver.attempt(this.#records, (file) => this.#writer.write(file, record));
    this.#pool?.add(record);
    this.#traces.at(run)?.add(record);
  }

  /** Saves and prints a run that has ended, so that a crash in the next one does not lose it. */
  save(result: RunResult): void {
    if (this.#saved.has(result)) return;
    const { report, setup, target, context } = result;
    this.#saver.attempt(this.#records, (file) => this.#writer.close(file, result));
    this.#saver.attempt(this.#csv, (file) => file.addRow(csvCells(result)));
    if (this.#saved.size > 0) this.#print("\n");
    this.#saved.add(result);
    const place: Row[] = this.#pool ? [["Run", `${this.#saved.size} of ${this.#runs}`]] : [];
    this.#print(reportText(report, [...place, ...setup], target));
    if (context.definitions) this.#print(`\n${definitionText(report, context.definitions)}`);
  }

  /** Saves and prints what remains, and gives the exit status. */
  finish(results: RunResult[]): number {
    for (const result of results) this.save(result);
    const first = results[0] as RunResult;
    const pooled = results.length > 1 ? this.#pooled(results) : undefined;
    const { settings, environment } = first.context;
    const json = pooled ? { ...pooled, settings, environment, runs: results.map(toJsonResult) } : toJsonResult(first);
    this.#saver.attempt(this.#json, (file) => file.replace(jsonText(json)));
    const drawn = results.map((result, at) => ({ ...result, trace: this.#traces[at] as Trace }));
    this.#saver.attempt(this.#html, (file) => file.replace(runPage(drawn, pooled)));
    if (pooled) this.#print(`\n${reportText(pooled, [["Runs", `all ${results.length}`]], [])}`);
    this.#saver.announce(this.#files);

    const { interrupted, verdict } = pooled ?? first.report;
    if (interrupted && !this.#areSaved) return EXIT.interrupted;
    const passed = verdict === "valid" || (verdict === "suspect" && !this.#flags.strict);
    return passed && !this.#saver.hasFailed ? EXIT.done : EXIT.failed;
  }

  get #files(): (OutputFile | undefined)[] {
    return [this.#csv, this.#json, this.#html, this.#records];
  }

  #pooled(results: RunResult[]): Report {
    const overlaid = (this.#pool as ReportBuilder).report({ maxErrorRate: 1 });
    return pooledReport(
      overlaid,
      results.map(({ report }) => report),
    );
  }

  #print(text: string): void {
    readerStream(this.#files).write(text);
  }
}
