import type { RequestRecord } from "../../bench/record.ts";
import type { RunClosing, RunDescription } from "../../bench/saved/run-result.ts";
import type { OutputFile } from "./file.ts";

const LINE_END = "}\n";

/**
 * Writes runs as JSON Lines, each run's opening on its first record and its closing on its last. Nobody knows which is
 * the last until the run ends, so a file has its last line amended, and a pipe is kept one record behind.
 */
export class RecordWriter {
  #opening: RunDescription | undefined;
  /** The run's newest line. */
  #newest: string | undefined;
  #records = 0;

  open(about: RunDescription): void {
    this.#opening = about;
    this.#records = 0;
  }

  write(file: OutputFile, record: RequestRecord): void {
    const line = `${JSON.stringify(this.#opening ? { ...record, opening: this.#opening } : record)}\n`;
    const ready = file.isRegular ? line : this.#newest;
    this.#opening = undefined;
    this.#newest = line;
    this.#records++;
    if (ready) file.stream(ready);
  }

  close(file: OutputFile, { target, options, context }: RunClosing): void {
    const line = this.#newest;
    this.#newest = undefined;
    if (line === undefined) return;
    const ending = `,"closing":${JSON.stringify({ records: this.#records, target, options, context })}${LINE_END}`;
    if (file.isRegular) file.amend(LINE_END.length, ending);
    else file.stream(line.slice(0, -LINE_END.length) + ending);
  }
}
