const DEFAULT_BINS = 2 ** 15;
const FIRST_WIDTH_MS = 0.25;

const MERGES = {
  sum: { empty: 0, merge: (a: number, b: number) => a + b },
  min: { empty: Number.POSITIVE_INFINITY, merge: Math.min },
  max: { empty: Number.NEGATIVE_INFINITY, merge: Math.max },
};

/**
 * A run's time in a fixed number of bins, which double in width as it grows. So memory is bounded, and what the bins
 * hold does not depend on the order of the records.
 */
export class Timeline {
  readonly #series: { values: Float64Array; kind: keyof typeof MERGES }[] = [];
  readonly #capacity: number;
  #widthMs = FIRST_WIDTH_MS;
  #lengthMs = 0;

  constructor(capacity = DEFAULT_BINS) {
    this.#capacity = capacity;
  }

  get widthMs(): number {
    return this.#widthMs;
  }

  /** How many bins are in use. */
  get bins(): number {
    return this.binOf(this.#lengthMs) + 1;
  }

  /** One value a bin. `kind` says how two bins become one. */
  series(kind: keyof typeof MERGES): Float64Array {
    const values = new Float64Array(this.#capacity).fill(MERGES[kind].empty);
    this.#series.push({ values, kind });
    return values;
  }

  binOf(ms: number): number {
    return Math.floor(Math.max(0, Math.min(ms, this.#lengthMs)) / this.#widthMs);
  }

  /** Must come before any time up to `ms` is binned. */
  extendTo(ms: number): void {
    while (ms >= this.#capacity * this.#widthMs) {
      const used = this.bins;
      for (const { values, kind } of this.#series) {
        const { empty, merge } = MERGES[kind];
        for (let bin = 0; bin < used; bin += 2) values[bin / 2] = merge(values[bin] ?? empty, values[bin + 1] ?? empty);
        values.fill(empty, Math.ceil(used / 2), used);
      }
      this.#widthMs *= 2;
    }
    this.#lengthMs = Math.max(this.#lengthMs, ms);
  }
}

/** A count that changes over time, such as the number of requests in flight. */
export class Level {
  readonly #timeline: Timeline;
  readonly #starts: Float64Array;
  readonly #ends: Float64Array;

  constructor(timeline: Timeline) {
    this.#timeline = timeline;
    this.#starts = timeline.series("sum");
    this.#ends = timeline.series("sum");
  }

  add(fromMs: number, toMs: number, weight = 1): void {
    (this.#starts[this.#timeline.binOf(fromMs)] as number) += weight;
    (this.#ends[this.#timeline.binOf(toMs)] as number) += weight;
  }

  /** The totals as each bin closes. Before the first, they are 0. */
  read(): LevelReading {
    const running = (values: Float64Array) => {
      const totals = values.slice(0, this.#timeline.bins);
      for (let bin = 1; bin < totals.length; bin++) (totals[bin] as number) += totals[bin - 1] as number;
      return (bin: number) => totals[bin] ?? 0;
    };
    const [started, ended] = [running(this.#starts), running(this.#ends)];
    const at = (bin: number) => started(bin) - ended(bin);
    let peak = 0;
    for (let bin = this.#timeline.bins - 1; bin >= 0; bin--) peak = Math.max(peak, at(bin));
    return { started, ended, at, peak };
  }
}

export interface LevelReading {
  started(bin: number): number;
  ended(bin: number): number;
  at(bin: number): number;
  peak: number;
}

export interface Silence {
  fromMs: number;
  toMs: number;
}

/** Event times, binned so that each silence longer than a bin is still known exactly. */
export class EventTimes {
  readonly #timeline: Timeline;
  readonly #firstMs: Float64Array;
  readonly #lastMs: Float64Array;

  constructor(timeline: Timeline) {
    this.#timeline = timeline;
    this.#firstMs = timeline.series("min");
    this.#lastMs = timeline.series("max");
  }

  add(ms: number): void {
    const bin = this.#timeline.binOf(ms);
    if (ms < (this.#firstMs[bin] as number)) this.#firstMs[bin] = ms;
    if (ms > (this.#lastMs[bin] as number)) this.#lastMs[bin] = ms;
  }

  /** Yields the stretches of at least `leastMs` with no event here, nor in `other`. */
  *silences(leastMs: number, other: EventTimes = this): Generator<Silence> {
    const { bins, widthMs } = this.#timeline;
    let fromMs = 0;
    for (let bin = 0; bin <= bins; bin++) {
      const toMs =
        bin === bins ? (bins - 1) * widthMs : Math.min(this.#firstMs[bin] as number, other.#firstMs[bin] as number);
      if (toMs === Number.POSITIVE_INFINITY) continue;
      if (toMs - fromMs >= leastMs) yield { fromMs, toMs };
      fromMs = Math.max(this.#lastMs[bin] as number, other.#lastMs[bin] as number);
    }
  }
}
