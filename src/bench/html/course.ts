import type { RequestRecord } from "../record.ts";
import { Level, Timeline } from "../report/timeline.ts";

const MOST_POINTS = 160;

type Values = (number | null)[];

/** How a run went over its time, a value for each of `seconds`. */
export interface CourseReading {
  spanS: number;
  seconds: number[];
  tokensPerS: Values;
  waiting: Values;
  generating: Values;
  /** To the first chunk, of the requests that were due then. */
  meanWaitMs: Values;
  longestWaitMs: Values;
}

export class Course {
  readonly #timeline = new Timeline();
  readonly #waiting = new Level(this.#timeline);
  readonly #generating = new Level(this.#timeline);
  readonly #tokens = this.#timeline.series("sum");
  readonly #answered = this.#timeline.series("sum");
  readonly #waitsMs = this.#timeline.series("sum");
  readonly #longestWaitMs = this.#timeline.series("max");

  add({ outcome, dueMs, endMs, chunksMs, outputTokens }: RequestRecord): void {
    const timeline = this.#timeline;
    const firstMs = chunksMs[0] ?? endMs;
    timeline.extendTo(Math.max(endMs, chunksMs.at(-1) ?? 0));
    this.#waiting.add(dueMs, firstMs);
    this.#generating.add(firstMs, endMs);
    if (outcome !== "completed") return;
    for (const ms of chunksMs) (this.#tokens[timeline.binOf(ms)] as number) += outputTokens / chunksMs.length;
    const bin = timeline.binOf(dueMs);
    (this.#answered[bin] as number)++;
    (this.#waitsMs[bin] as number) += firstMs - dueMs;
    this.#longestWaitMs[bin] = Math.max(this.#longestWaitMs[bin] as number, firstMs - dueMs);
  }

  /** Each point covers `leastMs` or more, since a rate over less than a few tokens' time is only noise. */
  read(leastMs: number): CourseReading {
    const { bins, widthMs } = this.#timeline;
    const count = Math.min(bins, MOST_POINTS, Math.max(8, Math.floor((bins * widthMs) / leastMs)));
    const points = Array.from({ length: count }, (_, point) => {
      const [from, to] = [Math.floor((point * bins) / count), Math.floor(((point + 1) * bins) / count)];
      return Array.from({ length: to - from }, (_, offset) => from + offset);
    });
    const sum = (point: number[], of: (bin: number) => number | undefined) =>
      point.reduce((total, bin) => total + (of(bin) as number), 0);
    const short = (value: number) => (Number.isFinite(value) ? Number(value.toPrecision(5)) : null);
    const means = (of: (bin: number) => number) => points.map((point) => short(sum(point, of) / point.length));
    return {
      spanS: (bins * widthMs) / 1000,
      seconds: means((bin) => ((bin + 0.5) * widthMs) / 1000) as number[],
      tokensPerS: means((bin) => (1000 * (this.#tokens[bin] as number)) / widthMs),
      waiting: means(this.#waiting.read().at),
      generating: means(this.#generating.read().at),
      meanWaitMs: points.map((point) =>
        short(sum(point, (bin) => this.#waitsMs[bin]) / sum(point, (bin) => this.#answered[bin])),
      ),
      longestWaitMs: points.map((point) => short(Math.max(...point.map((bin) => this.#longestWaitMs[bin] as number)))),
    };
  }
}
