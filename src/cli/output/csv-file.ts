import { type CsvCell, csvLine } from "../../bench/report/csv.ts";
import { InputError } from "../../errors.ts";
import { OutputFile } from "./file.ts";

/** The file of `--csv`, which gets a row at a time. With `appends`, the constructor checks the existing header. */
export class CsvFile extends OutputFile {
  readonly #columns: string[];
  readonly #appends: boolean;
  #hasRow = false;

  constructor(path: string, columns: string[], appends = false) {
    super("--csv", path);
    this.#columns = columns;
    this.#appends = appends;
    if (appends) this.#checkHeader(this.read());
  }

  addRow(cells: CsvCell[]): void {
    const earlier = this.#appends || this.#hasRow ? this.read() : "";
    this.#checkHeader(earlier);
    const row = csvLine(cells);
    if (!this.#hasRow && earlier.trim() === "") this.replace(csvLine(this.#columns) + row);
    else this.append(earlier === "" || earlier.endsWith("\n") ? row : `\n${row}`);
    this.#hasRow = true;
  }

  #checkHeader(earlier: string): void {
    const [header = ""] = earlier.split(/\r?\n/, 1);
    if (earlier.trim() === "" || header.replaceAll('"', "") === this.#columns.join()) return;
    throw new InputError(
      `Can't append to ${this.path}: its columns are not this command's. Name another file, or drop --append to replace it.`,
    );
  }
}
