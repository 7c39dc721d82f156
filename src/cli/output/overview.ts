import type { Content } from "../../bench/html/markup.ts";
import { overviewPage } from "../../bench/html/overview.ts";
import { OVERVIEW_COLUMNS, overviewCsvRows } from "../../bench/overview/csv.ts";
import { overviewMarkdown, overviewText } from "../../bench/overview/formats.ts";
import type { Overview } from "../../bench/overview/types.ts";
import type { FileFlags } from "../flags/results.ts";
import { type Inputs, jsonText } from "./file.ts";
import { ResultFiles } from "./result-files.ts";

export function openOverviewFiles(flags: FileFlags, inputs: Inputs): ResultFiles {
  return new ResultFiles(flags, inputs, OVERVIEW_COLUMNS);
}

/** Saves and prints runs side by side. `folder` is named among what was saved, and `details` end the page. */
export function saveOverview(
  files: ResultFiles,
  overview: Overview,
  { folder, details }: { folder?: string; details?: Content[] },
): void {
  files.attempt(files.csv, (csv) => csv.addRows(overviewCsvRows(overview)));
  files.save({
    json: () => jsonText(overview),
    html: () => overviewPage(overview, details),
    markdown: () => overviewMarkdown(overview),
  });
  files.print(overviewText(overview));
  files.announce(folder);
}
