import { join } from "node:path";
import { sweepPage } from "../../bench/html/sweep.ts";
import { SWEEP_CSV_HEADER, sweepCsvRow, sweepText } from "../../bench/sweep/formats.ts";
import type { Axis, Point, Sweep } from "../../bench/sweep/types.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output-file.ts";
import type { SweepFlags } from "../sweep.ts";
import type { RunOutputs, RunResult } from "./outputs.ts";
import { RecordWriter } from "./record-writer.ts";
import { emptyFolder, Saver } from "./saving.ts";

/** Where a sweep goes. Making one checks every path. */
export class SweepOutputs {
  readonly #flags: SweepFlags;
  readonly #axis: Axis;
  readonly #csv: OutputFile;
  readonly #json: OutputFile | undefined;
  readonly #html: OutputFile | undefined;
  readonly #saver = new Saver();
  readonly #writer = new RecordWriter();
  /** Of the point being measured. */
  #records: OutputFile | undefined;
  /** What goes before the next row. Undefined until the file has been started. */
  #csvLead: string | undefined;

  constructor(flags: SweepFlags, axis: Axis) {
    this.#flags = flags;
    this.#axis = axis;
    this.#csv = new OutputFile("--csv", flags.csv);
    this.#json = optionalOutput("--json", flags.json);
    this.#html = optionalOutput("--html", flags.html);
    OutputFile.checkDistinct(
      [this.#csv, this.#json, this.#html],
      flags.dataset === undefined ? {} : { "the dataset": flags.dataset },
    );
    const earlier = flags.append ? this.#csv.read() : "";
    if (earlier.trim() !== "") {
      if (earlier.split(/\r?\n/, 1)[0]?.replaceAll('"', "") !== SWEEP_CSV_HEADER.trim()) {
        throw new InputError(`Can't append to ${flags.csv}: it is not a sweep's. Name another file, or drop --append.`);
      }
      this.#csvLead = earlier.endsWith("\n") ? "" : "\n";
    }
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
    const { target, options, context } = result;
    this.#saver.attempt(this.#records, (file) => this.#writer.close(file, { target, options, context }));
    if (!point) return;
    const [row, lead] = [sweepCsvRow(this.#axis, point, result), this.#csvLead];
    this.#saver.attempt(this.#csv, (file) =>
      lead === undefined ? file.replace(SWEEP_CSV_HEADER + row) : file.append(lead + row),
    );
    this.#csvLead = "";
  }

  /** Saves and prints, and gives the exit status. With an objective, a load that fails is an answer and no fault. */
  finish(sweep: Sweep): number {
    const { points, objective, best, interrupted } = sweep;
    if (points.length > 0) {
      this.#saver.attempt(this.#json, (file) => file.replace(jsonText(sweep)));
      this.#saver.attempt(this.#html, (file) => file.replace(sweepPage(sweep)));
      readerStream([this.#csv, this.#json, this.#html]).write(sweepText(sweep));
    }
    if (interrupted) return EXIT.interrupted;
    const has = (verdict: string) => points.some(({ result }) => result.verdict === verdict);
    const isAnswered = objective ? best !== null : !has("invalid");
    return isAnswered && !(this.#flags.strict && has("suspect")) && !this.#saver.hasFailed ? EXIT.done : EXIT.failed;
  }
}
