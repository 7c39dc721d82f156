import assert from "node:assert";
import { BlockPool, type PoolShape } from "../cache/block-pool.ts";
import { type CacheLayoutConfig, layOutGroups } from "../cache/block-table.ts";
import { LinkedList } from "../cache/linked-list.ts";
import { StatePool, type StatePoolShape } from "../cache/state-pool.ts";
import type { Sample, SampledToken, Step } from "../executor.ts";
import { type SpeculationSetup, Speculator } from "../speculation/speculator.ts";
import type { EngineStats } from "../types.ts";
import { Admission } from "./admission.ts";
import type { BeamSearch } from "./beam-search.ts";
import { batchSlots, type ChunkedPrefillConfig, minStateSlots, outputCapacity, TokenBudget } from "./capacity.ts";
import { type EncoderConfig, EncoderScheduler, type VisionSetup } from "./encoder-scheduler.ts";
import type { DecodeResult } from "./pixel-store.ts";
import {
  ABORTED,
  choiceIds,
  classifyToken,
  type Outcome,
  Request,
  type RequestSpec,
  type TokenRole,
} from "./request.ts";
import { ScheduledStep } from "./scheduled-step.ts";
import type { Sequence, SequenceContext } from "./sequence.ts";

export interface SchedulerConfig
  extends PoolShape,
    StatePoolShape,
    CacheLayoutConfig,
    ChunkedPrefillConfig,
    EncoderConfig {
  maxBatchSize: number;
  /** The context length: the most tokens that a prompt and its output may have together. */
  sessionLen: number;
  /** LongRoPE's original context length. A sequence that outgrows it is recomputed with the long factors. */
  longRopeAfter?: number | undefined;
}

/** Receives the events of each choice, under that choice's id. A beam search's tokens all come when it finishes. */
export interface SchedulerListener {
  /** Called when the request is first admitted. */
  onStart?(id: number): void;
  /** Called for each prompt token but the first, in order, under the first choice's id and before any `onToken`. */
  onPromptToken?(id: number, token: SampledToken): void;
  /** Returns whether the output stops at this token. */
  onToken(id: number, token: SampledToken, role: TokenRole): boolean;
  /** For beam search: what `onToken` would return for an ordinary token that followed `output`. */
  wouldStop?(id: number, output: Int32Array, tokenId: number): boolean;
  /** Called exactly once for each choice. */
  onEnd(id: number, outcome: Outcome, cachedTokens: number): void;
}

export type SchedulerStats = Omit<EngineStats, `${string}Ms`>;

const NO_TOKEN: Outcome = {
  reason: "error",
  error: "No token could be chosen: the model's logits were not finite, or the settings ban every token.",
};
const NEVER_FITS: Outcome = {
  reason: "error",
  error: "The request does not fit the context length, the KV cache, the encoder cache or the batch size.",
};
const TOO_FEW_BEAMS: Outcome = { reason: "error", error: "The settings allow fewer answers than were asked for." };

/** How far into the waiting queue to look for images to decode. */
const LOOKAHEAD_REQUESTS = 256;

function createCounters() {
  return { steps: 0, outputTokens: 0, preemptions: 0, recomputedTokens: 0, prefixHitTokens: 0 };
}

/**
 * Continuous batching with chunked prefill. It owns every unfinished request, and decides what each step computes.
 * Call `schedule`, execute the step, and call `postprocess`. One more step may be scheduled before that call.
 *
 * It cannot deadlock: any request fits an empty pool, and the oldest is never preempted. The oldest is in every step,
 * unless its own image is being decoded.
 */
export class Scheduler {
  readonly #config: SchedulerConfig;
  readonly #listener: SchedulerListener;
  readonly #context: SequenceContext;
  readonly #pool: BlockPool;
  /** Only a model with recurrent layers has one. */
  readonly #states: StatePool | undefined;
  readonly #admission: Admission;
  /** Only a vision model has one. */
  readonly #encoder: EncoderScheduler | undefined;
  readonly #speculator: Speculator | undefined;
  readonly #requests = new Map<number, Request>();
  /** Both queues are oldest first, and every running request is older than every waiting one. */
  readonly #running = new LinkedList<Request>();
  readonly #waiting = new LinkedList<Request>();
  #freeBatchSlots: number;
  #unfinishedChoices = 0;
  #waitingChoices = 0;
  #counters = createCounters();
  /** Oldest first. */
  #inFlight: ScheduledStep[] = [];
  /** Set when the first waiting request does not fit. It is tried again once a request finishes or frees its prefill blocks. */
  #isAdmissionPaused = false;
  #awaitsPixels = false;

  constructor(
    config: SchedulerConfig,
    listener: SchedulerListener,
    vision?: VisionSetup,
    speculation?: SpeculationSetup,
  ) {
    const { blockSize, longRopeAfter = Number.POSITIVE_INFINITY, maxImageSpan, stateSlots } = config;
    const groups = layOutGroups(config);
    const hasSlidingWindow = groups.some(({ window }) => window !== null);
    this.#config = config;
    this.#listener = listener;
    assert(!stateSlots || stateSlots >= minStateSlots(batchSlots(config)), "a full batch does not fit the state pool");
    const states = stateSlots ? new StatePool(config) : undefined;
    const pool = new BlockPool(config, groups, states && ((prefix) => states.removeSnapshot(prefix)));
    this.#states = states;
    this.#pool = pool;
    this.#context = { pool, states, groups, blockSize, hasSlidingWindow, longRopeAfter, maxImageSpan };
    this.#admission = new Admission(config, this.#context, this.#running);
    this.#encoder = vision && new EncoderScheduler(config, vision);
    this.#speculator =
      speculation && new Speculator(speculation, (request) => this.#admission.predictRemaining(request));
    this.#freeBatchSlots = batchSlots(config);
  }

  /** Whether every request has finished. */
  get idle(): boolean {
    return this.#requests.size === 0;
  }

  get stepsInFlight(): number {
    return this.#inFlight.length;
  }

  /** Whether it is idle and no step is in flight. A step can outlast all of its requests. */
  get drained(): boolean {
    return this.idle && this.#inFlight.length === 0;
  }

  /** Whether there is nothing to do until an image is decoded, or a request is added or aborted. */
  get blocked(): boolean {
    return this.drained || this.#awaitsPixels;
  }

  /** A request that could never run finishes before this returns. Callers check first, to say which limit it exceeds. */
  add(spec: RequestSpec): void {
    const capacity = outputCapacity(spec, this.#config);
    const { encoderSlots = 0 } = this.#config;
    const hasOversizedPiece = spec.images?.some(({ pieces }) => pieces.some(({ tokens }) => tokens > encoderSlots));
    if (capacity < Math.max(1, spec.minTokens) || hasOversizedPiece) {
      for (const id of choiceIds(spec)) this.#listener.onEnd(id, NEVER_FITS, 0);
      return;
    }
    this.#awaitsPixels = false;
    const outputLimit = Math.min(Math.max(spec.maxTokens, 1), capacity);
    for (const request of Request.split(spec, outputLimit, this.#context)) {
      this.#requests.set(request.spec.id, request);
      this.#waiting.append(request);
      this.#unfinishedChoices += request.choiceCount;
      this.#waitingChoices += request.choiceCount;
    }
  }

  /** Does nothing if the choice has already finished. A beam search is aborted whole, by its first id. */
  abort(id: number): void {
    const request = this.#requests.get(id);
    if (request) this.#finish(request, ABORTED);
  }

  /** Takes the answer to a decode job. An error fails the request whose image it was, and no other that shares it. */
  addPixels(job: number, result: DecodeResult): void {
    this.#awaitsPixels = false;
    const owner = this.#encoder?.pixels.accept(job, result);
    if (!owner || !("error" in result)) return;
    for (const request of this.#requests.values()) {
      if (request.parentId === owner.parentId) this.#finish(request, { reason: "error", error: result.error });
    }
  }

  /** Finishes every request, and abandons the steps in flight. They may not have written their blocks, so none stays cached. */
  finishAll(outcome: Outcome): void {
    this.#inFlight = [];
    for (const request of this.#requests.values()) this.#finish(request, outcome);
    this.#pool.evictAll();
    this.#encoder?.evictAll();
  }

  /**
   * Returns the next step, or undefined if the step in flight must be collected first, or it has become `blocked`.
   * The scheduler must not be drained.
   */
  schedule(): Step | undefined {
    const [previous, another] = this.#inFlight;
    assert(!another, "two steps are already in flight");
    if (previous && !this.#prepareOverlap(previous)) return undefined;
    if (this.#context.hasSlidingWindow) this.#releaseOutOfWindowBlocks();
    this.#encoder?.beginStep();

    const step = new ScheduledStep();
    // All requests get what they need before any chunk takes a spare state slot for a snapshot.
    for (let request = this.#running.first; request && this.#allocateBlocks(request, step); ) request = request.next;
    const prefilling: Request[] = [];
    for (let request = this.#running.first; request; request = request.next) {
      if (request.isPrefilling) prefilling.push(request);
      else for (const sequence of request.sequences) this.#addChunk(step, request, sequence, sequence.uncomputed);
    }

    const budget = new TokenBudget(this.#config, step.chunks.length);
    const [oldest, ...younger] = prefilling;
    const threshold = budget.longPrefillThreshold;
    if (oldest && this.#estimatePrefillCost(oldest) > threshold) {
      // Prompts with images prefill in order, as they share the encoder.
      const keepsEncoder = oldest.needsEncoder();
      const mayRun = (next: Request) => !(keepsEncoder && next.needsEncoder());
      // Short prompts may overtake a long prefill. Its siblings may not, as they wait to share its blocks.
      const mayOvertake = (next: Request) =>
        next.parentId !== oldest.parentId && next.sequences[0].length <= threshold && mayRun(next);
      if (younger.every(mayRun)) budget.spendHalf(() => this.#schedulePrefills(step, budget, younger, mayOvertake));
      this.#schedulePrefills(step, budget, [oldest], () => false);
    } else {
      this.#schedulePrefills(step, budget, prefilling, () => true);
    }

    this.#encoder?.decodeAhead(this.#listComingPrefills(), budget.size);
    this.#speculator?.addDrafts(step, budget.size, previous !== undefined);
    this.#states?.endStep();

    if (step.isEmpty) {
      assert(this.#encoder?.pixels.isDecoding, "the scheduler found nothing to run");
      this.#awaitsPixels = !previous;
      return undefined;
    }
    this.#inFlight.push(step);
    this.#counters.steps++;
    this.#counters.recomputedTokens += step.recomputedTokens;
    return step.toStep();
  }

  /** Takes the samples of the oldest step in flight. It drops those of requests that have finished in the meantime. */
  postprocess(samples: readonly Sample[]): void {
    const step = this.#inFlight.shift();
    assert(step, "no step is in flight");
    assert(samples.length === step.sampleCount, "the executor returned the wrong number of samples");
    this.#speculator?.observe(step, samples);
    for (const { request, index, count } of step.scored)
      this.#acceptPromptLogprobs(request, samples.slice(index, index + count));
    for (const { request, sequence, index, draft } of step.sampled) {
      this.#acceptSample(request, sequence, samples[index] as Sample);
      if (draft) this.#verifyDraft(request, sequence, draft, samples.slice(index + 1, index + 1 + draft.length));
    }
  }

  stats(): SchedulerStats {
    const waiting = this.#waitingChoices;
    const running = this.#unfinishedChoices - waiting;
    return {
      running,
      waiting,
      ...this.#pool.stats(),
      ...this.#states?.stats(),
      ...this.#counters,
      ...this.#encoder?.stats(),
      ...(this.#speculator && { speculation: this.#speculator.stats() }),
    };
  }

  /** Clears the caches, the history of output lengths and the statistics. The scheduler must be drained. */
  reset(): void {
    this.#pool.evictAll();
    this.#pool.resetPeaks();
    this.#states?.resetPeaks();
    this.#encoder?.evictAll();
    this.#encoder?.resetStats();
    this.#speculator?.reset();
    this.#admission.forgetOutputLengths();
    this.#counters = createCounters();
  }

  /**
   * Extends each sequence by its token in flight, on the assumption that this is not a stop token. If it is one, the
   * next step wastes a token. Returns false if the next step cannot be scheduled yet, or has nothing to run.
   */
  #prepareOverlap(previous: ScheduledStep): boolean {
    const { sampled } = previous;
    if (sampled.some(({ request }) => request.needsSampledToken) || this.#speculator?.waitsFor(previous)) return false;
    for (const { request, sequence, index } of sampled) {
      if (request.status !== "running") continue;
      if (request.outputLength + 1 < request.outputLimit) sequence.appendPendingToken(index);
      else this.#dequeue(request, "finishing");
    }
    return this.#running.size + this.#waiting.size > 0;
  }

  /**
   * Runs before any chunk of a step is scheduled. A step's chunks all write before any of them attends, so a block that
   * one of them reads cannot be reused in that step. The step in flight may still read these blocks, but it runs first.
   */
  #releaseOutOfWindowBlocks(): void {
    for (let request = this.#running.first; request; request = request.next) {
      for (const sequence of request.sequences) sequence.releaseOutOfWindowBlocks();
      if (request.chunkBlocks > 0 && !request.isPrefilling) {
        request.chunkBlocks = 0;
        this.#isAdmissionPaused = false;
      }
    }
  }

  /** Allocates what a running request needs for this step. Returns false if it had to be preempted itself. */
  #allocateBlocks(request: Request, { blockCopies }: ScheduledStep): boolean {
    const [first] = request.sequences;
    if (first.longRope !== first.needsLongRope) return this.#recomputeWithLongRope(request);
    const blocks = request.countMissingBlocks();
    const stateSlots = request.countMissingStateSlots();
    if (blocks + stateSlots === 0) return true;
    if (!this.#preemptUntilAvailable(blocks, stateSlots, request)) return false;
    request.allocateMissingBlocks(blockCopies);
    return true;
  }

  /** The long factors change the keys at every position. The request prefills again, and keeps its batch slots. */
  #recomputeWithLongRope(request: Request): boolean {
    request.releaseBlocks();
    const blocks = this.#admission.countRestartBlocks(request);
    if (!this.#preemptUntilAvailable(blocks, request.countPrefillStateSlots(), request)) return false;
    this.#admission.restart(request);
    return true;
  }

  /** Preempts the youngest requests until these blocks and slots are available. Returns false if that reaches `request` itself. */
  #preemptUntilAvailable(blocks: number, stateSlots: number, request: Request): boolean {
    while (blocks > this.#pool.available || stateSlots > (this.#states?.available ?? 0)) {
      const youngest = this.#running.last as Request;
      this.#preempt(youngest);
      if (youngest === request) return false;
    }
    return true;
  }

  #preempt(request: Request): void {
    assert(request !== this.#running.first, "the oldest request does not fit the pool");
    this.#removeRunning(request);
    request.beamSearch?.discardSamples();
    this.#waiting.prepend(request);
    this.#waitingChoices += request.choiceCount;
    request.status = "waiting";
    this.#isAdmissionPaused = true;
    this.#counters.preemptions++;
  }

  /** In tokens. An image's decode time is unknown, so a prefill that waits for one counts as infinite. */
  #estimatePrefillCost(request: Request): number {
    if (this.#encoder?.lacksPixels(request)) return Number.POSITIVE_INFINITY;
    return request.sequences[0].uncomputed + (this.#encoder?.estimateCost(request) ?? 0);
  }

  /** The requests with images that are prefilling or soon will be, oldest first. */
  *#listComingPrefills(): Generator<Request> {
    let last: Request | undefined;
    for (let request = this.#running.first; request; request = request.next) {
      if (!request.needsEncoder()) continue;
      last = request;
      yield request;
    }
    let request = this.#waiting.first;
    for (let count = 0; request && count < LOOKAHEAD_REQUESTS; count++, request = request.next) {
      // A sibling borrows the blocks of the choice before it.
      if (request.images && request.parentId !== last?.parentId) yield request;
      last = request;
    }
  }

  /** Spends the budget on `prefilling`, in order, and then on the waiting requests that pass `mayAdmit`. */
  #schedulePrefills(
    step: ScheduledStep,
    budget: TokenBudget,
    prefilling: Request[],
    mayAdmit: (next: Request) => boolean,
  ): void {
    while (!budget.isSpent) {
      const request = prefilling.shift() ?? this.#admitNext(budget, mayAdmit);
      if (!request) return;
      for (const sequence of request.sequences) {
        const encoded =
          request.images && this.#encoder?.encodeForChunk(request.images, sequence, budget, step.encoderWork);
        if (!budget.isSpent) this.#addChunk(step, request, sequence, budget.takeChunk(sequence, encoded));
        // Later beams and siblings depend on this sequence's blocks, so they wait until it is computed.
        if (sequence.uncomputed > 0) return;
      }
    }
  }

  /** Admits strictly in order of arrival, so that short prompts never starve a long one. */
  #admitNext(budget: TokenBudget, mayAdmit: (next: Request) => boolean): Request | undefined {
    const request = this.#waiting.first;
    if (!request || this.#isAdmissionPaused || request.batchSlots > this.#freeBatchSlots) return undefined;
    if (request.countPrefillStateSlots() > (this.#states?.available ?? 0) || !mayAdmit(request)) return undefined;
    const cachedTokens = this.#admission.tryAdmit(request, budget, this.#encoder?.estimateCost(request) ?? 0);
    if (cachedTokens === undefined) {
      this.#isAdmissionPaused = true;
      return undefined;
    }
    if (request.cachedTokens === undefined) {
      request.cachedTokens = cachedTokens;
      this.#counters.prefixHitTokens += cachedTokens;
      for (const id of choiceIds(request.spec)) this.#listener.onStart?.(id);
    }
    this.#removeWaiting(request);
    this.#running.append(request);
    this.#freeBatchSlots -= request.batchSlots;
    request.status = "running";
    return request;
  }

  #addChunk(step: ScheduledStep, request: Request, sequence: Sequence, length: number): void {
    // A prompt may wait for the encoder or for a snapshot, and a beam that has been recomputed waits for the other beams to catch up.
    if (length === 0) return;
    const chunk = step.addChunk(request, sequence, length);
    if (request.images) this.#encoder?.describeChunk(request.images, chunk);
  }

  #acceptPromptLogprobs(request: Request, samples: readonly Sample[]): void {
    for (const sample of samples) {
      if (request.status === "finished") return;
      if (sample.kind === "token") this.#listener.onPromptToken?.(request.spec.id, sample);
      else this.#finish(request, NO_TOKEN);
    }
  }

  #acceptSample(request: Request, sequence: Sequence, sample: Sample): void {
    if (request.status === "finished") return;
    const { beamSearch } = request;
    if (request.spec.maxTokens === 0) this.#finish(request, { reason: "length" });
    else if (request.constraint?.error) this.#finish(request, { reason: "error", error: request.constraint.error });
    else if (sample.kind !== "token") this.#finish(request, NO_TOKEN);
    else if (!beamSearch) this.#acceptToken(request, sequence, sample);
    else if (beamSearch.addSample(request.sequences.indexOf(sequence), sample)) this.#advanceBeams(request, beamSearch);
  }

  /** Accepts each draft token that equals the token just sampled. The sample after it is then what a later step would give. */
  #verifyDraft(request: Request, sequence: Sequence, draft: readonly number[], samples: readonly Sample[]): void {
    for (const [at, sample] of samples.entries()) {
      if (request.status === "finished" || sequence.tokens[sequence.length - 1] !== draft[at]) break;
      sequence.acceptDraftToken();
      this.#acceptSample(request, sequence, sample);
    }
    sequence.dropDraft();
  }

  #acceptToken(request: Request, sequence: Sequence, token: SampledToken): void {
    sequence.acceptToken(token.tokenId);
    this.#counters.outputTokens++;
    const { spec, outputLength, constraint } = request;
    const role = classifyToken(spec, outputLength, token.tokenId);
    let stopped = this.#listener.onToken(spec.id, token, role) || role === "stop-token";
    if (constraint && !stopped) {
      constraint.accept(token.tokenId);
      stopped = constraint.isComplete;
    }
    if (!stopped && outputLength < request.outputLimit) return;
    this.#admission.recordOutputLength(request, outputLength);
    this.#finish(request, { reason: stopped ? "stop" : "length" });
  }

  #advanceBeams(request: Request, beamSearch: BeamSearch): void {
    const { spec } = request;
    const outputLength = request.outputLength + 1;
    const continuations = beamSearch.advance(({ parent, tokenId }) => {
      const role = classifyToken(spec, outputLength, tokenId);
      if (role !== "ordinary" || !spec.hasStopStrings) return role === "stop-token";
      const { tokens, length } = request.sequences[parent] as Sequence;
      return this.#listener.wouldStop?.(spec.id, tokens.subarray(spec.prompt.length, length), tokenId) ?? false;
    });
    if (continuations.length > 0) {
      request.continueBeams(continuations);
    } else {
      this.#admission.recordOutputLength(request, outputLength);
      this.#finish(request, undefined);
    }
  }

  #removeWaiting(request: Request): void {
    this.#waiting.remove(request);
    this.#waitingChoices -= request.choiceCount;
  }

  /** The blocks are released at once, even with a step in flight, because their next owner writes in a later step. */
  #removeRunning(request: Request): void {
    request.releaseBlocks();
    this.#speculator?.release(request);
    this.#running.remove(request);
    this.#freeBatchSlots += request.batchSlots;
  }

  #dequeue(request: Request, status: "finishing" | "finished"): void {
    if (request.status === "waiting") this.#removeWaiting(request);
    if (request.status === "running") this.#removeRunning(request);
    if (request.status !== "finishing") this.#isAdmissionPaused = false;
    request.status = status;
  }

  /** `outcome` is undefined for a beam search that has run to its end, where each choice has its own. */
  #finish(request: Request, outcome: Outcome | undefined): void {
    const { spec, beamSearch, cachedTokens = 0 } = request;
    this.#dequeue(request, "finished");
    this.#requests.delete(spec.id);
    this.#awaitsPixels = false;
    if (this.idle) this.#encoder?.releaseAll();
    request.constraint?.free();
    this.#unfinishedChoices -= request.choiceCount;
    const beams = beamSearch?.finish(request.choiceCount) ?? [];
    for (const id of choiceIds(spec)) {
      const beam = beams[id - spec.id];
      for (const [index, token] of beam?.tokens.entries() ?? []) {
        this.#listener.onToken(id, token, classifyToken(spec, index + 1, token.tokenId));
        this.#counters.outputTokens++;
      }
      const beamOutcome = beam ? { reason: beam.reason, score: beam.score } : TOO_FEW_BEAMS;
      this.#listener.onEnd(id, outcome ?? beamOutcome, cachedTokens);
    }
  }
}
