import { parse } from "csv-parse/sync";
import { stringify } from "csv-stringify/sync";
import { lockSync } from "proper-lockfile";
import { type CsvCell, csvLine } from "../../bench/report/csv.ts";
import { InputError } from "../../errors.ts";
import { OutputFile } from "./file.ts";

/** The last column. A file has it only once one of its runs has a label. */
const LABEL = "label";

/** A lock that a killed process left is taken over after `stale` ms, which is well within the attempts. */
const LOCK = { stale: 5000, attempts: 3000, pauseMs: 10 };

// proper-lockfile ends the process on this signal unless it has another listener. A write past `ulimit -f` must only fail.
process.on("SIGXFSZ", () => {});

/** Waits for the lock, and returns the function that releases it. */
function lockFile(path: string): () => void {
  for (let attempt = 1; ; attempt++) {
    try {
      return lockSync(path, { realpath: false, stale: LOCK.stale });
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ELOCKED" || attempt === LOCK.attempts) throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, LOCK.pauseMs);
    }
  }
}

/** The file of `--csv`, which gets a row at a time. With `appends`, the constructor checks the existing header. */
export class CsvFile extends OutputFile {
  readonly #columns: string[];
  readonly #appends: boolean;
  #hasRow = false;
  /** Whether the header that was last written or read has the label column. */
  #hasLabels = false;

  constructor(path: string, columns: string[], appends = false) {
    super("--csv", path);
    this.#columns = columns;
    this.#appends = appends;
    if (appends) this.#checkHeader(this.read());
  }

  /** `label` is "" for a run without one, among others that have one. */
  addRow(cells: CsvCell[], label: string | undefined): void {
    const unlock = this.#lock();
    try {
      this.#addRow(cells, label);
      this.#hasRow = true;
    } finally {
      unlock?.();
    }
  }

  /** Other processes may be appending to the same file. */
  #lock(): (() => void) | undefined {
    try {
      return this.#appends && this.realPath ? lockFile(this.realPath) : undefined;
    } catch (error) {
      throw this.failure(error);
    }
  }

  #addRow(cells: CsvCell[], label: string | undefined): void {
    const earlier = this.#appends || this.#hasRow ? this.read() : "";
    this.#checkHeader(earlier);
    const gainsLabels = label !== undefined && !this.#hasLabels;
    this.#hasLabels ||= gainsLabels;
    const header = csvLine(this.#hasLabels ? [...this.#columns, LABEL] : this.#columns);
    const row = csvLine(this.#hasLabels ? [...cells, label] : cells);
    if (earlier.trim() === "" && (this.isRegular || !this.#hasRow)) this.replace(header + row);
    else if (gainsLabels) {
      const rows: string[][] = parse(earlier, {
        from: 2,
        skip_empty_lines: true,
        relax_column_count: true,
        record_delimiter: ["\r\n", "\n"],
      });
      this.replace(header + stringify(rows.map((each) => [...each, ""])) + row);
    } else this.append(earlier === "" || earlier.endsWith("\n") ? row : `\n${row}`);
  }

  #checkHeader(earlier: string): void {
    if (earlier.trim() === "") return;
    const header = earlier.split(/\r?\n/, 1).join().replaceAll('"', "");
    this.#hasLabels = header === [...this.#columns, LABEL].join();
    if (this.#hasLabels || header === this.#columns.join()) return;
    throw new InputError(
      `Can't append to ${this.path}: its columns are not this command's. Name another file, or drop --append to replace it.`,
    );
  }
}
