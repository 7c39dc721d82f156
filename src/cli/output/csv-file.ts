import { parse } from "csv-parse/sync";
import { stringify } from "csv-stringify/sync";
import { lockSync } from "proper-lockfile";
import { type CsvCell, csvLine, FORMAT_1_COLUMNS } from "../../bench/report/csv.ts";
import { InputError, messageOf } from "../../errors.ts";
import { OutputFile } from "./file.ts";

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

  constructor(path: string, columns: string[], appends = false) {
    super("--csv", path);
    this.#columns = columns;
    this.#appends = appends;
    if (appends) this.#readHeader(this.read());
  }

  addRows(rows: CsvCell[][]): void {
    const unlock = this.#lock();
    try {
      this.#addRows(rows);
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

  #addRows(added: CsvCell[][]): void {
    const earlier = this.#appends || this.#hasRow ? this.read() : "";
    const known = this.#readHeader(earlier);
    const first = known ?? this.#required;
    const columns = [...first, ...this.#columns.filter((name) => !first.includes(name))];
    const lines = added.map((cells) => csvLine(columns.map((name) => cells[this.#columns.indexOf(name)]))).join("");
    if (!known && (this.isRegular || !this.#hasRow)) this.replace(csvLine(columns) + lines);
    else if (known && known.length < columns.length) {
      const rows = this.#parse(earlier, { from: 2 });
      const widened = rows.map((each) => [...each, ...columns.slice(each.length).map(() => "")]);
      this.replace(csvLine(columns) + stringify(widened) + lines);
    } else this.append(earlier === "" || earlier.endsWith("\n") ? lines : `\n${lines}`);
  }

  get #required(): string[] {
    return this.#columns.filter((name) => FORMAT_1_COLUMNS.includes(name));
  }

  #parse(text: string, rows: { from: number } | { to: number }): string[][] {
    try {
      return parse(text, {
        ...rows,
        skip_empty_lines: true,
        relax_column_count: true,
        record_delimiter: ["\r\n", "\n"],
      });
    } catch (error) {
      throw this.#refusal(`it is not CSV with commas (${messageOf(error)})`);
    }
  }

  /** The columns of a file that has any. It gains those that it lacks with its next row, and keeps any others. */
  #readHeader(earlier: string): string[] | undefined {
    if (earlier.trim() === "") return undefined;
    const [header = []] = this.#parse(earlier, { to: 1 });
    if (
      this.#required.some((name, at) => header[at] !== name) ||
      FORMAT_1_COLUMNS.includes(header[this.#required.length] ?? "")
    )
      throw this.#refusal("its columns are not this command's");
    // A file that can't be widened is refused now, not after the run.
    if (this.#columns.some((name) => !header.includes(name))) this.#parse(earlier, { from: 2 });
    return header;
  }

  #refusal(cause: string): InputError {
    return new InputError(`Can't append to ${this.path}: ${cause}. Name another file, or drop --append to replace it.`);
  }
}
