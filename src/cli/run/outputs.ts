import type { RequestRecord } from "../../bench/record.ts";
import { CSV_HEADER, type CsvRun, csvRow, csvWidth } from "../../bench/report/csv.ts";
import { pooledReport } from "../../bench/report/pooled.ts";
import { type Report, Tally } from "../../bench/report/report.ts";
import { type Row, reportText } from "../../bench/report/text.ts";
import type { RunAbout, RunClosing } from "../../bench/saved/notes.ts";
import { InputError, messageOf } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { figureOptionsOf, type ResultFlags } from "../flags/results.ts";
import { log } from "../log.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output-file.ts";
import { RecordWriter } from "./record-writer.ts";

export interface RunResult extends CsvRun, RunClosing {
  /** What ran, for people. */
  setup: Row[];
}

function jsonOf({ report, context }: Pick<RunResult, "report" | "context">): object {
  return { ...report, ...context };
}

/** Where the results of one or more runs go. Making one checks every path; a write that fails later spoils no other. */
export class RunOutputs {
  readonly #flags: ResultFlags;
  readonly #csv: OutputFile;
  readonly #json: OutputFile | undefined;
  readonly #records: OutputFile | undefined;
  readonly #writer = new RecordWriter();
  /** The records of all runs, where there are to be several. */
  readonly #pool: Tally | undefined;
  readonly #saved = new Set<RunResult>();
  readonly #failed = new Set<OutputFile>();

  constructor(flags: ResultFlags, dataset: string) {
    this.#flags = flags;
    this.#csv = new OutputFile("--csv", flags.csv);
    this.#json = optionalOutput("--json", flags.json);
    this.#records = optionalOutput("--records", flags.records);
    OutputFile.checkDistinct([this.#csv, this.#json, this.#records], { "the dataset": dataset });
    if (flags.append) this.#widthOf(this.#csv.read());
    if ((flags.runs ?? 1) > 1) this.#pool = new Tally(figureOptionsOf(flags));
  }

  /** Comes before a run's first record. */
  begin(about: RunAbout): void {
    this.#writer.open(about);
  }

  record(record: RequestRecord): void {
    this.#attempt(this.#records, (file) => this.#writer.write(file, record));
    this.#pool?.add(record);
  }

  /** Saves and prints a run that has ended, so that a crash in the next one does not lose it. */
  save(result: RunResult): void {
    if (this.#saved.has(result)) return;
    const { report, setup, target, options, context } = result;
    this.#attempt(this.#records, (file) => this.#writer.close(file, { target, options, context }));
    this.#attempt(this.#csv, (file) => this.#saveRow(file, result));
    this.#saved.add(result);
    const place: Row[] = this.#pool ? [["Run", `${this.#saved.size} of ${this.#flags.runs}`]] : [];
    this.#print(`${this.#saved.size > 1 ? "\n" : ""}${reportText(report, [...place, ...setup], target)}`);
  }

  /** Saves and prints what remains, and gives the exit status. */
  finish(results: RunResult[]): number {
    for (const result of results) this.save(result);
    const first = results[0] as RunResult;
    const pooled = results.length > 1 ? this.#pooled(results) : undefined;
    const json = pooled
      ? { ...jsonOf({ report: pooled, context: first.context }), run: undefined, runs: results.map(jsonOf) }
      : jsonOf(first);
    this.#attempt(this.#json, (file) => file.replace(jsonText(json)));
    if (pooled) this.#print(`\n${reportText({ ...pooled, findings: [] }, [["Runs", `all ${results.length}`]], [])}`);

    const { interrupted, verdict } = pooled ?? first.report;
    if (interrupted) return EXIT.interrupted;
    const passed = verdict === "valid" || (verdict === "suspect" && !this.#flags.strict);
    return passed && this.#failed.size === 0 ? EXIT.done : EXIT.failed;
  }

  #pooled(results: RunResult[]): Report {
    const overlaid = (this.#pool as Tally).report({ maxErrorRate: this.#flags.maxErrorRate });
    return pooledReport(
      overlaid,
      results.map(({ report }) => report),
    );
  }

  #print(text: string): void {
    readerStream([this.#csv, this.#json, this.#records]).write(text);
  }

  #widthOf(earlier: string): number | undefined {
    const [header = ""] = earlier.split(/\r?\n/, 1);
    const width = csvWidth(header);
    if (header === "" || width !== undefined) return width;
    throw new InputError(
      `Can't append to ${this.#flags.csv}: its columns are not this command's. Name another file, or drop --append to replace it.`,
    );
  }

  #saveRow(file: OutputFile, run: CsvRun): void {
    const isFirst = this.#saved.size === 0;
    const earlier = this.#flags.append || !isFirst ? file.read() : "";
    const row = csvRow(run, this.#widthOf(earlier));
    if (isFirst && earlier.trim() === "") file.replace(CSV_HEADER + row);
    else file.append(earlier === "" || earlier.endsWith("\n") ? row : `\n${row}`);
  }

  #attempt(file: OutputFile | undefined, write: (file: OutputFile) => void): void {
    if (!file || this.#failed.has(file)) return;
    try {
      write(file);
    } catch (error) {
      this.#failed.add(file);
      log.error(messageOf(error));
    }
  }
}
