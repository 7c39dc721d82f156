// A comparison for a terminal, a pull request and a CI system's test report.
import xmlbuilder from "xmlbuilder";
import { textTable } from "../text-table.ts";
import type { Comparison, Decision } from "./types.ts";
import { adviceOn, changeOf, setupRows, standingOf, tablesOf } from "./wording.ts";

export function comparisonText(comparison: Comparison): string {
  const sections = [
    textTable(setupRows(comparison)),
    ...tablesOf(comparison).map(textTable),
    comparison.notes.map((note) => `Note: ${note}`).join("\n"),
    comparison.summary,
  ];
  return `${sections.filter(Boolean).join("\n\n")}\n`;
}

/** Paths and a server's words must not turn into links, markup or mentions in a pull request. */
function plain(text: string): string {
  return text
    .replace(/\s+/g, " ")
    .replace(/[\\`*_[\]<>|~&$]/g, "\\$&")
    .replace(/[@#]/g, "$&&#8203;");
}

function markdownTable([header = [], ...rows]: string[][]): string {
  const rule = header.map((_, column) => (column === 0 || column === header.length - 1 ? "---" : "--:"));
  const stressed = (cell: string) => (cell === "regression" || cell === "broken" ? `**${cell}**` : cell);
  return [header, rule, ...rows].map((cells) => `| ${cells.map(stressed).join(" | ")} |`).join("\n");
}

export function comparisonMarkdown(comparison: Comparison): string {
  const facts = setupRows(comparison).map(([label, value]) => `${label}: ${value}`);
  const sections = [
    `### llmbench: ${comparison.decision}`,
    comparison.summary,
    ...tablesOf(comparison).map(markdownTable),
    [...facts, ...comparison.notes].map((line) => `- ${plain(line)}`).join("\n"),
  ];
  return `${sections.join("\n\n")}\n`;
}

/** A test for each figure and limit. An inconclusive one is skipped, unless it is to fail the job. */
export function comparisonJunit(comparison: Comparison, inconclusiveFails: boolean): string {
  const cases = [
    ...comparison.figures.map((figure) => ({
      name: figure.label,
      decision: figure.decision,
      message: `${changeOf(figure)}.${figure.decision === "inconclusive" ? ` ${adviceOn([figure], comparison.threshold)}` : ""}`,
    })),
    ...comparison.limits.map((limit) => ({
      name: `${limit.label} limit`,
      decision: limit.decision,
      message: `${standingOf(limit)}.`,
    })),
  ];
  const tags: Record<Decision, string | undefined> = {
    pass: undefined,
    regression: "failure",
    inconclusive: inconclusiveFails ? "failure" : "skipped",
  };
  const count = (tag: string) => cases.filter(({ decision }) => tags[decision] === tag).length;
  const totals = { name: "llmbench compare", tests: cases.length, failures: count("failure"), errors: 0 };
  const root = xmlbuilder.create("testsuites", { encoding: "UTF-8", invalidCharReplacement: "?" }).att(totals);
  const suite = root.ele("testsuite", { ...totals, skipped: count("skipped") });
  for (const { name, decision, message } of cases) {
    const test = suite.ele("testcase", { classname: "llmbench", name, time: 0 });
    const tag = tags[decision];
    if (tag) test.ele(tag, { message }, message);
    else test.ele("system-out", message);
  }
  suite.ele("system-out", comparisonText(comparison));
  return `${root.end({ pretty: true })}\n`;
}
