import type { RequestRecord } from "../../bench/record.ts";
import type { RunDescription, RunResult } from "../../bench/saved/run-result.ts";
import type { OutputFile } from "./file.ts";
import type { ResultFiles } from "./result-files.ts";

const LINE_END = "}\n";

/**
 * Writes runs as JSON Lines, each run's opening on its first record and its closing on its last. Nobody knows which is
 * the last until the run ends, so a file has its last line amended, and a pipe is kept one record behind.
 */
export class RecordWriter {
  readonly #files: OutputFile[];
  readonly #results: ResultFiles;
  #opening: RunDescription | undefined;
  /** The run's newest line. */
  #newest: string | undefined;
  #records = 0;

  constructor(files: (OutputFile | undefined)[], results: ResultFiles) {
    this.#files = files.filter((file) => file !== undefined);
    this.#results = results;
  }

  begin(about: RunDescription): void {
    this.#opening = about;
    this.#records = 0;
  }

  record(record: RequestRecord): void {
    if (this.#files.length === 0) return;
    const line = `${JSON.stringify(this.#opening ? { ...record, opening: this.#opening } : record)}\n`;
    for (const file of this.#files) {
      const ready = file.isRegular ? line : this.#newest;
      if (ready) this.#results.attempt(file, () => file.stream(ready));
    }
    this.#opening = undefined;
    this.#newest = line;
    this.#records++;
  }

  end({ target, options, context }: RunResult): void {
    const line = this.#newest;
    this.#newest = undefined;
    if (line === undefined) return;
    const ending = `,"closing":${JSON.stringify({ records: this.#records, target, options, context })}${LINE_END}`;
    for (const file of this.#files) {
      this.#results.attempt(file, () =>
        file.isRegular ? file.amend(LINE_END.length, ending) : file.stream(line.slice(0, -LINE_END.length) + ending),
      );
    }
  }
}
