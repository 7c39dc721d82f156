import { listed } from "../../bench/words.ts";
import { InputError, messageOf } from "../../errors.ts";
import { log } from "../log.ts";
import { CsvFile } from "./csv-file.ts";
import { type Inputs, OutputFile, readerStream } from "./file.ts";

/** The flags that name a result file, but for `--csv`. */
const FLAGS = {
  json: "--json",
  html: "--html",
  markdown: "--markdown",
  records: "--records",
  junit: "--junit",
  vllmJson: "--vllm-json",
  benchmarkAction: "--benchmark-action",
};

type Format = keyof typeof FLAGS;
type Paths = Partial<Record<Format | "csv", string>> & { append?: boolean };

/** The files that a command writes. A write that fails is reported once, and spoils no other. */
export class ResultFiles {
  readonly csv: CsvFile | undefined;
  readonly named: Partial<Record<Format, OutputFile>> = {};
  readonly #written = new Set<OutputFile>();
  readonly #failed = new Set<OutputFile>();

  /** Checks every path, so that a wrong one is refused before the run. */
  constructor(paths: Paths = {}, inputs: Inputs = {}, csvColumns: string[] = []) {
    if (paths.append && paths.csv === undefined) throw new InputError("--append needs --csv.");
    this.csv = paths.csv === undefined ? undefined : new CsvFile(paths.csv, csvColumns, paths.append);
    for (const format of Object.keys(FLAGS) as Format[]) {
      const path = paths[format];
      if (path !== undefined) this.named[format] = new OutputFile(FLAGS[format], path);
    }
    this.refuseOverwriting(inputs);
  }

  get hasFailed(): boolean {
    return this.#failed.size > 0;
  }

  refuseOverwriting(inputs: Inputs): void {
    OutputFile.checkDistinct(this.#all, inputs);
  }

  /** Renders and writes each format that was asked for. */
  save(renderers: Partial<Record<Format, () => string>>): void {
    for (const [format, render] of Object.entries(renderers)) this.replace(this.named[format as Format], render);
  }

  replace(file: OutputFile | undefined, render: () => string): void {
    this.attempt(file, (to) => to.replace(render()));
  }

  attempt<File extends OutputFile>(file: File | undefined, write: (file: File) => void): void {
    if (!file || this.#failed.has(file)) return;
    try {
      write(file);
      this.#written.add(file);
    } catch (error) {
      this.#failed.add(file);
      log.error(messageOf(error));
    }
  }

  /** Prints text for people, on stderr if a file has taken stdout. */
  print(text: string): void {
    readerStream(this.#all).write(text);
  }

  /** Names the files that were saved, and the results folder, since it and the CSV are written unasked. */
  announce(folder?: string): void {
    const saved = this.#all.filter((file) => file.isRegular && this.#written.has(file) && !this.#failed.has(file));
    const paths = [...saved.map(({ path }) => path), ...(folder ? [folder] : [])];
    if (paths.length > 0) log.info(`Saved ${listed(paths)}`);
  }

  get #all(): OutputFile[] {
    return [...(this.csv ? [this.csv] : []), ...Object.values(this.named)];
  }
}
