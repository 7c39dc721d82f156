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
  /** Joins the first series' points in another order than that of `xs`, and names each. */
  route?: { place: number; label: string }[];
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
  /** What became of those that did not complete, by place. */
  faults: Record<number, string>;
}

export type Chart = Curves | Requests;
