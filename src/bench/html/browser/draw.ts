// Runs in the page, as one inline module after uPlot, so it can import nothing but types.
import type UPlot from "uplot";
import type { Chart, Curves, Ink, Mark, Requests, Scale, Series } from "./chart.ts";

declare const uPlot: typeof UPlot;

type Layout = Omit<UPlot.Options, "width">;
type Plan = [Layout, UPlot.AlignedData];

const FONT = "system-ui, sans-serif";
const Y_AXIS_WIDTH = 64;
const digits = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });
const tickDigits = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 7 });

function colour(name: Ink | "text" | "line" | "card"): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function at<T>(values: ArrayLike<T>, place: number): T {
  return values[place] as T;
}

/** 1, 2 and 5 times each power of ten, or only the powers where those would crowd. */
function logTicks(_: UPlot, __: number, min: number, max: number): number[] {
  const ticks: number[] = [];
  for (let power = 10 ** Math.floor(Math.log10(min)); power <= max; power *= 10)
    for (const step of max / min > 500 ? [1] : [1, 2, 5]) ticks.push(step * power);
  return ticks.filter((tick) => tick >= min && tick <= max);
}

function axisOf({ label, log, ticks }: Scale, size: number): UPlot.Axis {
  const splits = ticks ?? (log ? logTicks : undefined);
  return {
    label,
    size,
    labelSize: 18,
    font: `11px ${FONT}`,
    labelFont: `12px ${FONT}`,
    stroke: colour("muted"),
    grid: { stroke: colour("line"), width: 1 },
    ticks: { show: false },
    filter: (_, all) => all,
    values: (_, all) => all.map((value) => tickDigits.format(value)),
    ...(splits && { splits }),
  };
}

function scaleOf({ log, floats }: Scale, values: number[], isX: boolean): UPlot.Scale {
  const shown = log ? values.filter((value) => value > 0) : values;
  const [min, max] = shown.length > 0 ? [Math.min(...shown), Math.max(...shown)] : [1, 1];
  if (log) {
    const margin = (max / min) ** (isX ? 0.04 : 0.08) * 1.01;
    return { time: false, distr: 3, range: [min / margin, max * margin] };
  }
  const low = floats || isX ? min : 0;
  const margin = (isX ? 0.04 : 0.25) * (max - low || max || 1);
  return { time: false, range: [floats || isX ? low - margin : 0, max + margin] };
}

function drawMarkLine(plot: UPlot, { on, at: value, ink }: Mark): void {
  const { ctx, bbox } = plot;
  const position = plot.valToPos(value, on, true);
  const [x, y] = on === "x" ? [position, bbox.top] : [bbox.left, position];
  ctx.beginPath();
  ctx.strokeStyle = colour(ink);
  ctx.moveTo(x, y);
  ctx.lineTo(on === "x" ? x : x + bbox.width, on === "x" ? y + bbox.height : y);
  ctx.stroke();
}

/** A label moves down until it is clear of those before it. A level's has only one place, so those come first. */
function writeMarkLabels(plot: UPlot, marks: Mark[]): void {
  const { ctx, bbox } = plot;
  const [margin, lineHeight] = [5 * uPlot.pxRatio, 14 * uPlot.pxRatio];
  const written: { left: number; right: number; y: number }[] = [];
  ctx.font = `600 ${11 * uPlot.pxRatio}px ${FONT}`;
  ctx.textBaseline = "middle";
  ctx.textAlign = "left";
  ctx.lineWidth = 3 * uPlot.pxRatio;
  ctx.lineJoin = "round";
  ctx.strokeStyle = colour("card");
  for (const { on, at: value, label, ink } of marks.toSorted((a, b) => b.on.localeCompare(a.on))) {
    const position = plot.valToPos(value, on, true);
    const x = on === "x" ? position : bbox.left;
    const { width } = ctx.measureText(label);
    const left = x + margin + width > bbox.left + bbox.width ? x - margin - width : x + margin;
    let y = on === "x" ? bbox.top + lineHeight / 2 : position - lineHeight / 2;
    const isTaken = () =>
      written.some(
        (other) =>
          other.left < left + width + margin && left - margin < other.right && Math.abs(other.y - y) < lineHeight,
      );
    while (isTaken()) y += lineHeight;
    written.push({ left, right: left + width, y });
    ctx.strokeText(label, left, y);
    ctx.fillStyle = colour(ink);
    ctx.fillText(label, left, y);
  }
}

function annotate(plot: UPlot, { marks = [] }: Curves): void {
  const { ctx } = plot;
  ctx.save();
  ctx.setLineDash([4 * uPlot.pxRatio, 3 * uPlot.pxRatio]);
  ctx.lineWidth = uPlot.pxRatio;
  for (const mark of marks) drawMarkLine(plot, mark);
  ctx.setLineDash([]);
  writeMarkLabels(plot, marks);
  ctx.restore();
}

function seriesOf({ label, ink, style, dashed, values }: Series): UPlot.Series {
  const stroke = colour(ink);
  const looks: Record<Series["style"], UPlot.Series> = {
    line: { spanGaps: true },
    area: { fill: `${stroke}26` },
    stacked: { fill: stroke, width: 0.01 },
    bars: { fill: stroke, width: 0.01, paths: uPlot.paths.bars?.({ size: [0.85, 24] }) },
    dots: { paths: () => null, points: { show: true, size: 5, width: 0, fill: stroke } },
    points: { width: 2, spanGaps: true, points: { show: true, size: 7, fill: stroke } },
    rings: { paths: () => null, points: { show: true, size: 9, width: 1.5, fill: colour("card") } },
  };
  const value = (_: UPlot, __: number, ___: number, place: number | null) =>
    place === null || values[place] === null ? "" : digits.format(values[place] as number);
  return {
    label,
    stroke,
    width: 1.5,
    points: { show: false },
    value,
    ...looks[style],
    ...(dashed && { dash: [6, 4] }),
  };
}

function curvesPlan(chart: Curves): Plan {
  const { x, y, xs, marks = [], spanS } = chart;
  const floor = xs.map(() => 0);
  const layers = chart.series.map((series) => ({
    series,
    drawn: series.values.map((value, place) => {
      if (series.style !== "stacked") return y.log && !value ? null : value;
      floor[place] = at(floor, place) + (value ?? 0);
      return at(floor, place);
    }),
  }));
  // The taller layer goes behind.
  if (layers[0]?.series.style === "stacked") layers.reverse();
  const marked = (on: Mark["on"]) => marks.flatMap((mark) => (mark.on === on ? mark.at : []));
  const ys = layers.flatMap(({ drawn }) => drawn.filter((value) => value !== null));
  const layout: Layout = {
    height: 220,
    scales: {
      x: spanS ? { time: false, min: 0, max: spanS } : scaleOf(x, [...xs, ...marked("x")], true),
      y: scaleOf(y, [...ys, ...marked("y")], false),
    },
    axes: [axisOf(x, 26), axisOf(y, Y_AXIS_WIDTH - 18)],
    series: [
      { label: x.label, value: (_, value) => (value === null ? "" : digits.format(value)) },
      ...layers.map(({ series }) => seriesOf(series)),
    ],
    legend: { markers: { dash: (_, series) => (layers[series - 1]?.series.dashed ? "dotted" : "solid") } },
    cursor: { y: false, drag: { x: spanS !== undefined, y: false } },
    hooks: { draw: [(plot) => annotate(plot, chart)] },
  };
  return [layout, [xs, ...layers.map(({ drawn }) => drawn)]];
}

const PHASE_INKS: Ink[] = ["amber", "blue", "violet", "red", "green"];
const PHASES = PHASE_INKS.length;
const [WAITING, GENERATING, PAUSED, FAILED, CANCELLED] = [0, 1, 2, 3, 4];

/** How much of each pixel each phase covers. Many requests can share a pixel, and none may hide the others. */
function coverage(requests: Requests, width: number, rows: number, fromMs: number, toMs: number): Float32Array {
  const { lanes, lane, due, wait, generate, pauses, faults, cancelled } = requests;
  const covered = new Float32Array(PHASES * width * rows);
  const perMs = width / (toMs - fromMs);
  const cover = (place: number, phase: number, startMs: number, endMs: number, weight = 1) => {
    const row = Math.floor((at(lane, place) * rows) / lanes);
    const [start, end] = [Math.max(0, (startMs - fromMs) * perMs), Math.min(width, (endMs - fromMs) * perMs)];
    for (let x = Math.floor(start); x < end; x++)
      (covered[PHASES * (row * width + x) + phase] as number) += weight * (Math.min(end, x + 1) - Math.max(start, x));
  };
  for (let place = 0; place < due.length; place++) {
    const firstMs = at(due, place) + at(wait, place);
    const endMs = firstMs + at(generate, place);
    cover(place, WAITING, at(due, place), firstMs);
    cover(place, GENERATING, firstMs, endMs);
    // One failure among thousands must still show.
    if (place in faults) cover(place, FAILED, endMs - 4 / perMs, endMs, 1000);
  }
  for (const place of cancelled) {
    const endMs = at(due, place) + at(wait, place) + at(generate, place);
    cover(place, CANCELLED, endMs - 4 / perMs, endMs, 20);
  }
  for (const [place, startMs, endMs] of pauses) {
    cover(place, GENERATING, startMs, endMs, -1);
    cover(place, PAUSED, startMs, endMs);
  }
  return covered;
}

function drawRequests(plot: UPlot, requests: Requests): void {
  const { ctx, bbox } = plot;
  const width = Math.max(1, Math.round(bbox.width));
  const rows = Math.min(requests.lanes, Math.round(bbox.height));
  const covered = coverage(requests, width, rows, 1000 * plot.posToVal(0, "x"), 1000 * (plot.scales.x?.max ?? 0));
  const inks = PHASE_INKS.map((ink) => [1, 3, 5].map((from) => Number.parseInt(colour(ink).slice(from, from + 2), 16)));
  const image = new ImageData(width, rows);
  const lanesInRow = Math.floor(requests.lanes / rows);
  for (let pixel = 0; pixel < width * rows; pixel++) {
    let total = 0;
    for (let phase = 0; phase < PHASES; phase++) total += at(covered, PHASES * pixel + phase);
    for (let channel = 0; channel < 3 && total > 0; channel++) {
      let mixed = 0;
      for (let phase = 0; phase < PHASES; phase++)
        mixed += at(covered, PHASES * pixel + phase) * at(at(inks, phase), channel);
      image.data[4 * pixel + channel] = mixed / total;
    }
    image.data[4 * pixel + 3] = (255 * total) / lanesInRow;
  }
  const layer = new OffscreenCanvas(width, rows);
  layer.getContext("2d")?.putImageData(image, 0, 0);
  const rowHeight = bbox.height / rows;
  const gap = rowHeight >= 4 * uPlot.pxRatio ? Math.round(Math.max(1, rowHeight / 8)) : 0;
  ctx.imageSmoothingEnabled = false;
  for (let row = 0; row < rows; row++) {
    const [top, bottom] = [Math.round(row * rowHeight), Math.round((row + 1) * rowHeight)];
    ctx.drawImage(layer, 0, row, width, 1, bbox.left, bbox.top + top, bbox.width, bottom - top - gap);
  }
}

function describeRequest(plot: UPlot, requests: Requests): string {
  const { left = -1, top = -1 } = plot.cursor;
  if (left < 0) return "";
  const [ms, inLane] = [1000 * plot.posToVal(left, "x"), Math.floor(plot.posToVal(top, "y"))];
  const { lane, due, wait, generate, index, input, output, faults, cancelled } = requests;
  const place = due.findLastIndex((dueMs, each) => dueMs <= ms && lane[each] === inLane);
  if (place < 0 || at(due, place) + at(wait, place) + at(generate, place) < ms) return "";
  const shown = (column: number[]) => tickDigits.format(at(column, place));
  return (
    `Request ${index[place]} waited ${shown(wait)} ms and generated for ${shown(generate)} ms; ` +
    `${shown(input)} tokens in, ${shown(output)} out. ${faults[place] ?? (cancelled.includes(place) ? "Cancelled." : "")}`
  );
}

function requestsPlan(requests: Requests, figure: HTMLElement): Plan {
  const { lanes, spanS } = requests;
  const readout = figure.querySelector("output") as HTMLOutputElement;
  const layout: Layout = {
    height: 70 + Math.min(300, Math.max(60, 16 * lanes)),
    scales: { x: { time: false, min: 0, max: spanS }, y: { range: [0, lanes], dir: -1 } },
    axes: [
      axisOf({ label: "seconds" }, 26),
      {
        ...axisOf({ label: "in flight" }, Y_AXIS_WIDTH - 18),
        grid: { show: false },
        filter: (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? tick : null)),
        values: (_, ticks) => ticks.map((tick) => (tick === null ? "" : tickDigits.format(tick))),
      },
    ],
    series: [{}, {}],
    legend: { show: false },
    cursor: { points: { show: false } },
    hooks: {
      draw: [(plot) => drawRequests(plot, requests)],
      setCursor: [(plot) => readout.replaceChildren(describeRequest(plot, requests))],
    },
  };
  return [
    layout,
    [
      [0, spanS],
      [null, null],
    ],
  ];
}

/** The plots over each run's time. */
const overTime = new Map<Element | null, Set<UPlot>>();

function zoomTogether(plot: UPlot, run: Element | null, spanS: number): void {
  const plots = overTime.get(run) ?? new Set();
  overTime.set(run, plots.add(plot));
  const follow = () => {
    const { min = 0, max = spanS } = plot.scales.x ?? {};
    for (const other of plots)
      if (other.scales.x?.min !== min || other.scales.x?.max !== max) other.setScale("x", { min, max });
  };
  plot.hooks.setScale = [follow];
  plot.hooks.destroy = [() => plots.delete(plot)];
  plot.over.addEventListener("dblclick", () => {
    for (const each of plots) each.setScale("x", { min: 0, max: spanS });
  });
}

function show(figure: HTMLElement): void {
  const holder = figure.querySelector(".plot") as HTMLElement;
  let plot: UPlot | undefined;
  const redraw = () => {
    if (figure.closest("details")?.open === false) return;
    const width = holder.clientWidth;
    if (width === 0 || width === plot?.width) return;
    if (plot) return plot.setSize({ width, height: plot.height });
    const chart: Chart = JSON.parse(figure.querySelector("script")?.textContent ?? "");
    const [layout, data] = chart.kind === "curves" ? curvesPlan(chart) : requestsPlan(chart, figure);
    plot = new uPlot({ ...layout, width, padding: [10, 14, 0, 0] }, data, holder);
    if (chart.spanS) zoomTogether(plot, figure.closest("article"), chart.spanS);
  };
  new ResizeObserver(() => requestAnimationFrame(redraw)).observe(holder);
  figure.closest("details")?.addEventListener("toggle", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    plot?.destroy();
    plot = undefined;
    redraw();
  });
  redraw();
}

for (const figure of document.querySelectorAll<HTMLElement>("figure:has(.plot)")) show(figure);
