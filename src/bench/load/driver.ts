import { setImmediate } from "node:timers/promises";
import { RECORD_VERSION, type RequestRecord, type RunIdentity, toMicrosecond } from "../record.ts";
import type { Reply, Target } from "../targets/target.ts";
import type { BenchRequest, Workload } from "../workload/types.ts";
import { arrivalTimes } from "./arrivals.ts";
import { Pacer } from "./pacer.ts";
import { countClients, countInShard, createStart, type LoadPlan, type Start, WHOLE } from "./plan.ts";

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

/**
 * How long before its due time a request is prepared. In an open loop, a longer lead would hold many idle connections.
 */
const LEAD_MS = { closed: 5000, scheduled: 250 };
/** An open loop with no concurrency limit prepares this many requests at a time, before and after the start. */
const BURST = { before: 2048, after: 16 };

/** Sends one thread's share of a workload. Request `index` and its due time are the same whichever thread takes it. */
class Driver {
  readonly #workload: Workload;
  readonly #target: Target;
  readonly #plan: LoadPlan;
  readonly #share: ThreadShare;
  readonly #pacer: Pacer;
  readonly #dueAt: (request: BenchRequest) => number;
  readonly #closed: boolean;
  readonly #endMs: number;
  /** The first requests' preparations. The clock starts once they are done. */
  #preparing: Promise<unknown>[] | undefined = [];
  #start: Start | undefined;

  constructor(workload: Workload, target: Target, plan: LoadPlan, share: ThreadShare) {
    this.#workload = workload;
    this.#target = target;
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
    signal.addEventListener("abort", () => this.#pacer.cancel());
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
    let failures = 0;
    for (let round = 0; round < warmUp && !signal.aborted; round++) {
      const send = await this.#target.prepare(this.#workload.warmUpAt(1 + client * warmUp + round), signal);
      if ((await send()).outcome === "failed") failures++;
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
  #untilLead(dueMs: number): Promise<unknown> | undefined {
    const leadAtMs = dueMs - (this.#closed ? LEAD_MS.closed : LEAD_MS.scheduled);
    return leadAtMs > this.#pacer.now() ? this.#pacer.at(leadAtMs, () => {}) : undefined;
  }

  /** One closed-loop client: it sends its next request as soon as its last has ended. */
  async #client(): Promise<void> {
    let freeMs = 0;
    for (let next = this.#claim(); next; next = this.#claim()) {
      const lead = this.#untilLead(next.dueMs);
      if (lead) await lead;
      freeMs = await this.#converse(next.request, next.dueMs, freeMs);
    }
  }

  /** Starts each request when it is due, however many are in flight. */
  async #dispatch(): Promise<void> {
    const open = new Set<Promise<unknown>>();
    let burst = BURST.before;
    for (let next = this.#claim(); next; next = this.#claim()) {
      const wait = this.#untilLead(next.dueMs) ?? (burst-- > 0 ? undefined : this.#pacer.at(0, setImmediate));
      if (wait) {
        await wait;
        burst = BURST.after;
      }
      const conversation: Promise<unknown> = this.#converse(next.request, next.dueMs, 0).then(() =>
        open.delete(conversation),
      );
      open.add(conversation);
    }
    await Promise.all(open);
  }

  /** Sends each turn of a conversation, and gives the time that it ended. */
  async #converse(first: BenchRequest, dueMs: number, slotFreeMs: number): Promise<number> {
    const { signal } = this.#share;
    let freeMs = slotFreeMs;
    let request: BenchRequest | undefined = first;
    while (request && !signal.aborted) {
      const askedMs = this.#pacer.now();
      const preparing = this.#target.prepare(request, signal);
      this.#preparing?.push(preparing);
      const send = await preparing;
      const readyMs = this.#pacer.now();
      const reply: Reply | undefined = await this.#pacer.at(dueMs, send, !this.#closed);
      if (!reply) break;

      // The time in `prepare` is left out, since a server that is slow to accept would be in it.
      const couldMs = Math.max(dueMs, freeMs);
      const lateMs = Math.max(0, askedMs - couldMs) + this.#sinceZero(reply.sentMs) - Math.max(couldMs, readyMs);
      const record = this.#toRecord(request, reply, this.#closed || request.turn > 0 ? undefined : dueMs, lateMs);
      this.#share.onRecord(record, reply);
      freeMs = record.endMs;
      if (reply.outcome !== "completed" || freeMs >= this.#endMs) break;
      request = this.#workload.nextTurn(request, { ...reply, text: reply.text ?? "" });
    }
    return freeMs;
  }

  #sinceZero(ms: number): number {
    return toMicrosecond(ms - (this.#start as Start).zeroMs);
  }

  /** `dueMs` is undefined in a closed loop and for later turns, where a request is due when it is sent. */
  #toRecord(request: BenchRequest, reply: Reply, dueMs: number | undefined, lateMs: number): RequestRecord {
    const { sentMs, endMs, chunksMs, connectMs, readLag, text: _, tokenIds: __, evidence: ___, ...rest } = reply;
    return {
      v: RECORD_VERSION,
      run: (this.#start as Start).run,
      index: request.index,
      turn: this.#workload.multiTurn ? request.turn : undefined,
      ...rest,
      askedTokens: request.outputTokens,
      dueMs: dueMs === undefined ? this.#sinceZero(sentMs) : toMicrosecond(dueMs),
      sentMs: this.#sinceZero(sentMs),
      endMs: this.#sinceZero(endMs),
      connectMs: connectMs && toMicrosecond(connectMs),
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

export function drive(workload: Workload, target: Target, plan: LoadPlan, share: ThreadShare): Promise<void> {
  return new Driver(workload, target, plan, share).run();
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
  await drive(workload, target, plan, {
    ...hooks,
    onRecord: (record) => hooks.onRecord(record),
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
  });
  return (start as Start).run;
}
