import type { RequestRecord } from "../../bench/record.ts";
import { CSV_HEADER, type CsvRun, csvRow, csvWidth } from "../../bench/report/csv.ts";
import { InputError, messageOf } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import type { ResultFlags } from "../flags/results.ts";
import { log } from "../log.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output-file.ts";

export interface RunResult extends CsvRun {
  /** What `--json` holds beside the report. */
  context: object;
  text: string;
}

/** Where a run's results go. Making one checks every path; a write that fails later spoils no other. */
export class RunOutputs {
  readonly #flags: ResultFlags;
  readonly #csv: OutputFile;
  readonly #json: OutputFile | undefined;
  readonly #records: OutputFile | undefined;
  readonly #failed = new Set<OutputFile>();

  constructor(flags: ResultFlags, dataset: string) {
    this.#flags = flags;
    this.#csv = new OutputFile("--csv", flags.csv);
    this.#json = optionalOutput("--json", flags.json);
    this.#records = optionalOutput("--records", flags.records);
    OutputFile.checkDistinct([this.#csv, this.#json, this.#records], { "the dataset": dataset });
    if (flags.append) this.#widthOf(this.#csv.read());
  }

  record(record: RequestRecord): void {
    this.#attempt(this.#records, (file) => file.stream(`${JSON.stringify(record)}\n`));
  }

  /** Saves and prints the result, and gives the exit status. */
  finish(result: RunResult): number {
    const { report, context, text } = result;
    this.#attempt(this.#csv, (file) => this.#saveRow(file, result));
    this.#attempt(this.#json, (file) => file.replace(jsonText({ ...report, ...context })));
    readerStream([this.#csv, this.#json, this.#records]).write(text);

    if (report.interrupted) return EXIT.interrupted;
    const passed = report.verdict === "valid" || (report.verdict === "suspect" && !this.#flags.strict);
    return passed && this.#failed.size === 0 ? EXIT.done : EXIT.failed;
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
    const earlier = this.#flags.append ? file.read() : "";
    const row = csvRow(run, this.#widthOf(earlier));
    if (earlier.trim() === "") file.replace(CSV_HEADER + row);
    else file.append(earlier.endsWith("\n") ? row : `\n${row}`);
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
