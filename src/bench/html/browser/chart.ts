// What a page hands to its script: one of these in each figure.

/** A colour of page.css. */
export type Ink = "blue" | "amber" | "violet" | "red" | "green" | "muted";

export interface Scale {
  label: string;
  log?: boolean;
  /** In place of round numbers. */
  ticks?: number[];
  /** The axis need not start at zero. */
  floats?: boolean;
}

export interface Series {
  label: string;
  ink: Ink;
  /** Each `stacked` series lies on those before it. `points` are joined, and `dots` are not. */
  style: "line" | "area" | "stacked" | "bars" | "dots" | "points" | "rings";
  /** For a line whose colour a colour-blind reader could take for its neighbour's. */
  dashed?: boolean;
  values: (number | null)[];
}

/** A labelled line across the plot. */
export interface Mark {
  on: "x" | "y";
  at: number;
  label: string;
  ink: Ink;
}

export interface Curves {
  kind: "curves";
  x: Scale;
  y: Scale;
  /** Rising. */
  xs: number[];
  series: Series[];
  marks?: Mark[];
  /** The run's length in seconds, where x is its time. Such charts of one run zoom together. */
  spanS?: number;
}

/** A column for each fact, a place in it for each request. They are ordered by due time, and times are in ms. */
export interface Requests {
  kind: "requests";
  spanS: number;
  lanes: number;
  lane: number[];
  index: number[];
  due: number[];
  /** From due to the first chunk, or to the end if none came. */
  wait: number[];
  /** From then to the end. */
  generate: number[];
  input: number[];
  output: number[];
  /** Long gaps between chunks. */
  pauses: [place: number, from: number, to: number][];
  /** What became of those that failed or were interrupted, by place. */
  faults: Record<number, string>;
  /** The places of those whose clients hung up on purpose. */
  cancelled: number[];
}

export type Chart = Curves | Requests;

export interface ScatterLine {
  name: string;
  colour: string;
  /** An SVG path around the origin. */
  shape: string;
}

export interface ScatterPoint {
  /** An index into the chart's lines. */
  line: number;
  /** Neighbours on a line are joined only if this is the same, so that rates are not joined to concurrencies. */
  strand: string;
  label: string;
  /** Shown under the pointer. */
  tip: string;
  verdict: "valid" | "suspect" | "invalid";
  qualifies: boolean;
  /** The point is ringed, and named with this. */
  callout?: string;
}

/** One pair of axes for a chart's points. */
export interface ScatterView {
  name: string;
  x: Scale;
  y: Scale;
  /** For each point. Null where it has no such metric. */
  values: ([x: number, y: number] | null)[];
  /** The places of the points on the Pareto front, in order along it. */
  front: number[];
  /** The most that x may be. */
  limit?: { at: number; label: string };
}

export interface Scatter {
  lines: ScatterLine[];
  points: ScatterPoint[];
  views: ScatterView[];
}
