import assert from "node:assert";
import type { Executor, SamplingParams, Step } from "../../../src/engine/executor.ts";
import { overlappedTurn, plainTurn, type Turn } from "../../../src/engine/scheduler/loops.ts";
import type { Outcome, RequestSpec } from "../../../src/engine/scheduler/request.ts";
import { Scheduler, type SchedulerConfig } from "../../../src/engine/scheduler/scheduler.ts";
import { Sequence } from "../../../src/engine/scheduler/sequence.ts";
import { maxStepTokens } from "../../../src/engine/scheduler/step-budget.ts";
import { toSamplingParams } from "../../../src/engine/settings.ts";
import { uniformAt } from "../../../src/random.ts";
import { answersAlone, beamMeetsStop, type Expected } from "./reference-outputs.ts";
import { SIMULATED_VOCAB, SimulatedExecutor, SimulatedFailure } from "./simulated-executor.ts";

export interface SimulatedRequest extends Partial<Omit<RequestSpec, "id" | "prompt">> {
  prompt: ArrayLike<number>;
  /** The listener stops it at this length, as a stop string would: the scheduler cannot know it beforehand. */
  stopsAt?: number;
  /** Where bad words start and end, in the answer that it would get without them. */
  badSpans?: [number, number][];
}

/** One answer. */
interface Tracked {
  id: number;
  spec: RequestSpec;
  expected: Expected;
  stopsAt: number | undefined;
  tokenIds: number[];
  /** Delivered or not. */
  orderedSamples: number;
  outcome?: Outcome;
  cachedTokens?: number;
}

export const LOOPS: [string, Turn][] = [
  ["plain", plainTurn],
  ["overlapped", overlappedTurn],
];

const RULE = toSamplingParams({});

/** A beam can hold blocks before any step shows its table, so tables are noted as they get blocks. */
let onTable = (_: readonly number[]) => {};
const { allocateMissingBlocks } = Sequence.prototype;
Sequence.prototype.allocateMissingBlocks = function (copies) {
  onTable(this.blocks);
  allocateMissingBlocks.call(this, copies);
};

/** Drives the real scheduler against the simulated executor, and checks its invariants around every step. */
export class Simulation {
  readonly config: SchedulerConfig;
  readonly scheduler: Scheduler;
  readonly executor: SimulatedExecutor;
  readonly requests: Tracked[] = [];
  readonly open = new Set<Tracked>();
  computedTokens = 0;
  /** The sequences' own block tables, which the scheduler empties when it releases them. */
  readonly #tables = new Set<readonly number[]>();
  readonly #cancelled = new Set<Tracked>();
  /** Each request has a bias table of its own, which tells whose a chunk is. */
  readonly #byBias = new Map<SamplingParams["logitBias"], Tracked>();
  readonly #turn: Turn;
  #stepsSinceEnding = 0;

  constructor(config: Partial<SchedulerConfig>, turn = plainTurn) {
    this.#turn = turn;
    this.config = {
      backend: "cpu",
      blockSize: 16,
      blockCount: 1024,
      prefixCacheTokens: 8192,
      maxBatchSize: 256,
      sessionLen: 4096,
      ...config,
    };
    this.executor = new SimulatedExecutor(this.config.blockSize, this.config.blockCount);
    this.scheduler = new Scheduler(this.config, {
      onToken: (id, { tokenId }, role) => {
        const request = this.#openRequest(id);
        return request.tokenIds.push(tokenId) >= (request.stopsAt ?? Infinity) && role === "ordinary";
      },
      wouldStop: (id, { length }, tokenId) => beamMeetsStop(length + 1, tokenId, this.#openRequest(id).stopsAt),
      onEnd: (id, outcome, cachedTokens) => {
        const request = Object.assign(this.#openRequest(id), { outcome, cachedTokens });
        this.open.delete(request);
        this.#stepsSinceEnding = 0;
        this.#checkOutput(request, outcome);
      },
    });
  }

  /** Gives the first answer. */
  add({ prompt, stopsAt, badSpans, ...overrides }: SimulatedRequest): Tracked {
    const id = this.requests.length;
    const spec: RequestSpec = {
      id,
      prompt: Int32Array.from(prompt),
      maxTokens: Infinity,
      minTokens: 0,
      stopTokenIds: [],
      listenerMayStop: stopsAt !== undefined,
      params: { ...RULE, logitBias: { ...RULE.logitBias } },
      seed: id,
      prefixSalt: 0,
      ...overrides,
    };
    const expect = () =>
      answersAlone({ spec, stopsAt: stopsAt ?? Infinity, brittle: this.executor.brittle }, this.config);
    if (badSpans) {
      const [{ tokenIds }] = expect();
      spec.badWords = badSpans.map(([start, end]) => tokenIds.slice(start, end)).filter(({ length }) => length > 0);
    }
    for (const [choice, expected] of expect().entries()) {
      const request: Tracked = { id: id + choice, spec, expected, stopsAt, tokenIds: [], orderedSamples: 0 };
      this.requests.push(request);
      this.open.add(request);
    }
    this.#byBias.set(spec.params.logitBias, this.requests[id]);
    this.scheduler.add(spec);
    return this.requests[id];
  }

  cancel(request: Tracked): void {
    const { id, beams, choices = 1 } = request.spec;
    const together = beams ? this.requests.slice(id, id + choices) : [request];
    for (const each of together) this.#cancelled.add(each);
    this.scheduler.cancel(together[0].id);
    assert(request.outcome, "a request outlived its cancellation");
  }

  /** One turn of the loop. Gives the step that it submitted, which is empty if it only collected. */
  step(whileInFlight?: () => void): Step {
    let submitted: Step = { chunks: [] };
    onTable = (table) => this.#tables.add(table);
    const checked: Executor = {
      busyMs: 0,
      submit: (step) => {
        submitted = step;
        this.#noteStep(step);
        this.#checkStep(step);
        this.executor.submit(step);
        whileInFlight?.();
        this.#checkLedger();
      },
      collect: () => this.executor.collect(),
      close: () => this.executor.close(),
    };
    try {
      this.#turn(this.scheduler, checked);
    } catch (error) {
      if (!(error instanceof SimulatedFailure)) throw error;
      this.scheduler.endAll({ reason: "error", error: "simulated failure" });
      checked.close();
      assert(this.scheduler.drained && this.open.size === 0);
    }
    this.#checkLedger();
    // The oldest request gains a token for each beam in every step, and none is longer than the session.
    if (submitted.chunks.length > 0) this.#stepsSinceEnding++;
    assert(this.#stepsSinceEnding <= this.config.sessionLen + 1, "no request has ended for too long");
    return submitted;
  }

  drain(): Step[] {
    const steps: Step[] = [];
    while (!this.scheduler.drained) steps.push(this.step());
    assert.equal(this.open.size, 0, "a request was lost");
    assert.equal(this.scheduler.stats().heldBlocks, 0);
    return steps;
  }

  #openRequest(id: number): Tracked {
    const request = this.requests[id];
    assert(request && !request.outcome, `request ${id} was heard of after its end`);
    return request;
  }

  #noteStep({ chunks }: Step): void {
    for (const { length, sample } of chunks) {
      this.computedTokens += length;
      if (sample) (this.#byBias.get(sample.params.logitBias) as Tracked).orderedSamples++;
    }
  }

  #checkStep({ chunks }: Step): void {
    const { backend, blockSize, maxBatchSize, maxPrefillIters } = this.config;
    const { numTokensPerIter = backend === "cuda" ? 8192 : chunks.length + 256 } = this.config;
    assert(chunks.length <= maxBatchSize);
    const tokens = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
    assert(tokens <= numTokensPerIter || maxPrefillIters !== undefined, "the step is over its budget");
    assert(tokens <= maxStepTokens(this.config), "the step would not fit a GPU's workspace");
    for (const {
      start,
      length,
      blockTables: [blocks],
    } of chunks) {
      assert(length > 0 && blocks.length * blockSize >= start + length, "a chunk in flight lacks its blocks");
    }
  }

  #checkLedger(): void {
    const { blockCount, blockSize, prefixCacheTokens } = this.config;
    const inTables = new Set<number>();
    for (const table of this.#tables) {
      if (table.length === 0) this.#tables.delete(table);
      for (const block of table) inTables.add(block);
    }
    const { heldBlocks, cachedBlocks, freeBlocks, running, waiting } = this.scheduler.stats();
    assert.equal(heldBlocks, inTables.size, "held blocks differ from those in the block tables");
    assert.equal(heldBlocks + cachedBlocks + freeBlocks, blockCount);
    assert(cachedBlocks * blockSize <= prefixCacheTokens);
    assert.equal(running + waiting, this.open.size);
  }

  #checkOutput(request: Tracked, outcome: Outcome): void {
    const { expected, spec } = request;
    if (outcome.reason === "aborted") assert(this.#cancelled.has(request));
    const interrupted = outcome.reason === "aborted" || ("error" in outcome && outcome.error === "simulated failure");
    if (!interrupted) assert.equal(outcome.reason, expected.reason);
    // A search that is cut short gives its best so far, which need not start the final answer.
    if (interrupted && spec.beams) return;
    assert.deepEqual(request.tokenIds, expected.tokenIds.slice(0, interrupted ? request.tokenIds.length : Infinity));
    if (interrupted || spec.beams || spec.choices > 1) return;
    // Only an end that cannot be foreseen may cost a token more. An error's own sample is not among the tokens.
    const spare = { length: 0, stop: 1, error: 2 }[outcome.reason as string] as number;
    assert(request.orderedSamples <= request.tokenIds.length + spare, "tokens were computed in vain");
  }
}

/** Prompts of different streams share no block, and those of one stream are prefixes of each other. */
export function promptOf(stream: number, length: number): number[] {
  return Array.from({ length }, (_, index) => Math.floor(uniformAt(stream, index) * SIMULATED_VOCAB));
}
