import { setImmediate } from "node:timers/promises";
import { RECORD_VERSION, type RequestRecord, type RunIdentity, toMicrosecond } from "../record.ts";
import type { Reply, Sampled, Target } from "../targets/target.ts";
import type { BenchRequest, Step, Workload } from "../workload/types.ts";
import { arrivalTimes } from "./arrivals.ts";
import { withGreedySample } from "./greedy-sample.ts";
import { Pacer } from "./pacer.ts";
import { countClients, countInShard, createStart, type LoadPlan, type Start, WHOLE } from "./plan.ts";
import { Backoff, cancelPointAt, thinkTimeAt } from "./user.ts";

/** The requests from index `from` up to, but without, `to`. */
export interface Slice {
  from: number;
  to: number;
}

export interface RunHooks {
  /** Stops sending, and interrupts the requests in flight. */
  signal: AbortSignal;
  /** The first requests are prepared, and the clock is started, only after this has settled. */
  onWarmedUp?(failures: number): void | Promise<void>;
  /** Called as each request ends. Nothing else keeps the records. */
  onRecord(record: RequestRecord): void;
  /** Called for each request that the plan's `sample` drew. */
  onSampled?(sampled: Sampled, record: RequestRecord): void;
  /**
   * Only these parts of the workload are sent. The next is asked for once all the records of the last have been given.
   * Each slice's records have their own identity and zero. The run's identity is that of the first slice.
   */
  slices?: AsyncIterable<Slice> | undefined;
}

/** One thread's part in a run. */
export interface ThreadShare {
  /** Of `threads`, from 0. */
  thread: number;
  threads: number;
  /** Returns the number, within the shard, of the next request that no thread has taken. */
  claim(): number;
  /** Waits for every thread to have warmed up. */
  warmedUp(failures: number): Promise<void>;
  /** Waits for every thread to have its first requests ready. */
  ready(): Promise<Start>;
  /** How long sending may keep the thread from reading. */
  sliceMs: number;
  /** Stops sending, and interrupts the requests in flight. */
  signal: AbortSignal;
  /** Called as each request ends. */
  onRecord(record: RequestRecord, reply: Reply): void;
}

/** When a request goes out. */
interface Timing {
  /** Its number among its conversation's requests, from 0. */
  step: number;
  /** It is sent no sooner. */
  atMs: number;
  /** When its client became free to send it. */
  freeMs: number;
  /** Only closed-loop clients back off. */
  backoff: Backoff | undefined;
}

/**
 * How long before its due time a request is prepared. A long lead would hold many idle connections and request bodies,
 * so only the first requests of a closed loop get one.
 */
const LEAD_MS = { staggered: 5000, other: 250 };
/** An open loop with no concurrency limit prepares this many requests at a time, before and after the start. */
const BURST = { before: 2048, after: 16 };
/** Bodies with images are large, so an open loop holds only this many that are not yet sent. */
const MOST_UNSENT_WITH_IMAGES = 128;

const failureOf = (reply: Reply) => (reply.outcome === "failed" ? reply.error : undefined);

/** Sends one thread's share of a workload. Request `index` and its due time are the same whichever thread takes it. */
export class Driver {
  readonly #workload: Workload;
  readonly #target: Target;
  readonly #plan: LoadPlan;
  readonly #share: ThreadShare;
  readonly #pacer: Pacer;
  /** Times the warm-up's waits, which come before the run's clock starts. */
  readonly #warmUpPacer = new Pacer(Infinity);
  readonly #dueAt: (request: BenchRequest) => number;
  readonly #closed: boolean;
  readonly #endMs: number;
  /** The first requests' preparations. The clock starts once they are done. */
  #preparing: Promise<unknown>[] | undefined = [];
  #start: Start | undefined;
  /** Requests that are being prepared, or wait for their due time. */
  #unsent = 0;

  constructor(workload: Workload, target: Target, plan: LoadPlan, share: ThreadShare) {
    this.#workload = workload;
    this.#target = withGreedySample(target, plan.sample);
    this.#plan = plan;
    this.#share = share;
    this.#pacer = new Pacer(share.sliceMs);
    this.#dueAt = this.#schedule();
    this.#closed = plan.pattern.kind === "concurrency";
    this.#endMs = plan.durationMs ?? Number.POSITIVE_INFINITY;
  }

  async run(): Promise<void> {
    const { thread, threads, signal } = this.#share;
    const length = countInShard(countClients(this.#plan, this.#workload), this.#plan.shard) || 1;
    const own = Array.from({ length }, (_, nth) => this.#inWhole(nth)).filter((_, nth) => nth % threads === thread);
    for (const pacer of [this.#pacer, this.#warmUpPacer]) signal.addEventListener("abort", () => pacer.cancel());
    this.#warmUpPacer.start(0);
    const failures = await Promise.all(own.map((client) => this.#warmUp(client)));
    await this.#share.warmedUp(failures.reduce((sum, count) => sum + count, 0));

    const sending = this.#plan.concurrency > 0 ? own.map(() => this.#client()) : [this.#dispatch()];
    await Promise.all([...sending, this.#begin()]);
  }

  /** Converts this shard's `nth` client or request to its number in the whole run. */
  #inWhole(nth: number): number {
    const { index, count } = this.#plan.shard ?? WHOLE;
    return index + nth * count;
  }

  async #begin(): Promise<void> {
    await Promise.all(this.#preparing ?? []);
    this.#preparing = undefined;
    this.#start = await this.#share.ready();
    this.#pacer.start(this.#start.zeroMs);
  }

  #schedule(): (request: BenchRequest) => number {
    const { pattern, seed, durationMs } = this.#plan;
    if (pattern.kind === "rate") {
      const arrivalAt = arrivalTimes(pattern, seed, this.#workload.count, durationMs);
      return ({ index }) => arrivalAt(index);
    }
    if (pattern.kind === "trace") return ({ arrivalMs = 0 }) => arrivalMs;
    const clients = countClients(this.#plan, this.#workload);
    return ({ index }) => (index < clients ? (pattern.staggerMs * index) / clients : 0);
  }

  /** Returns how many warm-up requests failed. Warm-up request 0 is reserved for the initial check. */
  async #warmUp(client: number): Promise<number> {
    const { warmUp } = this.#plan;
    const { signal } = this.#share;
    const backoff = new Backoff();
    let failures = 0;
    for (let round = 0; round < warmUp && !signal.aborted; round++) {
      const send = await this.#target.prepare(this.#workload.warmUpAt(1 + client * warmUp + round), signal);
      const reply = await send();
      if (reply.outcome === "failed") failures++;
      backoff.update(reply.endMs, failureOf(reply));
      await this.#warmUpPacer.at(backoff.untilMs, () => {});
    }
    return failures;
  }

  #claim(): { request: BenchRequest; dueMs: number } | undefined {
    if (this.#share.signal.aborted || (this.#closed && this.#pacer.now() >= this.#endMs)) return undefined;
    const index = this.#inWhole(this.#share.claim());
    if (index >= this.#workload.count) return undefined;
    const request = this.#workload.requestAt(index);
    const dueMs = this.#dueAt(request);
    return dueMs < this.#endMs ? { request, dueMs } : undefined;
  }

  /**
   * Waits until it is time to prepare a request. Returns undefined if that is now, so that `#begin` sees the first
   * requests being prepared.
   */
  #untilLead(dueMs: number, leadMs = LEAD_MS.other): Promise<unknown> | undefined {
    return dueMs - leadMs > this.#pacer.now() ? this.#pacer.at(dueMs - leadMs, () => {}) : undefined;
  }

  /** One client of a limited number: it starts its next conversation once its last has ended. */
  async #client(): Promise<void> {
    const backoff = this.#closed ? new Backoff() : undefined;
    let freeMs: number | undefined;
    for (let next = this.#claim(); next; next = this.#claim()) {
      let atMs = next.dueMs;
      if (backoff && freeMs !== undefined) {
        const thinkMs = thinkTimeAt(this.#plan, { index: next.request.index, step: 0 });
        atMs = Math.max(atMs, freeMs + thinkMs, backoff.untilMs);
        if (atMs >= this.#endMs) return;
      }
      const lead = this.#untilLead(atMs, this.#closed && freeMs === undefined ? LEAD_MS.staggered : LEAD_MS.other);
      if (lead) await lead;
      freeMs = await this.#sendConversation(next.request, { step: 0, atMs, freeMs: freeMs ?? 0, backoff });
      // The conversation would outlast the run. A schedule's requests that were due in time are still sent.
      if (freeMs === Infinity && !this.#closed) freeMs = this.#pacer.now();
      if (backoff && Math.max(freeMs, backoff.untilMs) >= this.#endMs) return;
    }
  }

  /** Starts each request when it is due, however many are in flight. */
  async #dispatch(): Promise<void> {
    const open = new Set<Promise<unknown>>();
    const mostUnsent = this.#workload.uses.parts.some((part) => part.includes("image"))
      ? MOST_UNSENT_WITH_IMAGES
      : Infinity;
    let burst = BURST.before;
    for (let next = this.#claim(); next; next = this.#claim()) {
      const wait = this.#untilLead(next.dueMs) ?? (burst-- > 0 ? undefined : this.#pacer.at(0, setImmediate));
      if (wait) {
        await wait;
        burst = BURST.after;
      }
      while (this.#unsent >= mostUnsent && !this.#share.signal.aborted)
        await this.#pacer.at(this.#pacer.now() + 1, () => {});
      const timing = { step: 0, atMs: next.dueMs, freeMs: 0, backoff: undefined };
      const conversation: Promise<unknown> = this.#sendConversation(next.request, timing).then(() =>
        open.delete(conversation),
      );
      open.add(conversation);
    }
    await Promise.all(open);
  }

  /** Sends a conversation's requests, and gives the time that it ended. That is Infinity if the run ended first. */
  #sendConversation(first: BenchRequest, timing: Timing): Promise<number> {
    const steps = this.#workload.stepsAt?.(first.index);
    return steps ? this.#sendSteps(first, steps, timing) : this.#sendTurns(first, timing);
  }

  /** Each turn holds the answer before it, so a failure ends the conversation. A cancelled answer is kept as it is. */
  async #sendTurns(first: BenchRequest, opening: Timing): Promise<number> {
    const startMs = Math.max(opening.atMs, opening.freeMs);
    let request = first;
    for (let reply = await this.#send(first, opening); reply; ) {
      const endMs = this.#sinceZero(reply.endMs);
      const isAnswered = reply.outcome === "completed" || reply.outcome === "cancelled";
      const next = isAnswered && this.#workload.nextTurn(request, { ...reply, text: reply.text ?? "" });
      if (!next) return endMs;
      request = next;
      const untilMs = next.arrivalMs === undefined ? 0 : startMs + next.arrivalMs - (first.arrivalMs ?? 0);
      const recordedMs = Math.max(next.delayMs ?? 0, untilMs - endMs);
      const thinkMs = thinkTimeAt(this.#plan, { index: next.index, step: next.turn }, recordedMs);
      reply = await this.#sendLater(() => next, { ...opening, step: next.turn, atMs: endMs + thinkMs, freeMs: endMs });
    }
    return Infinity;
  }

  /** A step waits for those before it to end, in any way: its prompt does not hold their answers. */
  async #sendSteps(first: BenchRequest, steps: Step[], opening: Timing): Promise<number> {
    const startMs = Math.max(opening.atMs, opening.freeMs);
    const endOf = (reply: Reply | undefined) => (reply ? this.#sinceZero(reply.endMs) : Infinity);
    const lastOf = (times: number[]) => times.reduce((a, b) => Math.max(a, b), startMs);
    const ends = [this.#send(first, opening).then(endOf)];
    const follow = async ({ after, delayMs, offsetMs = 0, request }: Step, step: number) => {
      const freeMs = lastOf(await Promise.all(after.map((earlier) => ends[earlier] as Promise<number>)));
      const recordedMs = Math.max(delayMs, startMs + offsetMs - freeMs);
      const atMs = freeMs + thinkTimeAt(this.#plan, { index: first.index, step }, recordedMs);
      return endOf(await this.#sendLater(request, { ...opening, step, atMs, freeMs }));
    };
    for (const step of steps.slice(1)) ends.push(follow(step, ends.length));
    return lastOf(await Promise.all(ends));
  }

  /** Waits out a later request's think time and any backoff, unless the run would end first. */
  async #sendLater(request: () => BenchRequest, timing: Timing): Promise<Reply | undefined> {
    const atMs = Math.max(timing.atMs, timing.backoff?.untilMs ?? 0);
    if (atMs >= this.#endMs) return undefined;
    const lead = this.#untilLead(atMs);
    if (lead) await lead;
    return this.#share.signal.aborted ? undefined : this.#send(request(), { ...timing, atMs });
  }

  /** Sends one request and records it. Undefined if the run was stopped first. */
  async #send(given: BenchRequest, { step, atMs, freeMs, backoff }: Timing): Promise<Reply | undefined> {
    const { signal } = this.#share;
    if (signal.aborted) return undefined;
    const cancelAfterChunks = cancelPointAt(this.#plan, { index: given.index, step }, given.outputTokens);
    const request = cancelAfterChunks ? { ...given, cancelAfterChunks } : given;
    const isScheduled = !this.#closed && step === 0;
    const askedMs = this.#pacer.now();
    this.#unsent++;
    const preparing = this.#target.prepare(request, signal);
    this.#preparing?.push(preparing);
    const send = await preparing;
    const readyMs = this.#pacer.now();
    const sendNow = () => {
      this.#unsent--;
      return send();
    };
    const reply = await this.#pacer.at(atMs, sendNow, isScheduled);
    if (!reply) return undefined;

    // Building the body is the client's own delay. Connecting is left out, since a server may be slow to accept.
    const couldMs = Math.max(atMs, freeMs);
    const builtMs = reply.builtMs === undefined ? askedMs : this.#sinceZero(reply.builtMs);
    const lateMs = Math.max(0, builtMs - couldMs) + this.#sinceZero(reply.sentMs) - Math.max(couldMs, readyMs);
    const record = this.#toRecord(request, reply, isScheduled ? atMs : undefined, lateMs);
    backoff?.update(record.endMs, failureOf(reply));
    this.#share.onRecord(record, reply);
    return reply;
  }

  #sinceZero(ms: number): number {
    return toMicrosecond(ms - (this.#start as Start).zeroMs);
  }

  /** `dueMs` is undefined in a closed loop and for later turns, where a request is due when it is sent. */
  #toRecord(request: BenchRequest, reply: Reply, dueMs: number | undefined, lateMs: number): RequestRecord {
    const { text, message, tokenIds, generated, sampled, evidence, unchecked, builtMs, ...facts } = reply;
    const { sentMs, endMs, chunksMs, connectMs, readLag, firstAnswerMs, firstToolCallMs, ...rest } = facts;
    return {
      v: RECORD_VERSION,
      run: (this.#start as Start).run,
      index: request.index,
      turn: this.#workload.multiTurn ? request.turn : undefined,
      agent: request.agent,
      ...rest,
      askedTokens: request.outputTokens,
      cacheableTokens: request.cacheableTokens,
      mayHitTokens: request.mayHitTokens,
      dueMs: dueMs === undefined ? this.#sinceZero(sentMs) : toMicrosecond(dueMs),
      sentMs: this.#sinceZero(sentMs),
      endMs: this.#sinceZero(endMs),
      connectMs: connectMs && toMicrosecond(connectMs),
      firstAnswerMs: firstAnswerMs && this.#sinceZero(firstAnswerMs),
      firstToolCallMs: firstToolCallMs && this.#sinceZero(firstToolCallMs),
      lag: readLag && {
        sendMs: toMicrosecond(Math.max(0, lateMs)),
        firstReadMs: toMicrosecond(readLag.firstReadMs),
        worstReadMs: toMicrosecond(readLag.worstReadMs),
        suspendedMs: readLag.suspendedMs && Math.round(readLag.suspendedMs),
      },
      chunksMs: chunksMs.map((ms) => this.#sinceZero(ms)),
    };
  }
}

/** Sends a whole workload without worker threads, as the in-process engine needs. */
export async function sendFromThisThread(
  workload: Workload,
  target: Target,
  plan: LoadPlan,
  hooks: RunHooks,
  expectations?: Pick<RunIdentity, "expectsShortOutput">,
): Promise<RunIdentity> {
  let next = 0;
  let start: Start | undefined;
  await new Driver(workload, target, plan, {
    ...hooks,
    onRecord(record, { sampled }) {
      if (sampled) hooks.onSampled?.(sampled, record);
      hooks.onRecord(record);
    },
    thread: 0,
    threads: 1,
    claim: () => next++,
    // No need to yield: the engine timestamps its own tokens, and batches the requests that are submitted together.
    sliceMs: Number.POSITIVE_INFINITY,
    warmedUp: async (failures) => hooks.onWarmedUp?.(failures),
    async ready() {
      start = createStart(plan, workload, 0);
      Object.assign(start.run, expectations);
      return start;
    },
  }).run();
  return (start as Start).run;
}
