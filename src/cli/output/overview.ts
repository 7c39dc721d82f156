import type { Content } from "../../bench/html/markup.ts";
import { overviewPage } from "../../bench/html/overview.ts";
import { OVERVIEW_COLUMNS, overviewCsvRows } from "../../bench/overview/csv.ts";
import { overviewMarkdown, overviewText } from "../../bench/overview/formats.ts";
import type { Overview } from "../../bench/overview/types.ts";
import { InputError } from "../../errors.ts";
import type { FileFlags } from "../flags/results.ts";
import { CsvFile } from "./csv-file.ts";
import { type Inputs, jsonText, OutputFile, optionalOutput, readerStream } from "./file.ts";
import { Saver } from "./saving.ts";

/** Saves and prints runs side by side. The constructor checks every path. */
export class OverviewOutputs {
  readonly saver = new Saver();
  readonly #csv: CsvFile | undefined;
  readonly #json: OutputFile | undefined;
  readonly #html: OutputFile | undefined;
  readonly #markdown: OutputFile | undefined;

  constructor(flags: FileFlags, inputs: Inputs) {
    if (flags.append && flags.csv === undefined) throw new InputError("--append needs --csv.");
    this.#csv = flags.csv === undefined ? undefined : new CsvFile(flags.csv, OVERVIEW_COLUMNS, flags.append);
    this.#json = optionalOutput("--json", flags.json);
    this.#html = optionalOutput("--html", flags.html);
    this.#markdown = optionalOutput("--markdown", flags.markdown);
    this.refuseOverwriting(inputs);
  }

  refuseOverwriting(inputs: Inputs): void {
    OutputFile.checkDistinct(this.#files, inputs);
  }

  /** `folder` is named among what was saved, and `details` go at the end of the page. */
  finish(overview: Overview, { folder, details }: { folder?: string; details?: Content[] } = {}): void {
    this.saver.attempt(this.#csv, (file) => file.addRows(overviewCsvRows(overview)));
    this.saver.attempt(this.#json, (file) => file.replace(jsonText(overview)));
    this.saver.attempt(this.#html, (file) => file.replace(overviewPage(overview, details)));
    this.saver.attempt(this.#markdown, (file) => file.replace(overviewMarkdown(overview)));
    readerStream(this.#files).write(overviewText(overview));
    this.saver.announce(this.#files, folder);
  }

  get #files(): (OutputFile | undefined)[] {
    return [this.#csv, this.#json, this.#html, this.#markdown];
  }
}
