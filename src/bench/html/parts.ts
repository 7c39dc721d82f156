// The pieces that every kind of page is made of.
import type { Decision } from "../compare/types.ts";
import type { CheckNotMade } from "../report/findings/not-checked.ts";
import type { Verdict } from "../report/report.ts";
import { counted, type Row } from "../words.ts";
import type { Chart } from "./browser/chart.ts";
import { type Content, html, jsonData, type Markup } from "./markup.ts";

export type Tone = "good" | "doubtful" | "bad";

export const TONES: Record<Verdict | Decision, Tone> = {
  valid: "good",
  pass: "good",
  suspect: "doubtful",
  inconclusive: "doubtful",
  invalid: "bad",
  regression: "bad",
};

export function badge(word: string, tone: Tone): Markup {
  return html`<span class="badge ${tone}">${word}</span>`;
}

export function facts(rows: Row[]): Markup {
  return html`<dl>${rows.map(([label, value]) => html`<dt>${label}</dt><dd>${value}</dd>`)}</dl>`;
}

export function verdictCard(word: string, tone: Tone, sentence: string, findings: Row[]): Markup {
  return html`<section class="card verdict ${tone}"><p>${badge(word, tone)}${sentence}</p>${findings.length > 0 && facts(findings)}</section>\n`;
}

/** The answer that a page leads with, and what it rests on. */
export function answerCard(word: string, tone: Tone, answer: string, notes: string[]): Markup {
  const list = notes.length > 0 && html`<ul>${notes.map((note) => html`<li>${note}</li>`)}</ul>`;
  return html`<section class="card verdict answer ${tone}"><p>${badge(word, tone)}${answer}</p>${list}</section>\n`;
}

export type Tile = [label: string, value: string, unit: string, below: string];

export function tiles(metrics: Tile[]): Markup {
  return html`<div class="tiles">${metrics.map(
    ([label, value, unit, below]) =>
      html`<div class="card"><small>${label}</small><b>${value} <small class="unit">${value !== "-" && unit}</small></b><small>${below}</small></div>`,
  )}</div>\n`;
}

export function card(content: Content): Markup {
  return html`<div class="card scrolls">${content}</div>\n`;
}

export function table(header: readonly Content[], rows: Content[][]): Markup {
  return card(
    html`<table><tr>${header.map((cell) => html`<th>${cell}</th>`)}</tr>${rows.map(
      (row) => html`\n<tr>${row.map((cell) => html`<td>${cell}</td>`)}</tr>`,
    )}</table>`,
  );
}

export function columns(...contents: Content[]): Markup {
  return html`<div class="columns">${contents}</div>`;
}

export function section(title: string, ...contents: Content[]): Markup {
  return html`<section><h2>${title}</h2>${contents}</section>\n`;
}

/** What the verdict does not cover. */
export function omissions(checksNotMade: CheckNotMade[], skippedRecords: Record<string, number> = {}): Content {
  const checks = checksNotMade.map(({ code, reason }): Row => [code, reason]);
  const skips = Object.entries(skippedRecords).map(
    ([reason, count]): Row => [reason, `${counted(count, "record")} of the dataset`],
  );
  return [
    checks.length > 0 && section("Not checked", card(facts(checks))),
    skips.length > 0 && section("Skipped records", card(facts(skips))),
  ];
}

/** Nothing where the chart has no value to show. */
export function figure(title: string, note: string, chart: Chart, below?: Markup): Markup | undefined {
  if (chart.kind === "curves") {
    const series = chart.series.filter(({ values }) => values.some((value) => value !== null));
    if (series.length === 0) return undefined;
    chart = { ...chart, series };
  }
  return html`<figure class="card"><figcaption>${title}<small class="note">${note}</small></figcaption><div class="plot" role="img" aria-label="${title}"></div>${below}<script type="application/json">${jsonData(chart)}</script></figure>\n`;
}
