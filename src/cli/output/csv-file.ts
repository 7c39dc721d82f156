import { type CsvCell, type CsvLayout, csvLine } from "../../bench/report/csv.ts";
import { InputError } from "../../errors.ts";
import { OutputFile } from "./file.ts";

/** The file of `--csv`, which gets a row at a time. Making one checks that it can be appended to, if it is to be. */
export class CsvFile extends OutputFile {
  readonly #layout: CsvLayout;
  readonly #appends: boolean;
  #hasRow = false;

  constructor(path: string, layout: CsvLayout, appends = false) {
    super("--csv", path);
    this.#layout = layout;
    this.#appends = appends;
    if (appends) this.#widthOf(this.read());
  }

  addRow(cells: CsvCell[]): void {
    const earlier = this.#appends || this.#hasRow ? this.read() : "";
    const row = csvLine(cells.slice(0, this.#widthOf(earlier)));
    if (!this.#hasRow && earlier.trim() === "") this.replace(csvLine(this.#layout.columns) + row);
    else this.append(earlier === "" || earlier.endsWith("\n") ? row : `\n${row}`);
    this.#hasRow = true;
  }

  #widthOf(earlier: string): number {
    const { columns, leastColumns } = this.#layout;
    if (earlier.trim() === "") return columns.length;
    const [header = ""] = earlier.split(/\r?\n/, 1);
    const names = header.replaceAll('"', "").split(",");
    if (names.length >= leastColumns && names.every((name, at) => name === columns[at])) return names.length;
    throw new InputError(
      `Can't append to ${this.path}: its columns are not this command's. Name another file, or drop --append to replace it.`,
    );
  }
}
