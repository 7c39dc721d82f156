// Draws each scatter chart as SVG, because uPlot's series must share their x values. It can import nothing but types.
import type { Scale, Scatter, ScatterPoint, ScatterView } from "./chart.ts";

interface Box {
  left: number;
  top: number;
  right: number;
  bottom: number;
}

interface Spot extends ScatterPoint {
  x: number;
  y: number;
  place: number;
}

interface Axis {
  ticks: number[];
  toPixel(value: number): number;
}

const MARGIN = { top: 22, right: 14, bottom: 40, left: 58 };
const PIXELS_A_TICK = { x: 70, y: 55 };
/** With more lines than this, loads are named only on the line under the pointer. */
const MOST_LABELLED_LINES = 3;
/** Where there are more points than one for so many pixels of width, they are drawn smaller. */
const PIXELS_A_POINT = 10;
const RING_RADIUS = 11;
const POINTER_REACH = 30;
const numbers = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 6 });

function add(parent: Element, tag: string, attributes: Record<string, string | number>, text?: string) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag) as SVGGraphicsElement;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function planAxis({ log }: Scale, values: number[], from: number, to: number, pixelsATick: number): Axis {
  const most = Math.max(2, Math.abs(to - from) / pixelsATick);
  const [min, max] = [Math.min(...values), Math.max(...values) || 1];
  if (log) {
    const [low, high] = [min / (max / min) ** 0.05, max * (max / min) ** 0.05];
    const decades = Math.log10(high / low);
    const steps = 3 * decades <= most ? [1, 2, 5] : 2 * decades <= most ? [1, 3] : [1];
    const ticks: number[] = [];
    for (let power = 10 ** Math.floor(Math.log10(low)); power <= high; power *= 10 ** Math.ceil(decades / most))
      ticks.push(...steps.map((step) => step * power).filter((tick) => tick >= low && tick <= high));
    return { ticks, toPixel: (value) => from + ((to - from) * Math.log10(value / low)) / decades };
  }
  const high = 1.08 * max;
  const power = 10 ** Math.floor(Math.log10(high / most));
  const step = power * ([1, 2, 5].find((each) => each * power * most >= high) ?? 10);
  const ticks = Array.from({ length: Math.floor(high / step) + 1 }, (_, at) => at * step);
  return { ticks, toPixel: (value) => from + ((to - from) * value) / high };
}

function overlap(a: Box, b: Box): boolean {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

function around({ x, y }: { x: number; y: number }, reach: number): Box {
  return { left: x - reach, right: x + reach, top: y - reach, bottom: y + reach };
}

/** Places texts beside their points, clear of each other and of the points. */
class Labeller {
  readonly #area: Box;
  readonly #taken: Box[];
  /** Dots along the lines, which a text covers only where it must. */
  readonly #lines: Box[];

  constructor(area: Box, taken: Box[], lines: Box[]) {
    this.#area = area;
    this.#taken = [...taken];
    this.#lines = lines;
  }

  /** A text with no room is left out, since the point's tip has it too. Gives the text's box. */
  place(text: SVGGraphicsElement, { x, y }: Spot, gaps: number[]): Box | undefined {
    const { width, height } = text.getBBox();
    const sides = [
      [-1, -1],
      [0, -1],
      [1, 1],
      [1, 0],
      [-1, 0],
      [0, 1],
      [1, -1],
      [-1, 1],
    ] as const;
    const boxes = gaps.flatMap((gap) =>
      sides.map(([across, down]): Box => {
        const step = across && down ? 0.75 * gap : gap;
        const left = x + across * (step + width / 2) - width / 2;
        const top = y + down * (step + height / 2) - height / 2;
        return { left, top, right: left + width, bottom: top + height };
      }),
    );
    const area = this.#area;
    const free = boxes
      .filter(
        (box) => box.left >= area.left && box.right <= area.right && box.top >= area.top && box.bottom <= area.bottom,
      )
      .filter((box) => !this.#taken.some((other) => overlap(box, other)));
    const box = free.find((each) => !this.#lines.some((dot) => overlap(each, dot))) ?? free[0];
    if (!box) return void text.remove();
    text.setAttribute("x", String(box.left));
    text.setAttribute("y", String(box.top + height / 2));
    this.#taken.push({ ...box, left: box.left - 2, right: box.right + 2 });
    return box;
  }
}

function drawAxes(svg: Element, view: ScatterView, area: Box, x: Axis, y: Axis): void {
  const { left, top, right, bottom } = area;
  for (const tick of x.ticks) {
    add(svg, "path", { class: "grid", d: `M${x.toPixel(tick)} ${top}V${bottom}` });
    add(svg, "text", { x: x.toPixel(tick), y: bottom + 12, "text-anchor": "middle" }, numbers.format(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "path", { class: "grid", d: `M${left} ${y.toPixel(tick)}H${right}` });
    add(svg, "text", { x: left - 6, y: y.toPixel(tick), "text-anchor": "end" }, numbers.format(tick));
  }
  const title = ({ label, log }: Scale) => (log ? `${label}, log scale` : label);
  add(svg, "text", { x: (left + right) / 2, y: bottom + 31, "text-anchor": "middle" }, title(view.x));
  add(svg, "text", { x: 0, y: 7 }, title(view.y));
}

function drawLimit(svg: Element, label: string, at: number, { top, right, bottom }: Box): void {
  add(svg, "rect", { class: "over-limit", x: at, y: top, width: right - at, height: bottom - top });
  add(svg, "path", { class: "limit", d: `M${at} ${top}V${bottom}` });
  const text = add(svg, "text", { class: "limit-label", x: at + 6, y: bottom - 10 }, label);
  const { width } = text.getBBox();
  if (at + 6 + width > right) text.setAttribute("x", String(at - 6 - width));
}

/** An invalid run's metrics mean nothing, so the line passes it by. */
function listSegments(spots: Spot[]): [Spot, Spot][] {
  const sound = spots.filter(({ verdict }) => verdict !== "invalid");
  return sound.flatMap((spot, at) => {
    const before = sound[at - 1];
    return before?.line === spot.line && before.strand === spot.strand ? [[before, spot] as [Spot, Spot]] : [];
  });
}

function dotsAlong([from, to]: [Spot, Spot]): Box[] {
  const count = Math.ceil(Math.hypot(to.x - from.x, to.y - from.y) / 6);
  return Array.from({ length: count }, (_, at) =>
    around({ x: from.x + ((to.x - from.x) * at) / count, y: from.y + ((to.y - from.y) * at) / count }, 1),
  );
}

function drawSpot(group: Element, shape: string, scale: number, { x, y, verdict, qualifies, callout }: Spot): void {
  const transform = `translate(${x} ${y}) scale(${callout ? 1 : scale})`;
  if (verdict === "invalid") add(group, "path", { class: "invalid", transform, d: "M-4-4l8 8m0-8l-8 8" });
  else add(group, "path", { class: qualifies ? "point" : "point hollow", transform, d: shape });
  if (verdict === "suspect") add(group, "circle", { class: "suspect", transform, r: 8 });
  if (callout) add(group, "circle", { class: "best", transform, r: RING_RADIUS });
}

/** From a point's ring to the nearest edge of its callout. */
function drawLeader(svg: Element, { x, y }: Spot, { left, top, right, bottom }: Box): void {
  const [toX, toY] = [Math.max(left, Math.min(right, x)), Math.max(top, Math.min(bottom, y))];
  const start = RING_RADIUS / Math.hypot(toX - x, toY - y);
  add(svg, "path", { class: "leader", d: `M${x + start * (toX - x)} ${y + start * (toY - y)}L${toX} ${toY}` });
}

function drawChart(holder: HTMLElement, { lines, points }: Scatter, view: ScatterView): Spot[] {
  const { clientWidth: width, clientHeight: height } = holder;
  holder.querySelector("svg")?.remove();
  const svg = add(holder, "svg", { width, height });
  const area = { left: MARGIN.left, top: MARGIN.top, right: width - MARGIN.right, bottom: height - MARGIN.bottom };
  const values = view.values.filter((value) => value !== null);
  const x = planAxis(
    view.x,
    [...values.map(([each]) => each), view.limit?.at ?? []].flat(),
    area.left,
    area.right,
    PIXELS_A_TICK.x,
  );
  const y = planAxis(
    view.y,
    values.map(([, each]) => each),
    area.bottom,
    area.top,
    PIXELS_A_TICK.y,
  );
  const spots = points.flatMap((point, place) => {
    const value = view.values[place];
    return value ? { ...point, place, x: x.toPixel(value[0]), y: y.toPixel(value[1]) } : [];
  });
  drawAxes(svg, view, area, x, y);
  if (view.limit) drawLimit(svg, view.limit.label, x.toPixel(view.limit.at), area);
  const front = view.front.flatMap((place) => spots.find((spot) => spot.place === place) ?? []);
  if (front.length > 0)
    add(svg, "path", { class: "front", d: `M${front.map((spot) => `${spot.x} ${spot.y}`).join("L")}h0` });

  const segments = listSegments(spots);
  const scale = spots.length > width / PIXELS_A_POINT ? 0.7 : 1;
  const groups = lines.map(({ colour, shape }, line) => {
    const group = add(svg, "g", { "data-line": line, style: `color: ${colour}` });
    for (const [from, to] of segments.filter(([spot]) => spot.line === line))
      add(group, "path", { class: "curve", d: `M${from.x} ${from.y}L${to.x} ${to.y}` });
    for (const spot of spots.filter((each) => each.line === line)) drawSpot(group, shape, scale, spot);
    return group;
  });

  const taken = spots.map((spot) => around(spot, spot.callout ? RING_RADIUS : 5));
  for (const label of svg.querySelectorAll<SVGGraphicsElement>(".limit-label")) {
    const box = label.getBBox();
    taken.push({ left: box.x, top: box.y, right: box.x + box.width, bottom: box.y + box.height });
  }
  const dots = segments.flatMap(dotsAlong);
  const shared = new Labeller(area, taken, dots);
  for (const spot of spots.filter(({ callout }) => callout)) {
    const box = shared.place(add(svg, "text", { class: "callout" }, spot.callout), spot, [20, 32, 48, 70, 100]);
    if (!box) continue;
    taken.push(box);
    drawLeader(svg, spot, box);
  }
  const showsAll = lines.length <= MOST_LABELLED_LINES;
  for (const [line, group] of groups.entries()) {
    const labeller = showsAll ? shared : new Labeller(area, taken, []);
    for (const spot of spots.filter((each) => each.line === line && !each.callout))
      labeller.place(add(group, "text", { class: showsAll ? "load" : "load on-demand" }, spot.label), spot, [8]);
  }
  return spots;
}

function showScatter(figure: HTMLElement): void {
  const holder = figure.querySelector(".scatter") as HTMLElement;
  const tip = figure.querySelector(".tip") as HTMLElement;
  const choice = figure.querySelector("select");
  const chart: Scatter = JSON.parse(figure.querySelector("script")?.textContent ?? "");
  let spots: Spot[] = [];
  const redraw = () => {
    if (holder.clientWidth > 0)
      spots = drawChart(holder, chart, chart.views[Number(choice?.value ?? 0)] as ScatterView);
  };
  const highlight = (line?: number) => {
    for (const each of figure.querySelectorAll<HTMLElement>("[data-line]")) {
      each.classList.toggle("lit", Number(each.dataset.line) === line);
      each.classList.toggle("dimmed", line !== undefined && Number(each.dataset.line) !== line);
    }
  };
  const point = ({ clientX, clientY }: PointerEvent) => {
    const { left, top, width } = holder.getBoundingClientRect();
    const distance = ({ x, y }: Spot) => Math.hypot(x + left - clientX, y + top - clientY);
    const [spot] = spots.filter((each) => distance(each) < POINTER_REACH).sort((a, b) => distance(a) - distance(b));
    highlight(spot?.line);
    tip.hidden = !spot;
    if (!spot) return;
    tip.textContent = spot.tip;
    const beside = spot.x + 16 + tip.offsetWidth > width ? spot.x - 16 - tip.offsetWidth : spot.x + 16;
    tip.style.left = `${Math.max(0, Math.min(width - tip.offsetWidth, beside))}px`;
    tip.style.top = `${spot.y > holder.clientHeight / 2 ? spot.y - 12 - tip.offsetHeight : spot.y + 12}px`;
  };
  holder.addEventListener("pointermove", point);
  holder.addEventListener("pointerdown", point);
  holder.addEventListener("pointerleave", ({ pointerType }) => {
    if (pointerType === "touch") return;
    tip.hidden = true;
    highlight();
  });
  for (const entry of figure.querySelectorAll<HTMLElement>(".legend [data-line]")) {
    for (const event of ["pointerenter", "focus"])
      entry.addEventListener(event, () => highlight(Number(entry.dataset.line)));
    for (const event of ["pointerleave", "blur"]) entry.addEventListener(event, () => highlight());
  }
  choice?.addEventListener("change", redraw);
  new ResizeObserver(redraw).observe(holder);
  redraw();
}

for (const figure of document.querySelectorAll<HTMLElement>("figure:has(.scatter)")) showScatter(figure);
