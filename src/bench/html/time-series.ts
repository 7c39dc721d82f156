import type { RequestRecord } from "../record.ts";
import { Level, Timeline } from "../report/timeline.ts";

/** A rate over only a few chunks is noise. */
const POINTS = { least: 24, most: 160, chunksInEach: 40 };

type Values = (number | null)[];

/** How a run went over its time, a value for each of `seconds`. */
export interface TimeSeriesValues {
  spanS: number;
  seconds: number[];
  tokensPerS: Values;
  waiting: Values;
  generating: Values;
  /** The TTFT of the requests that were due in each bin. */
  meanWaitMs: Values;
  longestWaitMs: Values;
  /** The longest inter-token latency that began in each bin. */
  longestGapMs: Values;
}

export class TimeSeries {
  readonly #timeline = new Timeline();
  readonly #waiting = new Level(this.#timeline);
  readonly #generating = new Level(this.#timeline);
  readonly #tokens = this.#timeline.series("sum");
  readonly #answered = this.#timeline.series("sum");
  readonly #waitsMs = this.#timeline.series("sum");
  readonly #longestWaitMs = this.#timeline.series("max");
  readonly #longestGapMs = this.#timeline.series("max");
  #chunks = 0;

  add({ outcome, dueMs, endMs, chunksMs, outputTokens }: RequestRecord): void {
    const timeline = this.#timeline;
    const firstMs = chunksMs[0] ?? endMs;
    timeline.extendTo(Math.max(endMs, chunksMs.at(-1) ?? 0));
    this.#waiting.add(dueMs, firstMs);
    this.#generating.add(firstMs, endMs);
    if (outcome !== "completed") return;
    this.#chunks += chunksMs.length;
    for (const [chunk, ms] of chunksMs.entries()) {
      const bin = timeline.binOf(ms);
      const gapMs = (chunksMs[chunk + 1] ?? Number.NaN) - ms;
      (this.#tokens[bin] as number) += outputTokens / chunksMs.length;
      if (gapMs > (this.#longestGapMs[bin] as number)) this.#longestGapMs[bin] = gapMs;
    }
    const bin = timeline.binOf(dueMs);
    (this.#answered[bin] as number)++;
    (this.#waitsMs[bin] as number) += firstMs - dueMs;
    this.#longestWaitMs[bin] = Math.max(this.#longestWaitMs[bin] as number, firstMs - dueMs);
  }

  /** Unless the run is short, each point covers `leastMs` or more. */
  read(leastMs: number): TimeSeriesValues {
    const { bins, widthMs } = this.#timeline;
    const steady = Math.floor(Math.min((bins * widthMs) / leastMs, this.#chunks / POINTS.chunksInEach));
    const count = Math.min(bins, POINTS.most, Math.max(POINTS.least, steady));
    const points = Array.from({ length: count }, (_, point) => {
      const [from, to] = [Math.floor((point * bins) / count), Math.floor(((point + 1) * bins) / count)];
      return Array.from({ length: to - from }, (_, offset) => from + offset);
    });
    const sum = (point: number[], of: (bin: number) => number | undefined) =>
      point.reduce((total, bin) => total + (of(bin) as number), 0);
    const short = (value: number) => (Number.isFinite(value) ? Number(value.toPrecision(5)) : null);
    const means = (of: (bin: number) => number) => points.map((point) => short(sum(point, of) / point.length));
    const peaks = (values: Float64Array) =>
      points.map((point) => short(Math.max(...point.map((bin) => values[bin] as number))));
    return {
      spanS: (bins * widthMs) / 1000,
      seconds: means((bin) => ((bin + 0.5) * widthMs) / 1000) as number[],
      tokensPerS: means((bin) => (1000 * (this.#tokens[bin] as number)) / widthMs),
      waiting: means(this.#waiting.read().at),
      generating: means(this.#generating.read().at),
      meanWaitMs: points.map((point) =>
        short(sum(point, (bin) => this.#waitsMs[bin]) / sum(point, (bin) => this.#answered[bin])),
      ),
      longestWaitMs: peaks(this.#longestWaitMs),
      longestGapMs: peaks(this.#longestGapMs),
    };
  }
}
