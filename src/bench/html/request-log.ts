import type { RequestRecord } from "../record.ts";
import type { Requests } from "./browser/chart.ts";

/** The timeline shows no more, so that memory and the page stay bounded. */
export const MAX_DRAWN = 200_000;
/** A gap is a pause when it is both this long and this many times the stream's median gap. */
const PAUSE = { leastMs: 100, timesUsual: 5, mostKept: 8 };
const MAX_FAULT_LENGTH = 200;

type Pause = [fromMs: number, toMs: number];

interface Entry {
  index: number;
  dueMs: number;
  firstMs: number;
  endMs: number;
  input: number;
  output: number;
  pauses: Pause[];
  fault: string | undefined;
  isCancelled: boolean;
}

function findPauses({ chunksMs, endMs }: RequestRecord): Pause[] {
  // A stream that hangs is silent from its last chunk to its end.
  const gaps = chunksMs.map((ms, at) => (chunksMs[at + 1] ?? endMs) - ms);
  if (!gaps.some((gap) => gap >= PAUSE.leastMs)) return [];
  const usualMs = Float64Array.from(gaps).sort()[Math.floor(gaps.length / 2)] as number;
  const leastMs = Math.max(PAUSE.leastMs, PAUSE.timesUsual * usualMs);
  return gaps
    .flatMap((gap, at) => (gap >= leastMs ? { gap, fromMs: chunksMs[at] as number } : []))
    .sort((a, b) => b.gap - a.gap)
    .slice(0, PAUSE.mostKept)
    .map(({ gap, fromMs }) => [fromMs, fromMs + gap]);
}

function faultOf(record: RequestRecord): string | undefined {
  if (record.outcome === "failed") return `${record.error.cause}: ${record.error.message}`.slice(0, MAX_FAULT_LENGTH);
  return record.outcome === "interrupted" ? "Interrupted." : undefined;
}

function insertFalling(values: number[], value: number): void {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if ((values[middle] as number) > value) low = middle + 1;
    else high = middle;
  }
  values.splice(low, 0, value);
}

/** Each request takes the lowest free lane, so there are as many as were ever in flight at once. */
function assignLanes(entries: Entry[]): { lane: number[]; lanes: number } {
  const byEnd = entries.map(({ endMs }, place) => ({ endMs, place })).sort((a, b) => a.endMs - b.endMs);
  const lane: number[] = [];
  const free: number[] = [];
  const firstAnswersMs: number[] = [];
  let ended = 0;
  for (const { dueMs, firstMs } of entries) {
    for (let next = byEnd[ended]; next && next.endMs <= dueMs && next.place < lane.length; next = byEnd[++ended])
      insertFalling(free, lane[next.place] as number);
    lane.push(free.pop() ?? firstAnswersMs.push(firstMs) - 1);
  }
  // In the order that they were first answered, requests served one at a time make a staircase.
  const order = firstAnswersMs.map((ms, each) => ({ ms, each })).sort((a, b) => a.ms - b.ms);
  const ranks = new Map(order.map(({ each }, rank) => [each, rank]));
  return { lane: lane.map((each) => ranks.get(each) as number), lanes: ranks.size };
}

/** The little of each request that the timeline draws. */
export class RequestLog {
  readonly #entries: Entry[] = [];

  add(record: RequestRecord): void {
    if (this.#entries.length === MAX_DRAWN) return;
    const { index, dueMs, endMs, chunksMs, inputTokens: input, outputTokens: output } = record;
    const firstMs = chunksMs[0] ?? endMs;
    this.#entries.push({
      index,
      dueMs,
      firstMs,
      endMs,
      input,
      output,
      pauses: findPauses(record),
      fault: faultOf(record),
      isCancelled: record.outcome === "cancelled",
    });
  }

  chart(spanS: number): Requests {
    const entries = this.#entries.sort((a, b) => a.dueMs - b.dueMs || a.index - b.index);
    const rounded = (ms: number) => Math.round(10 * ms) / 10;
    const column = (of: (entry: Entry) => number) => entries.map((entry) => rounded(of(entry)));
    return {
      kind: "requests",
      spanS,
      ...assignLanes(entries),
      index: column(({ index }) => index),
      due: column(({ dueMs }) => dueMs),
      wait: column(({ dueMs, firstMs }) => firstMs - dueMs),
      generate: column(({ firstMs, endMs }) => endMs - firstMs),
      input: column(({ input }) => input),
      output: column(({ output }) => output),
      pauses: entries.flatMap(({ pauses }, place) =>
        pauses.map(([fromMs, toMs]): Requests["pauses"][number] => [place, rounded(fromMs), rounded(toMs)]),
      ),
      cancelled: entries.flatMap(({ isCancelled }, place) => (isCancelled ? place : [])),
      faults: Object.fromEntries(entries.flatMap(({ fault }, place) => (fault ? [[place, fault]] : []))),
    };
  }
}
