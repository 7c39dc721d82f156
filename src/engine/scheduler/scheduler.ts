import assert from "node:assert";
import { uniformAt } from "../../random.ts";
import type { Chunk, Sample, SampleOrder, Step } from "../executor.ts";
import type { EngineStats } from "../types.ts";
import { BlockPool, type PoolShape, type PrefixMatch } from "./block-pool.ts";
import { whyUnfit } from "./fit.ts";
import { LinkedList } from "./linked-list.ts";
import { OutputForecast } from "./output-forecast.ts";
import { type Claim, peakDemand } from "./peak-demand.ts";
import { type Outcome, outputLength, type Request, type RequestSpec } from "./request.ts";
import { Sequence } from "./sequence.ts";
import { type BudgetPolicy, StepBudget } from "./step-budget.ts";

export interface SchedulerConfig extends PoolShape, BudgetPolicy {
  maxBatchSize: number;
  sessionLen: number;
}

export type SampledToken = Extract<Sample, { kind: "token" }>;

/** A `stop-token` ends the request; a token `below-minimum` may not; at an `ordinary` one the listener decides. */
export type TokenRole = "stop-token" | "below-minimum" | "ordinary";

export interface SchedulerListener {
  /** When a request first leaves the queue. */
  onStart?(id: number): void;
  /** Returns whether the request stops here. */
  onToken(id: number, token: SampledToken, role: TokenRole): boolean;
  /** Exactly once for each request added. */
  onEnd(id: number, outcome: Outcome, cachedTokens: number): void;
}

export type SchedulerStats = Omit<EngineStats, `${string}Ms`>;

/** A step, and whose each of its samples is. */
interface Plan {
  chunks: Chunk[];
  sampled: { request: Request; sequence: Sequence }[];
}

const NOTHING_BANNED: readonly number[] = [];
const NO_TOKEN = "No token could be chosen: the model's logits were not finite, or the settings ban every token.";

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
  readonly #requests = new Map<number, Request>();
  /** Both oldest first, and all that run are older than all that wait. */
  readonly #running = new LinkedList<Request>();
  readonly #waiting = new LinkedList<Request>();
  #forecast = new OutputForecast();
  #counters = zeroCounters();
  /** Oldest first. */
  #inFlight: Plan[] = [];
  /** The next in line did not fit, and is not worth trying again until some request ends. */
  #awaitingRoom = false;

  constructor(config: SchedulerConfig, listener: SchedulerListener) {
    this.#config = config;
    this.#listener = listener;
    this.#pool = new BlockPool(config);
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
    const { sessionLen, blockCount, blockSize } = this.#config;
    const error = whyUnfit(spec, this.#config);
    if (error) {
      this.#listener.onEnd(spec.id, { reason: "error", error }, 0);
      return;
    }
    // The last token of an answer is never run, so it needs no place in the cache.
    const room = Math.min(sessionLen, blockCount * blockSize + 1) - spec.prompt.length;
    const request: Request = {
      spec,
      outputLimit: Math.min(spec.maxTokens, room),
      sequences: [new Sequence(spec.prompt, spec.prefixSalt, this.#pool, blockSize)],
      state: "waiting",
      cachedTokens: undefined,
      previous: undefined,
      next: undefined,
    };
    this.#requests.set(spec.id, request);
    this.#waiting.append(request);
  }

  /** A request that has already ended is left at that. */
  cancel(id: number): void {
    const request = this.#requests.get(id);
    if (request) this.#end(request, { reason: "aborted" });
  }

  /** Ends every open request. Steps in flight are given up, and so are the cached blocks, which they may not have written. */
  endAll(outcome: Outcome): void {
    this.#inFlight = [];
    for (const request of this.#requests.values()) this.#end(request, outcome);
    this.#pool.dropCached();
  }

  /** The next step, unless the step in flight has all the work that is left. The scheduler must not be drained. */
  schedule(): Step | undefined {
    const [previous, another] = this.#inFlight;
    assert(!another, "two steps are already in flight");
    if (previous) this.#runAheadOf(previous);
    if (previous && this.#running.size + this.#waiting.size === 0) return undefined;

    const plan: Plan = { chunks: [], sampled: [] };
    const prefilling: Request[] = [];
    for (let request = this.#running.first; request && this.#makeRoom(request); request = request.next) {
      if (request.sequences.some((sequence) => sequence.uncomputed > 1)) prefilling.push(request);
      else for (const sequence of request.sequences) this.#planChunk(plan, request, sequence, 1);
    }

    const budget = new StepBudget(this.#config, plan.chunks.length);
    while (!budget.spent) {
      const request = prefilling.shift() ?? this.#admitNext(budget);
      if (!request) break;
      for (const sequence of request.sequences) {
        this.#planChunk(plan, request, sequence, budget.take(sequence.computed, sequence.length));
      }
    }

    assert(plan.chunks.length > 0, "the scheduler found nothing to run");
    this.#inFlight.push(plan);
    this.#counters.steps++;
    return { chunks: plan.chunks };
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
      if (sample.kind === "token") this.#acceptToken(request, sequence, sample);
      else this.#end(request, { reason: "error", error: NO_TOKEN });
    }
  }

  stats(): SchedulerStats {
    const waiting = this.#waiting.size;
    return { running: this.#requests.size - waiting, waiting, ...this.#pool.counts(), ...this.#counters };
  }

  /** Forgets all that earlier requests left behind. The scheduler must be drained. */
  reset(): void {
    this.#pool.dropCached();
    this.#pool.resetPeaks();
    this.#forecast = new OutputForecast();
    this.#counters = zeroCounters();
  }

  /** Takes it that no sample of the step in flight will be a stop. If one is, the next step computes a token in vain. */
  #runAheadOf({ sampled }: Plan): void {
    sampled.forEach(({ request, sequence }, sample) => {
      if (request.state !== "running") return;
      if (outputLength(request, sequence) + 1 < request.outputLimit) sequence.awaitToken(sample);
      else this.#withdraw(request, "finishing");
    });
  }

  /** Gives a running request the blocks for its newest tokens. False if it was the youngest, and had to go itself. */
  #makeRoom(request: Request): boolean {
    let missing = 0;
    for (const sequence of request.sequences) missing += sequence.missingBlocks;
    while (missing > this.#pool.available) {
      const youngest = this.#running.last as Request;
      this.#preempt(youngest);
      if (youngest === request) return false;
    }
    for (const sequence of request.sequences) sequence.allocateMissingBlocks();
    return true;
  }

  #preempt(request: Request): void {
    assert(request !== this.#running.first, "the oldest request does not fit the pool");
    for (const sequence of request.sequences) sequence.releaseBlocks();
    this.#running.remove(request);
    this.#waiting.prepend(request);
    request.state = "waiting";
    this.#awaitingRoom = true;
    this.#counters.preemptions++;
  }

  /** Strictly in order of arrival, so that a long prompt is never starved by short ones. */
  #admitNext(budget: StepBudget): Request | undefined {
    const request = this.#waiting.first;
    if (!request || this.#awaitingRoom || this.#running.size >= this.#config.maxBatchSize) return undefined;
    const prefixes = request.sequences.map((sequence) => ({ sequence, match: sequence.matchPrefix() }));
    if (this.#running.size > 0 && this.#forecastPeak(request, prefixes, budget) > this.#config.blockCount) {
      this.#awaitingRoom = true;
      return undefined;
    }

    // Hits are pinned first, or allocating could evict them.
    for (const { sequence, match } of prefixes) sequence.adoptPrefix(match);
    for (const sequence of request.sequences) sequence.allocateMissingBlocks();
    if (request.cachedTokens === undefined) {
      request.cachedTokens = Math.min(...request.sequences.map((sequence) => sequence.computed));
      this.#counters.prefixHitTokens += request.cachedTokens;
      this.#listener.onStart?.(request.spec.id);
    }
    this.#waiting.remove(request);
    this.#running.append(request);
    request.state = "running";
    return request;
  }

  /** The most blocks that would be held at once, from now on, if `candidate` were admitted. */
  #forecastPeak(
    candidate: Request,
    prefixes: { sequence: Sequence; match: PrefixMatch }[],
    budget: StepBudget,
  ): number {
    const { blockSize } = this.#config;
    const claim = (request: Request, sequence: Sequence, borrowedBlocks: number, delay: number): Claim => ({
      tokens: sequence.length - borrowedBlocks * blockSize,
      steps: delay + this.#forecast.remaining(request, outputLength(request, sequence)) - 1,
    });
    const claims = prefixes.map(({ sequence, match }) =>
      claim(
        candidate,
        sequence,
        match.heldBlocks,
        budget.extraSteps(sequence.length - match.blocks.length * blockSize),
      ),
    );
    // Shared blocks that have outlived their first holder are in nobody's claim.
    let unclaimed = this.#pool.held;
    for (let request = this.#running.first; request; request = request.next) {
      for (const sequence of request.sequences) {
        claims.push(claim(request, sequence, sequence.borrowedBlocks, 0));
        unclaimed -= sequence.blocks.length - sequence.borrowedBlocks;
      }
    }
    return unclaimed + peakDemand(claims, blockSize);
  }

  #planChunk(plan: Plan, request: Request, sequence: Sequence, length: number): void {
    const { tokens, computed: start, blocks, awaitedSample } = sequence;
    const sample = length === sequence.uncomputed ? sampleOrder(request, sequence) : undefined;
    const promptLength = request.spec.prompt.length;
    plan.chunks.push({ tokens, start, length, blocks, sample, promptLength, lastTokenFromSample: awaitedSample });
    if (sample) plan.sampled.push({ request, sequence });
    this.#counters.recomputedTokens += sequence.advance(length);
  }

  #acceptToken(request: Request, sequence: Sequence, token: SampledToken): void {
    const { id, stopTokenIds, minTokens } = request.spec;
    sequence.acceptToken(token.tokenId);
    this.#counters.outputTokens++;
    const produced = outputLength(request, sequence);
    const role =
      produced <= minTokens ? "below-minimum" : stopTokenIds.includes(token.tokenId) ? "stop-token" : "ordinary";
    const stopped = this.#listener.onToken(id, token, role) || role === "stop-token";
    if (!stopped && produced < request.outputLimit) return;
    this.#forecast.record(request, produced);
    this.#end(request, { reason: stopped ? "stop" : "length" });
  }

  /** Its blocks are free at once, even with a step in flight: whoever gets them next writes in a later step. */
  #withdraw(request: Request, state: "finishing" | "ended"): void {
    if (request.state === "waiting") this.#waiting.remove(request);
    if (request.state === "running") this.#running.remove(request);
    for (const sequence of request.sequences) sequence.releaseBlocks();
    if (request.state !== "finishing") this.#awaitingRoom = false;
    request.state = state;
  }

  #end(request: Request, outcome: Outcome): void {
    this.#withdraw(request, "ended");
    this.#requests.delete(request.spec.id);
    this.#listener.onEnd(request.spec.id, outcome, request.cachedTokens ?? 0);
  }
}

function sampleOrder(request: Request, sequence: Sequence): SampleOrder {
  const { rule, seed, minTokens, stopTokenIds } = request.spec;
  const produced = outputLength(request, sequence);
  return {
    rule,
    uniform: uniformAt(seed, produced),
    banned: produced < minTokens ? stopTokenIds : NOTHING_BANNED,
  };
}
