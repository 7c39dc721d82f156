import assert from "node:assert";
import type { Executor, SamplingRule, Step } from "../../../src/engine/executor.ts";
import { overlappedTurn, plainTurn, type Turn } from "../../../src/engine/scheduler/loops.ts";
import type { Outcome, RequestSpec } from "../../../src/engine/scheduler/request.ts";
import { Scheduler, type SchedulerConfig } from "../../../src/engine/scheduler/scheduler.ts";
import { maxStepTokens } from "../../../src/engine/scheduler/step-budget.ts";
import { samplingRule } from "../../../src/engine/settings.ts";
import { uniformAt } from "../../../src/random.ts";
import { ReferenceModel, SIMULATED_VOCAB, SimulatedExecutor, SimulatedFailure } from "./simulated-executor.ts";

export interface SimulatedRequest extends Partial<Omit<RequestSpec, "id" | "prompt">> {
  prompt: ArrayLike<number>;
  /** The listener stops it at this length, as a stop string would: the scheduler cannot know it beforehand. */
  stopsAt?: number;
}

export interface Tracked {
  spec: RequestSpec;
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

const RULE = samplingRule({});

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
  /** Each request has a rule of its own, which tells whose a chunk is. */
  readonly #byRule = new Map<SamplingRule, Tracked>();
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
      onEnd: (id, outcome, cachedTokens) => {
        const request = Object.assign(this.#openRequest(id), { outcome, cachedTokens });
        this.open.delete(request);
        this.#stepsSinceEnding = 0;
        this.#checkOutput(request, outcome);
      },
    });
  }

  add({ prompt, stopsAt, ...overrides }: SimulatedRequest): Tracked {
    const id = this.requests.length;
    const spec: RequestSpec = {
      id,
      prompt: Int32Array.from(prompt),
      maxTokens: Infinity,
      minTokens: 0,
      stopTokenIds: [],
      listenerMayStop: stopsAt !== undefined,
      rule: { ...RULE },
      seed: id,
      prefixSalt: 0,
      ...overrides,
    };
    const request: Tracked = { spec, stopsAt, tokenIds: [], orderedSamples: 0 };
    this.requests.push(request);
    this.#byRule.set(spec.rule, request);
    this.open.add(request);
    this.scheduler.add(spec);
    return request;
  }

  cancel(request: Tracked): void {
    this.#cancelled.add(request);
    this.scheduler.cancel(request.spec.id);
    assert(request.outcome, "a request outlived its cancellation");
  }

  /** One turn of the loop. Gives the step that it submitted, which is empty if it only collected. */
  step(whileInFlight?: () => void): Step {
    let submitted: Step = { chunks: [] };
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
    // The oldest request gains a token in every step, and no request is longer than the session.
    assert(this.#stepsSinceEnding++ <= this.config.sessionLen, "no request has ended for too long");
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
    for (const { blocks, length, sample } of chunks) {
      this.#tables.add(blocks);
      this.computedTokens += length;
      if (sample) (this.#byRule.get(sample.rule) as Tracked).orderedSamples++;
    }
  }

  #checkStep({ chunks }: Step): void {
    const { backend, blockSize, maxBatchSize, maxPrefillIters } = this.config;
    const { numTokensPerIter = backend === "cuda" ? 8192 : chunks.length + 256 } = this.config;
    assert(chunks.length <= maxBatchSize);
    const tokens = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
    assert(tokens <= numTokensPerIter || maxPrefillIters !== undefined, "the step is over its budget");
    assert(tokens <= maxStepTokens(this.config), "the step would not fit a GPU's workspace");
    for (const { start, length, blocks } of chunks) {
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
    const expected = this.#outputAlone(request);
    if (outcome.reason === "aborted") assert(this.#cancelled.has(request));
    const interrupted = outcome.reason === "aborted" || ("error" in outcome && outcome.error === "simulated failure");
    if (!interrupted) assert.equal(outcome.reason, expected.reason);
    assert.deepEqual(request.tokenIds, expected.tokenIds.slice(0, interrupted ? request.tokenIds.length : Infinity));
    if (interrupted) return;
    // Only an end that cannot be foreseen may cost a token more. An error's own sample is not among the tokens.
    const spare = { length: 0, stop: 1, error: 2 }[outcome.reason as string] as number;
    assert(request.orderedSamples <= request.tokenIds.length + spare, "tokens were computed in vain");
  }

  #outputAlone({ spec, stopsAt = Infinity }: Tracked): { reason: string; tokenIds: number[] } {
    const { sessionLen, blockCount, blockSize } = this.config;
    const room = Math.min(sessionLen, blockCount * blockSize + 1) - spec.prompt.length;
    const tokenIds: number[] = [];
    if (room < Math.max(1, spec.minTokens)) return { reason: "error", tokenIds };

    const model = new ReferenceModel();
    for (const token of spec.prompt) model.read(token);
    while (tokenIds.length < Math.min(room, spec.maxTokens)) {
      const mayStop = tokenIds.length >= spec.minTokens;
      const token = model.next(
        uniformAt(spec.seed, tokenIds.length),
        mayStop ? [] : spec.stopTokenIds,
        this.executor.brittle,
      );
      if (token === undefined) return { reason: "error", tokenIds };
      tokenIds.push(token);
      if (mayStop && (spec.stopTokenIds.includes(token) || tokenIds.length >= stopsAt))
        return { reason: "stop", tokenIds };
      model.read(token);
    }
    return { reason: "length", tokenIds };
  }
}

/** Prompts of different streams share no block, and those of one stream are prefixes of each other. */
export function promptOf(stream: number, length: number): number[] {
  return Array.from({ length }, (_, index) => Math.floor(uniformAt(stream, index) * SIMULATED_VOCAB));
}
