import type { RequestRecord } from "../../record.ts";
import { counted, grouped } from "../../words.ts";
import { type Delivery, holdsToolCall } from "../delivery.ts";
import { Samples } from "../samples.ts";
import { Level, type LevelReading, type Timeline } from "../timeline.ts";
import { adviceFor } from "./advice.ts";
import type { Detector, Evidence } from "./evidence.ts";

/**
 * The server counts as crowded when this many times more requests are in flight than it generates for. Crowded periods
 * must hold `CROWDED_SHARE` of all time in flight.
 */
const CROWD = 2;
const CROWDED_SHARE = 0.5;
/** If decoding is visible for only part of the time, the slot count is an estimate and needs this wider margin. */
const UNSEEN_CROWD = 3;
const SELDOM_SEEN = 0.6;
/** Fewer requests than this line up by chance, and a shorter time in a queue troubles nobody. */
const MIN_REQUESTS = 3;
const MIN_QUEUED_MS = 50;
/** A request that stood in a queue waited at least this many times the quickest wait. */
const QUEUED_WAIT = 1.5;
/** With fewer requests sent into a crowd, their waits may be long by chance. */
const MIN_LATECOMERS = 8;
/**
 * A server with slots to spare still admits only so many prompt tokens at each step, so long prompts with short answers
 * leave few generating. Servers take 256 or more; this leaves a margin.
 */
const PROMPT_TOKENS_PER_STEP = 192;

/** Answers asked to be shorter than this are nearly all prompt, and leave little generating to see. */
const BRIEF_TOKENS = 4;
/** So many of the answers may seem to end together only because this client was held up. */
const STRAY_SHARE = 0.1;

type Levels = Record<"inFlight" | "generating", LevelReading>;

/** How many requests the server seems to take at once, while more were in flight. */
interface Slots {
  atOnce: number;
  /** Whether the answers' times prove it, where few requests were sent into the crowd. */
  tookTurns(latecomers: number): boolean;
}

interface Crowd {
  meanInFlight: number;
  meanGenerating: number;
  answersPerMs: number;
}

/**
 * Tells a server with too few slots from one that is only slow to a first token. Both generate for few at once, but
 * only the first makes a newcomer wait until those ahead of it have finished.
 */
export class Queueing implements Detector {
  readonly #timeline: Timeline;
  readonly #inFlight: Level;
  readonly #generating: Level;
  /** The shortest TTFT among the requests sent in each bin. */
  readonly #waitMs: Float64Array;
  readonly #answeredMs: Float64Array;
  readonly #sums = {
    answers: 0,
    steady: 0,
    promptTokens: 0,
    steps: 0,
    tokens: 0,
    asked: 0,
    waitMs: 0,
    generatingMs: 0,
  };
  #quickestWaitMs = Number.POSITIVE_INFINITY;
  #bestMsPerToken = Number.POSITIVE_INFINITY;

  constructor(timeline: Timeline) {
    this.#timeline = timeline;
    this.#inFlight = new Level(timeline);
    this.#generating = new Level(timeline);
    this.#waitMs = timeline.series("min");
    this.#answeredMs = timeline.series("min");
  }

  add(record: RequestRecord, delivery: Delivery): void {
    const { sentMs, endMs, chunksMs, inputTokens, cachedTokens = 0, askedTokens } = record;
    const [firstMs, lastMs = endMs] = [chunksMs[0], chunksMs.at(-1)];
    this.#inFlight.add(sentMs, lastMs);
    if (firstMs === undefined) return;
    const waitMs = firstMs - sentMs;
    const tokens = Math.max(1, delivery.tokens);
    const bin = this.#timeline.binOf(sentMs);
    this.#generating.add(firstMs, lastMs);
    this.#waitMs[bin] = Math.min(this.#waitMs[bin] as number, waitMs);
    this.#answeredMs[bin] = Math.min(this.#answeredMs[bin] as number, firstMs);
    this.#quickestWaitMs = Math.min(this.#quickestWaitMs, waitMs);
    this.#bestMsPerToken = Math.min(this.#bestMsPerToken, (lastMs - sentMs) / tokens);

    const sums = this.#sums;
    sums.answers++;
    const isSteady = delivery.kind === "steady" && !holdsToolCall(record);
    if (isSteady) sums.steady++;
    sums.promptTokens += inputTokens - cachedTokens;
    sums.steps += isSteady ? chunksMs.length : tokens;
    sums.tokens += tokens;
    sums.asked += askedTokens;
    sums.waitMs += waitMs;
    sums.generatingMs += lastMs - firstMs;
  }

  serialised(evidence: Evidence): string | undefined {
    const { answers, steady, promptTokens, steps, asked, waitMs } = this.#sums;
    if (answers < MIN_REQUESTS || waitMs / answers < QUEUED_WAIT * this.#quickestWaitMs + MIN_QUEUED_MS)
      return undefined;
    const levels = { inFlight: this.#inFlight.read(), generating: this.#generating.read() };
    const areBrief = asked < BRIEF_TOKENS * answers;
    const seen = steady >= answers / 2 && !areBrief;
    const slots = seen ? this.#seenSlots(levels) : this.#inferredSlots(levels, evidence);
    if (!slots) return undefined;

    const { atOnce, tookTurns } = slots;
    if ((areBrief && atOnce > 1) || atOnce * promptTokens >= PROMPT_TOKENS_PER_STEP * steps) return undefined;
    const { running, waiting } = evidence.serverMetrics ?? {};
    if (running && running.max > CROWD * atOnce) return undefined;
    const latecomers = this.#queuedLatecomers(levels.inFlight, atOnce);
    if (latecomers === undefined) return undefined;
    const serverAgrees = running && waiting && running.max <= atOnce && waiting.mean >= atOnce;
    if (latecomers < MIN_LATECOMERS && !serverAgrees && (areBrief || !tookTurns(latecomers))) return undefined;

    return (
      `The server generated for ${seen ? "at most" : "about"} ${counted(atOnce, "request")} at once while up to ` +
      `${grouped(levels.inFlight.peak)} were in flight. The rest queued: the mean wait was ` +
      `${grouped(waitMs / answers)} ms, and the shortest ${grouped(this.#quickestWaitMs)} ms. ` +
      adviceFor("serialised", evidence) +
      (areBrief ? " With answers this short, the server may instead be fully busy reading prompts." : "")
    );
  }

  #seenSlots(levels: Levels): Slots | undefined {
    const { answers, generatingMs } = this.#sums;
    const atOnce = Math.max(1, levels.generating.peak);
    const crowd = this.#crowd(levels, atOnce);
    if (!crowd) return undefined;
    const generatingShare = crowd.meanGenerating / atOnce;
    if (generatingShare < SELDOM_SEEN && levels.inFlight.peak < UNSEEN_CROWD * atOnce) return undefined;
    // A slot is also taken while its prompt is read, which lasts about the quickest wait.
    const takenShare = generatingShare * (1 + (answers * this.#quickestWaitMs) / generatingMs);
    const wereFull = generatingShare > 0.8 || Math.abs(takenShare - 1) < 0.1;
    // With room for all, about this many answers would have run into another's time.
    const overlapsByChance = (answers * generatingShare ** atOnce) / atOnce;
    return { atOnce, tookTurns: (latecomers) => wereFull || Math.min(latecomers, overlapsByChance) >= MIN_REQUESTS };
  }

  /** Where generating can't be seen, it is judged by how many requests at the best pace would do the run's work. */
  #inferredSlots(levels: Levels, { run, metrics }: Evidence): Slots | undefined {
    const { answers, tokens } = this.#sums;
    const { peak } = levels.inFlight;
    const bestWorkMs = this.#bestMsPerToken * tokens;
    const paces = bestWorkMs / (1000 * metrics.durationS);
    const together = this.#endedTogether(levels.generating);
    const atOnce = Math.max(1, together, Math.round(paces));
    // Answers that end together, at little gain in pace, shared a batch on a server with no compute to spare.
    if (atOnce > 1 && together > 1.5 * paces) return undefined;
    // Under a schedule the best pace is a lone request's, and a batch that is merely slower would pass for a few slots.
    if (atOnce > 1 && run?.load.kind !== "concurrency") return undefined;
    if (peak < Math.max(atOnce + MIN_REQUESTS, UNSEEN_CROWD * atOnce)) return undefined;
    const crowd = this.#crowd(levels, atOnce);
    // Slots with a queue before them turn out answers at close to their best pace.
    if (!crowd || (crowd.answersPerMs * bestWorkMs) / answers < atOnce / 2) return undefined;
    return { atOnce, tookTurns: () => Math.abs(paces - 1) < 0.1 && crowd.meanInFlight > peak / 2 };
  }

  #crowd({ inFlight, generating }: Levels, atOnce: number): Crowd | undefined {
    const sums = { bins: 0, always: 0, inFlight: 0, generating: 0, answers: 0 };
    for (let bin = 0; bin < this.#timeline.bins; bin++) {
      sums.always += inFlight.at(bin);
      if (inFlight.at(bin) < CROWD * atOnce) continue;
      sums.bins++;
      sums.inFlight += inFlight.at(bin);
      sums.generating += generating.at(bin);
      sums.answers += generating.ended(Math.min(bin + 1, this.#timeline.bins - 1)) - generating.ended(bin);
    }
    if (sums.inFlight <= CROWDED_SHARE * sums.always) return undefined;
    return {
      meanInFlight: sums.inFlight / sums.bins,
      meanGenerating: sums.generating / sums.bins,
      answersPerMs: sums.answers / (sums.bins * this.#timeline.widthMs),
    };
  }

  /** One slot can't end two answers in much less than the quickest wait, so there are at least this many. */
  #endedTogether({ ended }: LevelReading): number {
    const span = Math.floor(this.#quickestWaitMs / 4 / this.#timeline.widthMs) + 1;
    const company = new Samples(0);
    for (let bin = 0; bin < this.#timeline.bins; bin++) {
      for (let answer = ended(bin - 1); answer < ended(bin); answer++) company.add(ended(bin) - ended(bin - span));
    }
    return Math.round(company.quantile(1 - STRAY_SHARE));
  }

  /** How many times requests were sent into a crowd. Undefined unless they had to wait their turn. */
  #queuedLatecomers({ started, ended }: LevelReading, atOnce: number): number | undefined {
    const timeline = this.#timeline;
    // Requests sent almost together reach the server in any order.
    const head = Math.ceil(this.#quickestWaitMs / timeline.widthMs / 2) + 1;
    let latecomers = 0;
    let jumpers = 0;
    for (let bin = 0; bin < timeline.bins; bin++) {
      const waitMs = this.#waitMs[bin] as number;
      const ahead = started(bin - head) - ended(bin);
      if (waitMs === Number.POSITIVE_INFINITY || ahead < CROWD * atOnce) continue;
      if (waitMs < QUEUED_WAIT * this.#quickestWaitMs) return undefined;
      const sent = started(bin) - started(bin - 1);
      latecomers += sent;
      if (ended(timeline.binOf(this.#answeredMs[bin] as number)) - ended(bin) < (ahead - atOnce) / 2) jumpers += sent;
    }
    return jumpers <= latecomers / 20 ? latecomers : undefined;
  }
}
