import { join } from "node:path";
import { sweepPage } from "../../bench/html/sweep.ts";
import { SWEEP_COLUMNS, sweepCsvCells, sweepText } from "../../bench/sweep/formats.ts";
import type { Axis, Point, Sweep } from "../../bench/sweep/types.ts";
import { EXIT } from "../exit.ts";
import type { SweepFlags } from "../sweep.ts";
import { CsvFile } from "./csv-file.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "./file.ts";
import { RecordWriter } from "./record-writer.ts";
import type { RunOutputs, RunResult } from "./runs.ts";
import { emptyFolder, Saver } from "./saving.ts";

/** Where a sweep goes. Making one checks every path. */
export class SweepOutputs {
  readonly #flags: SweepFlags;
  readonly #axis: Axis;
  readonly #csv: CsvFile;
  readonly #json: OutputFile | undefined;
  readonly #html: OutputFile | undefined;
  readonly #saver = new Saver();
  readonly #writer = new RecordWriter();
  /** Of the point being measured. */
  #records: OutputFile | undefined;

  constructor(flags: SweepFlags, axis: Axis) {
    this.#flags = flags;
    this.#axis = axis;
    this.#csv = new CsvFile(flags.csv, SWEEP_COLUMNS, flags.append);
    this.#json = optionalOutput("--json", flags.json);
    this.#html = optionalOutput("--html", flags.html);
    OutputFile.checkDistinct(this.#files, { "the dataset": flags.dataset });
    if (flags.records !== undefined) emptyFolder("--records", flags.records);
  }

  /** Takes the records of the point at `load`. */
  recorder(load: number): Pick<RunOutputs, "begin" | "record"> {
    const folder = this.#flags.records;
    this.#records = optionalOutput("--records", folder && join(folder, `${this.#axis}-${load}.jsonl`));
    return {
      begin: (about) => this.#writer.open(about),
      record: (record) => this.#saver.attempt(this.#records, (file) => this.#writer.write(file, record)),
    };
  }

  /** An interrupted run makes no point, but its records are kept. */
  save(result: RunResult, point: Point | undefined): void {
    this.#saver.attempt(this.#records, (file) => this.#writer.close(file, result));
    if (point) this.#saver.attempt(this.#csv, (file) => file.addRow(sweepCsvCells(this.#axis, point, result)));
  }

  /** Saves and prints, and gives the exit status. With an objective, a load that fails is an answer and no fault. */
  finish(sweep: Sweep): number {
    const { points, objective, best, interrupted } = sweep;
    if (points.length > 0) {
      this.#saver.attempt(this.#json, (file) => file.replace(jsonText(sweep)));
      this.#saver.attempt(this.#html, (file) => file.replace(sweepPage(sweep)));
      this.#saver.announce(this.#files);
      readerStream(this.#files).write(sweepText(sweep));
    }
    if (interrupted) return EXIT.interrupted;
    const has = (verdict: string) => points.some(({ result }) => result.verdict === verdict);
    const isAnswered = objective ? best !== null : !has("invalid");
    return isAnswered && !(this.#flags.strict && has("suspect")) && !this.#saver.hasFailed ? EXIT.done : EXIT.failed;
  }

  get #files(): (OutputFile | undefined)[] {
    return [this.#csv, this.#json, this.#html];
  }
}
