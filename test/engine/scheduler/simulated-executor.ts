import assert from "node:assert";
import type { Chunk, Executor, Sample, SampleOrder, Step } from "../../../src/engine/executor.ts";

export const SIMULATED_VOCAB = 4096;

function mix(state: number, value: number): number {
  const bits = Math.imul(state ^ value, 0x9e3779b1) + 0x7f4a7c15;
  return bits ^ (bits >>> 15);
}

/** A position's stand-in for keys and values. Like real ones, it depends on everything before it. */
function entryFor(context: number, token: number): number {
  return mix(mix(context, token), 1);
}

function choose(context: number, uniform: number, banned: readonly number[]): number {
  let token = (mix(context, Math.floor(uniform * 2 ** 31)) >>> 0) % SIMULATED_VOCAB;
  while (banned.includes(token)) token = (token + 1) % SIMULATED_VOCAB;
  return token;
}

/** The same model with no cache and no batching: what each request should get. */
export class ReferenceModel {
  #context = 0;

  read(token: number): void {
    this.#context = mix(this.#context, entryFor(this.#context, token));
  }

  next(uniform: number, banned: readonly number[]): number {
    return choose(this.#context, uniform, banned);
  }
}

/** Attends through the block table, so a wrong table, an overwritten block or a stale prefix hit gives wrong tokens. */
export class SimulatedExecutor implements Executor {
  /** Simulated time, by a cost model in the proportions of a small model on a CPU. */
  elapsedMs = 0;
  /** Makes the next `collect` throw, with the step's blocks spoiled. */
  failNextStep = false;
  readonly #blockSize: number;
  readonly #cache: Int32Array;
  readonly #pending: Chunk[][] = [];

  constructor(blockSize: number, blockCount: number) {
    this.#blockSize = blockSize;
    this.#cache = new Int32Array(blockSize * blockCount);
  }

  submit(step: Step): void {
    this.#pending.push(step.chunks.map((chunk) => ({ ...chunk, blocks: [...chunk.blocks] })));
  }

  collect(): Sample[] {
    const chunks = this.#pending.shift();
    assert(chunks, "nothing was submitted");
    this.elapsedMs += chunks.reduce((ms, { start, length }) => ms + length * (1 + start / 3000), 10);
    if (this.failNextStep) {
      this.failNextStep = false;
      for (const chunk of chunks) this.#cache[this.#slot(chunk, chunk.start)] = -1;
      throw new Error("simulated failure");
    }
    return chunks.flatMap((chunk) => this.#run(chunk, chunk.sample));
  }

  close(): void {
    this.#pending.length = 0;
  }

  #run(chunk: Chunk, order: SampleOrder | undefined): Sample[] {
    let context = 0;
    for (let position = 0; position < chunk.start + chunk.length; position++) {
      const slot = this.#slot(chunk, position);
      if (position >= chunk.start) this.#cache[slot] = entryFor(context, chunk.tokens[position] as number);
      context = mix(context, this.#cache[slot] as number);
    }
    return order ? [{ kind: "token", tokenId: choose(context, order.uniform, order.banned) }] : [];
  }

  #slot({ blocks }: Chunk, position: number): number {
    const slot =
      (blocks[Math.floor(position / this.#blockSize)] ?? -1) * this.#blockSize + (position % this.#blockSize);
    if (slot < 0 || slot >= this.#cache.length) assert.fail(`position ${position} has no block in the pool`);
    return slot;
  }
}
