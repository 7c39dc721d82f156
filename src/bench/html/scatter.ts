// A chart of one metric against another, with a line for each server.
import type { Scatter, ScatterLine, ScatterView } from "./browser/chart.ts";
import { type Content, html, jsonData, type Markup } from "./markup.ts";

/** Each line has a shape as well as a colour, for readers who can't tell the colours apart. */
const SHAPES = [
  "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0z",
  "M-4-4h8v8h-8z",
  "M0-5.5l5.2 9.2h-10.4z",
  "M0-5.6l5 5.6l-5 5.6l-5-5.6z",
  "M0 5.5l5.2-9.2h-10.4z",
  "M-1.8-5h3.6v3.2h3.2v3.6h-3.2v3.2h-3.6v-3.2h-3.2v-3.6h3.2z",
  "M0-6l1.8 3.6l3.9.5l-2.8 2.8l.6 4l-3.5-1.9l-3.5 1.9l.6-4l-2.8-2.8l3.9-.5z",
  "M5.5 0l-9.2 5.2v-10.4z",
];
/** A wider range than this ratio gets a logarithmic axis. */
const LOG_FROM = 20;

/** page.css has a colour for each shape. After those, the shapes move on by one, so 64 lines are all different. */
export function styleLine(name: string, place: number): ScatterLine {
  const { length } = SHAPES;
  const shape = SHAPES[(place + Math.floor(place / length)) % length] as string;
  return { name, colour: `var(--series-${place % length})`, shape };
}

export function marker({ colour, shape }: ScatterLine): Markup {
  return html`<svg class="marker" viewBox="-7 -7 14 14" style="color: ${colour}" aria-hidden="true"><path class="point" d="${shape}"/></svg>`;
}

export function isWide(values: number[]): boolean {
  return Math.min(...values) > 0 && Math.max(...values) > LOG_FROM * Math.min(...values);
}

function explainMarks({ points, views }: Scatter, missed: string): Content {
  const entry = (drawing: Markup, words: string) =>
    html`<span><svg class="marker" viewBox="-9 -9 18 18" aria-hidden="true">${drawing}</svg>${words}</span>`;
  const dot = (classes: string) => html`<circle class="${classes}" r="4"/>`;
  const has = (verdict: string) => points.some((point) => point.verdict === verdict);
  return html`<div class="legend marks">${[
    views.some(({ front }) => front.length > 0) && entry(html`<path class="front" d="M-3 0h6"/>`, "Pareto front"),
    points.some(({ qualifies, verdict }) => !qualifies && verdict !== "invalid") && entry(dot("point hollow"), missed),
    has("suspect") && entry(html`${dot("point")}<circle class="suspect" r="8"/>`, "suspect"),
    has("invalid") && entry(html`<path class="invalid" d="M-4-4l8 8m0-8l-8 8"/>`, "invalid"),
    html`<span>numbers are loads; point at one for more</span>`,
  ]}</div>`;
}

/** The first view that has a point is shown, and the reader can choose another. `missed` names the hollow points. */
export function scatterFigure(title: string, chart: Scatter, missed: string): Content {
  const views = chart.views.filter(({ values }: ScatterView) => values.some(Boolean));
  if (views.length === 0) return undefined;
  const options = views.map(({ name }, at) => html`<option value="${at}">${name}</option>`);
  const legend = chart.lines.map(
    (line, at) => html`<span data-line="${at}" tabindex="0" title="${line.name}">${marker(line)}${line.name}</span>`,
  );
  return html`<figure class="card stretches"><figcaption class="with-choice">${title}${
    views.length > 1 && html`<select aria-label="What ${title} shows">${options}</select>`
  }</figcaption>${
    legend.length > 1 && html`<div class="legend">${legend}</div>`
  }<div class="scatter" role="img" aria-label="${title}"><div class="tip" hidden></div></div>${explainMarks(chart, missed)}<script type="application/json">${jsonData({ ...chart, views })}</script></figure>\n`;
}
