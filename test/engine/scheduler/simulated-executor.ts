import assert from "node:assert";
import type { Chunk, Executor, Sample, Step, TokenLogprob } from "../../../src/engine/executor.ts";

export const SIMULATED_VOCAB = 4096;

/** Milliseconds for a step: on the device, and on the engine's thread before it can start. */
export interface CostModel {
  deviceMs(chunks: readonly Chunk[]): number;
  hostMs(chunks: readonly Chunk[]): number;
}

const SMALL_MODEL_ON_A_CPU: CostModel = {
  deviceMs: (chunks) => chunks.reduce((ms, { start, length }) => ms + length * (1 + start / 3000), 10),
  hostMs: () => 0,
};

function mix(state: number, value: number): number {
  const bits = Math.imul(state ^ value, 0x9e3779b1) + 0x7f4a7c15;
  return bits ^ (bits >>> 15);
}

/** A position's stand-in for keys and values. Like real ones, it depends on everything before it. */
function entryFor(context: number, token: number): number {
  return mix(mix(context, token), 1);
}

/** A `brittle` model gives no token now and then, as if its logits were not finite. */
function choose(context: number, uniform: number, banned: readonly number[], brittle: boolean): number | undefined {
  const draw = mix(context, Math.floor(uniform * 2 ** 31)) >>> 0;
  if (brittle && draw % 199 === 0) return undefined;
  let token = draw % SIMULATED_VOCAB;
  while (banned.includes(token)) token = (token + 1) % SIMULATED_VOCAB;
  return token;
}

/** Tokens in an order of the context's own, each a little less likely than the last. */
function likeliest(context: number, count: number, banned: readonly number[]): TokenLogprob[] {
  const top: TokenLogprob[] = [];
  for (let rank = 0, logprob = 0; top.length < count; rank++) {
    logprob -= (1 + (mix(context, rank) >>> 0)) / 2 ** 32;
    const tokenId = ((context >>> 0) + 1237 * rank) % SIMULATED_VOCAB;
    if (!banned.includes(tokenId)) top.push({ tokenId, logprob });
  }
  return top;
}

/** The same model with no cache and no batching: what each request should get. */
export class ReferenceModel {
  readonly #context: number;

  constructor(context = 0) {
    this.#context = context;
  }

  after(tokens: Iterable<number>): ReferenceModel {
    let context = this.#context;
    for (const token of tokens) context = mix(context, entryFor(context, token));
    return new ReferenceModel(context);
  }

  next(uniform: number, banned: readonly number[], brittle: boolean): number | undefined {
    return choose(this.#context, uniform, banned, brittle);
  }

  likeliest(count: number, banned: readonly number[]): TokenLogprob[] {
    return likeliest(this.#context, count, banned);
  }
}

export class SimulatedFailure extends Error {}

/** Attends through the block table, so it notices a wrong table, an overwritten block or a stale prefix hit. */
export class SimulatedExecutor implements Executor {
  /** The engine thread's simulated time. */
  elapsedMs = 0;
  busyMs = 0;
  costs = SMALL_MODEL_ON_A_CPU;
  brittle = false;
  /** Makes the next step spoil its blocks, and throw in this call. */
  failNextStep: "submit" | "collect" | undefined;
  readonly #blockSize: number;
  readonly #cache: Int32Array;
  /** A step that failed has no samples. */
  readonly #uncollected: { samples: Sample[] | undefined; deviceMs: number; doneAtMs: number }[] = [];
  #lastSamples: Sample[] = [];

  constructor(blockSize: number, blockCount: number) {
    this.#blockSize = blockSize;
    this.#cache = new Int32Array(blockSize * blockCount);
  }

  submit({ chunks, blockCopies = [] }: Step): void {
    assert(this.#uncollected.length < 2, "too many steps are uncollected");
    const [previous] = this.#uncollected;
    const failure = this.failNextStep;
    this.failNextStep = undefined;
    let samples: Sample[] | undefined;
    if (failure || (previous && !previous.samples)) {
      for (const chunk of chunks) this.#cache[this.#slot(chunk, chunk.start)] = -1;
    } else {
      // A GPU makes them all at once.
      const size = this.#blockSize;
      const written = new Set(blockCopies.map(({ to }) => to));
      assert(written.size === blockCopies.length && !blockCopies.some(({ from }) => written.has(from)));
      for (const { from, to } of blockCopies) this.#cache.copyWithin(to * size, from * size, (from + 1) * size);
      samples = chunks.flatMap((chunk) => this.#run(chunk));
      this.#lastSamples = samples;
    }
    if (failure === "submit") throw new SimulatedFailure();

    this.elapsedMs += this.costs.hostMs(chunks);
    const deviceMs = this.costs.deviceMs(chunks);
    this.#uncollected.push({
      samples,
      deviceMs,
      doneAtMs: Math.max(this.elapsedMs, previous?.doneAtMs ?? 0) + deviceMs,
    });
  }

  collect(): Sample[] {
    const step = this.#uncollected.shift();
    assert(step, "nothing was submitted");
    this.elapsedMs = Math.max(this.elapsedMs, step.doneAtMs);
    this.busyMs += step.deviceMs;
    if (!step.samples) throw new SimulatedFailure();
    return step.samples;
  }

  /** It can be used again afterwards, with whatever the abandoned steps left in the cache. */
  close(): void {
    this.#uncollected.length = 0;
  }

  #run(chunk: Chunk): Sample[] {
    const { tokens, start, length, sample, lastTokenFromSample } = chunk;
    let context = 0;
    for (let position = 0; position < start + length; position++) {
      const carried = lastTokenFromSample !== undefined && position === start + length - 1;
      const entry = entryFor(context, carried ? this.#sampledToken(lastTokenFromSample) : (tokens[position] as number));
      const slot = this.#slot(chunk, position);
      if (position >= start) this.#cache[slot] = entry;
      // Penalties read these tokens, so a stand-in left among them matters even when the cache is right.
      else if (this.#cache[slot] !== entry) assert.fail(`the cache and the tokens differ at position ${position}`);
      context = mix(context, entry);
    }
    if (!sample) return [];
    if (sample.params.scoresBeam) {
      const top = likeliest(context, sample.params.logprobs, sample.banned);
      return [{ kind: "token", tokenId: top[0].tokenId, logprobs: { chosen: top[0].logprob, top } }];
    }
    const tokenId = choose(context, sample.uniform, sample.banned, this.brittle);
    return [tokenId === undefined ? { kind: "no-token" } : { kind: "token", tokenId }];
  }

  #sampledToken(index: number): number {
    const sample = this.#lastSamples[index];
    assert(sample, "a chunk carries a sample that the previous step did not order");
    return sample.kind === "token" ? sample.tokenId : 1;
  }

  #slot({ blockTables: [blocks] }: Chunk, position: number): number {
    const slot =
      (blocks[Math.floor(position / this.#blockSize)] ?? -1) * this.#blockSize + (position % this.#blockSize);
    if (slot < 0 || slot >= this.#cache.length) assert.fail(`position ${position} has no block in the pool`);
    return slot;
  }
}
