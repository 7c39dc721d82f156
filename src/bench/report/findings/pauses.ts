import type { RequestRecord } from "../../record.ts";
import { counted, grouped } from "../../words.ts";
import { type Delivery, holdsToolCall } from "../delivery.ts";
import { Samples } from "../samples.ts";
import { EventTimes, Level, type Silence, type Timeline } from "../timeline.ts";
import { adviceFor } from "./advice.ts";
import { type Detector, type Evidence, ranInProcess } from "./evidence.ts";

/** A pause is a gap at least this long, and this many times its stream's usual gap. */
const MIN_PAUSE_MS = 500;
const PAUSE_FACTOR = 10;
/** Streams that stop within this, or two usual gaps, stop together. */
const TOGETHER_MS = 100;
/** A long prompt costs more a token than the best rate seen. */
const PREFILL_MARGIN = 3;
/** From this many tokens a chunk, a gap spans several of the server's steps. */
const BUNDLE = 1.5;
const THRASH_SHARE = 0.01;

/** The mean gap without the longest tenth, which any pauses are among. */
function usualGapMs(gapsMs: number[]): number {
  const kept = gapsMs.toSorted((a, b) => a - b).slice(0, Math.floor(0.9 * gapsMs.length));
  return kept.reduce((sum, gap) => sum + gap, 0) / kept.length;
}

/** Streams that stop for a while: all together in a stall, or some while others flow, as when a cache is full. */
export class Pauses implements Detector {
  readonly #timeline: Timeline;
  readonly #firstChunks: EventTimes;
  readonly #laterChunks: EventTimes;
  readonly #streams: Level;
  readonly #paused: Level;
  readonly #resumed: Level;
  readonly #unreadPromptTokens: Level;
  readonly #pausesMs = new Samples(0);
  readonly #usualGapsMs = new Samples(0);
  readonly #bundling = { tokens: 0, chunks: 0 };
  readonly #prompts = { total: 0, longest: 0, bestMsPerToken: Number.POSITIVE_INFINITY };

  constructor(timeline: Timeline) {
    this.#timeline = timeline;
    this.#firstChunks = new EventTimes(timeline);
    this.#laterChunks = new EventTimes(timeline);
    this.#streams = new Level(timeline);
    this.#paused = new Level(timeline);
    this.#resumed = new Level(timeline);
    this.#unreadPromptTokens = new Level(timeline);
  }

  add(record: RequestRecord, delivery: Delivery): void {
    const { chunksMs, endMs } = record;
    this.#addPrompt(record);
    for (let chunk = 0; chunk < chunksMs.length; chunk++)
      (chunk === 0 ? this.#firstChunks : this.#laterChunks).add(chunksMs[chunk] as number);
    if (delivery.kind !== "steady" || holdsToolCall(record)) return;
    this.#bundling.tokens += delivery.tokens;
    this.#bundling.chunks += chunksMs.length;
    // A stream that never finished was silent until it was given up.
    const unfinished = record.outcome !== "completed" && record.outputTokens < record.askedTokens;
    const times = unfinished ? [...chunksMs, endMs] : chunksMs;
    this.#streams.add(times[0] as number, times.at(-1) as number);
    if (!unfinished && delivery.longestGapMs < MIN_PAUSE_MS) return;

    const gapsMs = times.slice(1).map((time, gap) => time - (times[gap] as number));
    const usualMs = usualGapMs(gapsMs);
    const leastMs = Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * usualMs, 2 * (record.lag?.worstReadMs ?? 0));
    for (const [gap, gapMs] of gapsMs.entries()) {
      const steps = gap + 2 === chunksMs.length ? 1 + (record.silentTailTokens ?? 0) : 1;
      if (!(gapMs / steps >= leastMs)) continue;
      const fromMs = times[gap] as number;
      this.#usualGapsMs.add(usualMs);
      this.#paused.add(fromMs, fromMs + gapMs);
      if (gap + 1 === chunksMs.length || gapMs < (MIN_PAUSE_MS * delivery.tokens) / chunksMs.length) continue;
      this.#resumed.add(fromMs, fromMs + gapMs);
      this.#pausesMs.add(gapMs);
    }
  }

  stall(evidence: Evidence): string | undefined {
    const stalls = this.#stalls(evidence);
    if (stalls.length === 0) return undefined;
    const lengthOf = ({ fromMs, toMs }: Silence) => (toMs - fromMs) / 1000;
    const worst = stalls.reduce((a, b) => (lengthOf(b) > lengthOf(a) ? b : a));
    const totalS = stalls.reduce((sum, stall) => sum + lengthOf(stall), 0);
    const who =
      worst.streams === 1 ? "The only stream fell silent" : `All ${grouped(worst.streams)} streams fell silent`;
    const others =
      stalls.length > 1 ? ` That was the longest of ${stalls.length} stalls, ${grouped(totalS, 1)} s in all.` : "";
    const advice = ranInProcess(evidence)
      ? "Check that the machine was not swapping, or busy with other work."
      : "See the server's log for then. Usual causes are compilation, garbage collection, swapping and a blocked " +
        "scheduler.";
    return `${who} for ${grouped(lengthOf(worst), 1)} s, ${grouped(worst.fromMs / 1000, 1)} s into the run.${others} ${advice}`;
  }

  kvThrash(evidence: Evidence): string | undefined {
    const sign = this.#thrashSign(evidence);
    return sign && `${sign} ${adviceFor("kv-thrash", evidence)}`;
  }

  #thrashSign({ counters, serverMetrics, metrics }: Evidence): string | undefined {
    if (counters) {
      if (counters.preemptions === 0) return undefined;
      const recomputed = counted(counters.recomputedTokens, "token");
      return `The cache ran out: ${counted(counters.preemptions, "preemption")}, and ${recomputed} computed again.`;
    }
    if (serverMetrics?.preemptions)
      return `The server counted ${counted(serverMetrics.preemptions, "preemption")}: its KV cache ran out.`;
    const count = this.#lonePauses();
    if (count < Math.max(2, THRASH_SHARE * metrics.requests.sent)) return undefined;
    return (
      `Streams paused and resumed ${grouped(count)} times while others flowed, typically for ` +
      `${grouped(this.#pausesMs.quantile(0.5) / 1000, 1)} s, as when a full KV cache preempts them.` +
      (serverMetrics?.preemptions === 0
        ? " The server counted no preemption, so it may only be short of processor time."
        : "")
    );
  }

  #addPrompt({ inputTokens, cachedTokens = 0, sentMs, chunksMs: [firstMs], endMs }: RequestRecord): void {
    const tokens = inputTokens - cachedTokens;
    if (tokens <= 0) return;
    this.#unreadPromptTokens.add(sentMs, firstMs ?? endMs, tokens);
    if (firstMs === undefined) return;
    const prompts = this.#prompts;
    prompts.total += tokens;
    prompts.longest = Math.max(prompts.longest, tokens);
    prompts.bestMsPerToken = Math.min(prompts.bestMsPerToken, (firstMs - sentMs) / tokens);
  }

  get #togetherMs(): number {
    return Math.max(TOGETHER_MS, 2 * this.#usualGapsMs.quantile(0.5)) + this.#timeline.widthMs;
  }

  #stalls({ metrics }: Evidence): (Silence & { streams: number })[] {
    if (this.#usualGapsMs.count === 0) return [];
    const timeline = this.#timeline;
    const [streams, paused, unread] = [this.#streams.read(), this.#paused.read(), this.#unreadPromptTokens.read()];
    const { total, longest, bestMsPerToken } = this.#prompts;
    const msPerToken = total > 0 ? Math.min(bestMsPerToken, (1000 * metrics.durationS) / total) : 0;
    const togetherMs = this.#togetherMs;
    const isBundled = this.#bundling.tokens >= BUNDLE * this.#bundling.chunks;
    return [...this.#laterChunks.silences(MIN_PAUSE_MS, this.#firstChunks)].flatMap(({ fromMs, toMs }) => {
      const [before, start] = [timeline.binOf(fromMs - togetherMs), timeline.binOf(fromMs)];
      const stopped = Math.min(paused.at(start), paused.started(start) - paused.started(before - 1));
      const flowing = streams.at(before) - paused.at(before);
      // One stream alone, in a run that had many, is only its own pause.
      if (stopped < Math.max(flowing / 2, streams.peak > 2 ? 2 : 1)) return [];
      // A server may make its streams wait while it reads prompts: those it then answers, and part of one more.
      const answered = unread.ended(timeline.binOf(toMs + (toMs - fromMs) / 50) + 1) - unread.ended(start);
      const waiting = unread.at(timeline.binOf(fromMs + (toMs - fromMs) / 10));
      // Where a chunk waits for several tokens, prompts that were read do not show until later.
      const read = isBundled ? unread.at(timeline.binOf(toMs) - 1) : Math.min(waiting, answered + longest);
      const prefillMs = msPerToken * read;
      return toMs - fromMs > PREFILL_MARGIN * prefillMs ? [{ fromMs, toMs, streams: streams.at(start) }] : [];
    });
  }

  /** How many pauses ended, and did not begin when every stream was silent. */
  #lonePauses(): number {
    let count = this.#pausesMs.count;
    if (count === 0) return 0;
    const { started } = this.#resumed.read();
    const togetherMs = this.#togetherMs;
    let done = -1;
    for (const { fromMs, toMs } of this.#laterChunks.silences(MIN_PAUSE_MS / 2)) {
      const last = this.#timeline.binOf(toMs - MIN_PAUSE_MS / 2);
      count -= started(last) - started(Math.max(done, this.#timeline.binOf(fromMs - togetherMs) - 1));
      done = last;
    }
    return count;
  }
}
