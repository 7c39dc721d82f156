import assert from "node:assert";
import { BlockPool, type PoolShape } from "../cache/block-pool.ts";
import { LinkedList } from "../cache/linked-list.ts";
import type { BlockCopy, CacheGroup, Chunk, Sample, SampledToken, Step } from "../executor.ts";
import type { EngineStats } from "../types.ts";
import { Admission } from "./admission.ts";
import { moveBeams } from "./beam-blocks.ts";
import type { BeamSearch } from "./beam-search.ts";
import { batchSlots, whyUnfit } from "./capacity.ts";
import { openRequests } from "./open-requests.ts";
import { OutputForecast } from "./output-forecast.ts";
import {
  ABORTED,
  answerCount,
  choiceIds,
  type Outcome,
  outputLength,
  type Request,
  type RequestSpec,
  roleOf,
  type TokenRole,
} from "./request.ts";
import { needsItsSamples, sampleRequest } from "./sample-order.ts";
import type { Sequence } from "./sequence.ts";
import { type BudgetPolicy, StepBudget } from "./step-budget.ts";

export interface SchedulerConfig extends PoolShape, BudgetPolicy {
  maxBatchSize: number;
  sessionLen: number;
  /** Default: one group of full attention. */
  cacheGroups?: readonly CacheGroup[] | undefined;
  /** LongRoPE's original context length. A sequence that outgrows it is recomputed with the long factors. */
  longRopeAfter?: number | undefined;
}

/** Hears of each answer under its own id. A beam search's tokens all come at its end. */
export interface SchedulerListener {
  /** When a request first leaves the queue. */
  onStart?(id: number): void;
  /** Returns whether the answer stops here. */
  onToken(id: number, token: SampledToken, role: TokenRole): boolean;
  /** For a beam: what `onToken` would return for an ordinary token that followed `output`. */
  wouldStop?(id: number, output: Int32Array, tokenId: number): boolean;
  /** Exactly once for each answer. */
  onEnd(id: number, outcome: Outcome, cachedTokens: number): void;
}

export type SchedulerStats = Omit<EngineStats, `${string}Ms`>;

/** A step, and whose each of its samples is. */
interface Plan {
  chunks: Chunk[];
  blockCopies: BlockCopy[];
  sampled: { request: Request; sequence: Sequence }[];
}

const NO_TOKEN: Outcome = {
  reason: "error",
  error: "No token could be chosen: the model's logits were not finite, or the settings ban every token.",
};
const TOO_FEW_BEAMS: Outcome = { reason: "error", error: "The settings allow fewer answers than were asked for." };

function zeroCounters() {
  return { steps: 0, outputTokens: 0, preemptions: 0, recomputedTokens: 0, prefixHitTokens: 0 };
}

/**
 * Owns every open request, and decides what each step computes. Call `schedule`, run the step, call `postprocess`.
 * One more step may be scheduled before that call.
 *
 * It cannot deadlock: a request is cut to fit an empty pool, and the oldest one is in every step and never preempted.
 */
export class Scheduler {
  readonly #config: SchedulerConfig;
  readonly #listener: SchedulerListener;
  readonly #pool: BlockPool;
  readonly #admission: Admission;
  readonly #requests = new Map<number, Request>();
  /** Both oldest first, and all that run are older than all that wait. */
  readonly #running = new LinkedList<Request>();
  readonly #waiting = new LinkedList<Request>();
  #freeSeats: number;
  #openAnswers = 0;
  #waitingAnswers = 0;
  #counters = zeroCounters();
  /** Oldest first. */
  #inFlight: Plan[] = [];
  /** The next in line did not fit, and is not worth trying again until some request ends. */
  #awaitingRoom = false;

  constructor(config: SchedulerConfig, listener: SchedulerListener) {
    this.#config = config;
    this.#listener = listener;
    this.#pool = new BlockPool(config);
    this.#admission = new Admission(config, this.#pool, this.#running);
    this.#freeSeats = batchSlots(config);
  }

  get idle(): boolean {
    return this.#requests.size === 0;
  }

  get stepsInFlight(): number {
    return this.#inFlight.length;
  }

  /** A step can outlast all its requests. */
  get drained(): boolean {
    return this.idle && this.#inFlight.length === 0;
  }

  /** A request that could never run ends before this returns. */
  add(spec: RequestSpec): void {
    const error = whyUnfit(spec, this.#config);
    if (error) {
      for (const id of choiceIds(spec)) this.#listener.onEnd(id, { reason: "error", error }, 0);
      return;
    }
    for (const request of openRequests(spec, this.#config, this.#pool)) {
      this.#requests.set(request.spec.id, request);
      this.#waiting.append(request);
      this.#openAnswers += answerCount(request);
      this.#waitingAnswers += answerCount(request);
    }
  }

  /** An answer that has already ended is left at that. A beam search's first id stands for all of its answers. */
  cancel(id: number): void {
    const request = this.#requests.get(id);
    if (request) this.#end(request, ABORTED);
  }

  /** Ends every open request. Steps in flight are given up, and so are the cached blocks, which they may not have written. */
  endAll(outcome: Outcome): void {
    this.#inFlight = [];
    for (const request of this.#requests.values()) this.#end(request, outcome);
    this.#pool.dropCached();
  }

  /** The next step, unless it depends on the one in flight, or that has all the work left. The scheduler must not be drained. */
  schedule(): Step | undefined {
    const [previous, another] = this.#inFlight;
    assert(!another, "two steps are already in flight");
    if (previous && !this.#runAheadOf(previous)) return undefined;

    const plan: Plan = { chunks: [], blockCopies: [], sampled: [] };
    const prefilling: Request[] = [];
    for (let request = this.#running.first; request && this.#makeRoom(request, plan); request = request.next) {
      if (request.sequences.some((sequence) => sequence.uncomputed > 1)) prefilling.push(request);
      else for (const sequence of request.sequences) this.#planChunk(plan, request, sequence, sequence.uncomputed);
    }

    const budget = new StepBudget(this.#config, plan.chunks.length);
    const [oldest, ...younger] = prefilling;
    const longest = budget.longestShortPrompt;
    if (oldest && oldest.sequences[0].uncomputed > longest) {
      // An answer to the same prompt would share blocks that are not yet computed.
      const mayPass = (next: Request) => next.family !== oldest.family && next.sequences[0].length <= longest;
      budget.lendHalf(() => this.#planPrompts(plan, budget, younger, mayPass));
      this.#planPrompts(plan, budget, [oldest], () => false);
    } else {
      this.#planPrompts(plan, budget, prefilling, () => true);
    }

    assert(plan.chunks.length > 0, "the scheduler found nothing to run");
    this.#inFlight.push(plan);
    this.#counters.steps++;
    return { chunks: plan.chunks, blockCopies: plan.blockCopies };
  }

  /** Takes the samples of the oldest step in flight. Those of requests that have ended since are dropped. */
  postprocess(samples: readonly Sample[]): void {
    const plan = this.#inFlight.shift();
    assert(plan, "no step is in flight");
    let nextSample = 0;
    for (const { request, sequence } of plan.sampled) {
      const sample = samples[nextSample++];
      assert(sample, "the executor returned too few samples");
      if (request.state === "ended") continue;
      const { search } = request;
      if (sample.kind !== "token") this.#end(request, NO_TOKEN);
      else if (!search) this.#acceptToken(request, sequence, sample);
      else if (search.offer(request.sequences.indexOf(sequence), sample)) this.#advanceBeams(request, search);
    }
  }

  stats(): SchedulerStats {
    const waiting = this.#waitingAnswers;
    return { running: this.#openAnswers - waiting, waiting, ...this.#pool.counts(), ...this.#counters };
  }

  /** Forgets all that earlier requests left behind. The scheduler must be drained. */
  reset(): void {
    this.#pool.dropCached();
    this.#pool.resetPeaks();
    this.#admission.forecast = new OutputForecast();
    this.#counters = zeroCounters();
  }

  /**
   * Takes it that no sample of the step in flight will be a stop. If one is, the next step computes a token in vain.
   * False if there can be no next step yet.
   */
  #runAheadOf({ sampled }: Plan): boolean {
    if (sampled.some(({ request }) => needsItsSamples(request))) return false;
    sampled.forEach(({ request, sequence }, sample) => {
      if (request.state !== "running") return;
      if (outputLength(request) + 1 < request.outputLimit) sequence.awaitToken(sample);
      else this.#withdraw(request, "finishing");
    });
    return this.#running.size + this.#waiting.size > 0;
  }

  /** Gives a running request the blocks for its newest tokens. False if it was the youngest, and had to go itself. */
  #makeRoom(request: Request, { blockCopies }: Plan): boolean {
    let missing = 0;
    for (const sequence of request.sequences) missing += sequence.missingBlocks;
    if (missing === 0) return true;
    while (missing > this.#pool.available) {
      const youngest = this.#running.last as Request;
      this.#preempt(youngest);
      if (youngest === request) return false;
    }
    for (const sequence of request.sequences) sequence.allocateMissingBlocks(blockCopies);
    return true;
  }

  #preempt(request: Request): void {
    assert(request !== this.#running.first, "the oldest request does not fit the pool");
    this.#stopRunning(request);
    request.search?.forgetOffers();
    this.#waiting.prepend(request);
    this.#waitingAnswers += answerCount(request);
    request.state = "waiting";
    this.#awaitingRoom = true;
    this.#counters.preemptions++;
  }

  /** Spends the budget on `prefilling`, in order, and then on waiting requests. */
  #planPrompts(plan: Plan, budget: StepBudget, prefilling: Request[], admits: (next: Request) => boolean): void {
    while (!budget.spent) {
      const request = prefilling.shift() ?? this.#admitNext(budget, admits);
      if (!request) break;
      for (const sequence of request.sequences) {
        if (!budget.spent) this.#planChunk(plan, request, sequence, budget.take(sequence.computed, sequence.length));
      }
    }
  }

  /** Strictly in order of arrival, so that a long prompt is never starved by short ones. */
  #admitNext(budget: StepBudget, admits: (next: Request) => boolean): Request | undefined {
    const request = this.#waiting.first;
    if (!request || this.#awaitingRoom || request.seats > this.#freeSeats || !admits(request)) return undefined;
    const cachedTokens = this.#admission.tryAdmit(request, budget);
    if (cachedTokens === undefined) {
      this.#awaitingRoom = true;
      return undefined;
    }
    if (request.cachedTokens === undefined) {
      request.cachedTokens = cachedTokens;
      this.#counters.prefixHitTokens += cachedTokens;
      for (const id of choiceIds(request.spec)) this.#listener.onStart?.(id);
    }
    this.#stopWaiting(request);
    this.#running.append(request);
    this.#freeSeats -= request.seats;
    request.state = "running";
    return request;
  }

  #planChunk(plan: Plan, request: Request, sequence: Sequence, length: number): void {
    // A recomputed beam waits for the others.
    if (length === 0) return;
    const { tokens, computed: start, blocks, awaitedSample: lastTokenFromSample } = sequence;
    const { prompt, embeddings } = request.spec;
    const sample = length === sequence.uncomputed ? sampleRequest(request, sequence) : undefined;
    plan.chunks.push({
      tokens,
      start,
      length,
      blockTables: [blocks],
      sample,
      promptLength: prompt.length,
      lastTokenFromSample,
      embeddings,
    });
    if (sample) plan.sampled.push({ request, sequence });
    this.#counters.recomputedTokens += sequence.advance(length);
  }

  #acceptToken(request: Request, sequence: Sequence, token: SampledToken): void {
    sequence.acceptToken(token.tokenId);
    this.#counters.outputTokens++;
    const produced = outputLength(request);
    const role = roleOf(request.spec, produced, token.tokenId);
    const stopped = this.#listener.onToken(request.spec.id, token, role) || role === "stop-token";
    if (!stopped && produced < request.outputLimit) return;
    this.#admission.forecast.record(request, produced);
    this.#end(request, { reason: stopped ? "stop" : "length" });
  }

  #advanceBeams(request: Request, search: BeamSearch): void {
    const { spec } = request;
    const produced = outputLength(request) + 1;
    const moves = search.advance(({ parent, tokenId }) => {
      const role = roleOf(spec, produced, tokenId);
      if (role !== "ordinary" || !spec.listenerMayStop) return role === "stop-token";
      const { tokens, length } = request.sequences[parent] as Sequence;
      return this.#listener.wouldStop?.(spec.id, tokens.subarray(spec.prompt.length, length), tokenId) ?? false;
    });
    if (moves.length > 0) {
      moveBeams(request, moves);
    } else {
      this.#admission.forecast.record(request, produced);
      this.#end(request, undefined);
    }
  }

  #stopWaiting(request: Request): void {
    this.#waiting.remove(request);
    this.#waitingAnswers -= answerCount(request);
  }

  /** Its blocks are free at once, even with a step in flight: whoever gets them next writes in a later step. */
  #stopRunning(request: Request): void {
    for (const sequence of request.sequences) sequence.releaseBlocks();
    this.#running.remove(request);
    this.#freeSeats += request.seats;
  }

  #withdraw(request: Request, state: "finishing" | "ended"): void {
    if (request.state === "waiting") this.#stopWaiting(request);
    if (request.state === "running") this.#stopRunning(request);
    if (request.state !== "finishing") this.#awaitingRoom = false;
    request.state = state;
  }

  /** A beam search that has run its course has no `outcome`: each answer has its own. */
  #end(request: Request, outcome: Outcome | undefined): void {
    const { spec, search, cachedTokens = 0 } = request;
    this.#withdraw(request, "ended");
    this.#requests.delete(spec.id);
    this.#openAnswers -= answerCount(request);
    const answers = search?.answers(answerCount(request)) ?? [];
    for (const id of choiceIds(spec)) {
      const answer = answers[id - spec.id];
      for (const [at, token] of answer?.tokens.entries() ?? []) {
        this.#listener.onToken(id, token, roleOf(spec, at + 1, token.tokenId));
        this.#counters.outputTokens++;
      }
      const own = answer ? { reason: answer.reason, score: answer.score } : TOO_FEW_BEAMS;
      this.#listener.onEnd(id, outcome ?? own, cachedTokens);
    }
  }
}
