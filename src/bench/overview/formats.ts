// Runs side by side, for a terminal and a pull request.
import { markdownDocument, markdownList, markdownRows, markdownTable, markdownText } from "../markdown.ts";
import { findingText } from "../report/findings/findings.ts";
import { textTable } from "../text-table.ts";
import { counted, withoutControls } from "../words.ts";
import {
  bestOfEachServer,
  describeFailures,
  describeGoal,
  describeUnranked,
  listAppendices,
  settingRows,
} from "./tables.ts";
import type { Overview } from "./types.ts";

/** The terminal lists every setting of a workload up to so many, and beyond that each server's best. */
const MOST_LISTED = 40;

export function overviewText(overview: Overview): string {
  const lines = (...all: (string | undefined)[]) =>
    all.flatMap((line) => (line ? withoutControls(line) : [])).join("\n");
  const workloads = overview.workloads.flatMap((workload) => {
    const { name, answer, notes, settings } = workload;
    const isCut = settings.length > MOST_LISTED;
    const rows = settingRows(overview, workload, isCut ? bestOfEachServer(workload) : settings);
    return [
      lines(`Workload: ${name}`, answer, ...notes.map((note) => `  ${note}`)),
      rows.length > 1 && textTable(rows, 2),
      isCut &&
        lines(
          describeUnranked(workload),
          `Only each server's best is listed. --html has all ${settings.length} settings.`,
        ),
    ];
  });
  const appendices = listAppendices(overview).map(([title, rows]) =>
    [title, ...rows.map(([code, message]) => findingText({ code: withoutControls(code), message }))].join("\n"),
  );
  const heading = lines(
    `Side by side: ${overview.title} (${counted(overview.runs.length, "run")})`,
    describeGoal(overview),
    describeFailures(overview),
  );
  return `${[heading, ...workloads, ...appendices].filter(Boolean).join("\n\n")}\n`;
}

export function overviewMarkdown(overview: Overview): string {
  const workloads = overview.workloads.flatMap((workload) => {
    const { name, answer, notes, settings } = workload;
    const best = bestOfEachServer(workload);
    const table = (shown: typeof settings) => markdownTable(settingRows(overview, workload, shown), 2);
    return [
      `#### ${markdownText(name)}`,
      `**${markdownText(answer)}**`,
      markdownList([...notes, describeUnranked(workload) ?? []].flat()),
      best.length > 0 && table(best),
      settings.length > best.length &&
        `<details><summary>All ${settings.length} settings</summary>\n\n${table(settings)}\n\n</details>`,
    ];
  });
  return markdownDocument([
    `### llmbench: ${markdownText(overview.title)}`,
    markdownText(describeGoal(overview)),
    markdownText(describeFailures(overview) ?? ""),
    ...workloads,
    ...listAppendices(overview).flatMap(([title, rows]) => [`#### ${title}`, markdownRows(rows)]),
  ]);
}
