import type { Chunk, Sample, SampleRequest, Step, TokenLogprob } from "../executor.ts";
import { ropeThetaScale } from "../models/rope.ts";
import type { DecoderSpec } from "../models/types.ts";
import { type NativeStep, NONE } from "./abi.ts";
import { Words } from "./words.ts";

/** A draw just under 1 would round up to it as a float. */
const LARGEST_UNIFORM = 1 - 2 ** -24;

const NO_TOKENS = new Int32Array();

/** For each order of a step, how many likeliest tokens it asked for, if any log-probabilities. */
export type ResultLayout = (number | undefined)[];

/** Flattens steps into arrays that it reuses, so a result is good until the next call. */
export class StepEncoder {
  readonly #lists = {
    chunks: new Words(),
    tokens: new Words(),
    ropeThetaScales: new Words(),
    blocks: new Words(),
    embedded: new Words(),
    embeddings: new Words(),
    orders: new Words(),
    biases: new Words(),
    histories: new Words(),
    copies: new Words(),
  };
  /** By a sequence's tokens, whose array seldom changes. */
  readonly #distinctOfPrompt = new WeakMap<Int32Array, Int32Array>();
  readonly #blockSize: number;
  readonly #spec: DecoderSpec;

  constructor(blockSize: number, spec: DecoderSpec) {
    this.#blockSize = blockSize;
    this.#spec = spec;
  }

  encode({ chunks, blockCopies = [] }: Step): { step: NativeStep; layout: ResultLayout } {
    const lists = this.#lists;
    for (const list of Object.values(lists)) list.clear();
    const layout: ResultLayout = [];
    chunks.forEach((chunk, index) => {
      this.#addChunk(chunk);
      if (chunk.sample) layout.push(this.#addOrder(index, chunk, chunk.sample));
    });
    for (const { from, to } of blockCopies) lists.copies.int(from).int(to);
    const step = {
      chunks: lists.chunks.array,
      tokens: lists.tokens.array,
      ropeThetaScales: lists.ropeThetaScales.array,
      blocks: lists.blocks.array,
      embedded: lists.embedded.array,
      embeddings: lists.embeddings.array,
      orders: lists.orders.array,
      biases: lists.biases.array,
      histories: lists.histories.array,
      copies: lists.copies.array,
      chunkCount: chunks.length,
      embeddedCount: lists.embedded.length,
      orderCount: layout.length,
      copyCount: blockCopies.length,
    };
    return { step, layout };
  }

  #addChunk(chunk: Chunk): void {
    const { tokens, start, length, blockTables, lastTokenFromSample, embeddings, promptLength } = chunk;
    const lists = this.#lists;
    const end = start + length;
    lists.chunks
      .int(start)
      .int(length)
      .int(lastTokenFromSample ?? NONE);
    if (embeddings) this.#addEmbeddedTokens(chunk, embeddings);
    else lists.tokens.ints(tokens, start, end);
    for (let at = start; at < end; at++) lists.ropeThetaScales.float(ropeThetaScale(this.#spec, promptLength, at));
    for (const blocks of blockTables) lists.blocks.ints(blocks, 0, Math.ceil(end / this.#blockSize));
  }

  #addEmbeddedTokens(chunk: Chunk, embeddings: Float32Array): void {
    const lists = this.#lists;
    const { vocabSize, hiddenSize } = this.#spec;
    // A sampler takes a chunk's last token for the end of its history, so this must be one that is in it.
    const standIn = this.#distinctPromptTokens(chunk).at(-1) ?? 0;
    for (const token of chunk.tokens.subarray(chunk.start, chunk.start + chunk.length)) {
      const first = (token - vocabSize) * hiddenSize;
      if (first + hiddenSize > embeddings.length) throw new RangeError(`token ${token} has no supplied embedding`);
      if (first >= 0) {
        lists.embedded.int(lists.tokens.length);
        lists.embeddings.floats(embeddings.subarray(first, first + hiddenSize));
      }
      lists.tokens.int(first >= 0 ? standIn : token);
    }
  }

  /** All that a penalty needs of a prompt, however long that is. Its last real token comes last. */
  #distinctPromptTokens({ tokens, promptLength }: Chunk): Int32Array {
    let distinct = this.#distinctOfPrompt.get(tokens);
    if (!distinct) {
      const lastFirst = new Set(tokens.slice(0, promptLength).reverse());
      distinct = Int32Array.from([...lastFirst].filter((token) => token < this.#spec.vocabSize)).reverse();
      this.#distinctOfPrompt.set(tokens, distinct);
    }
    return distinct;
  }

  #addOrder(index: number, chunk: Chunk, { params, uniform, banned }: SampleRequest): number | undefined {
    const { orders, biases, histories } = this.#lists;
    const { tokenIds, values } = params.logitBias;
    for (let at = 0; at < tokenIds.length; at++) biases.int(tokenIds[at] as number).float(values[at] as number);
    for (const tokenId of banned) biases.int(tokenId).float(Number.NEGATIVE_INFINITY);
    const penalized = params.repetitionPenalty !== 1 || params.frequencyPenalty !== 0 || params.presencePenalty !== 0;
    const prompt = params.repetitionPenalty === 1 ? NO_TOKENS : this.#distinctPromptTokens(chunk);
    const outputLength = penalized ? chunk.start + chunk.length - chunk.promptLength : 0;
    if (penalized) {
      histories.ints(prompt, 0, prompt.length);
      histories.ints(chunk.tokens, chunk.promptLength, chunk.promptLength + outputLength);
    }
    const logprobs = params.logprobs === undefined ? undefined : Math.min(params.logprobs, this.#spec.vocabSize);
    orders
      .int(index)
      .int(tokenIds.length + banned.length)
      .int(prompt.length + outputLength)
      .int(prompt.length)
      .float(params.repetitionPenalty)
      .float(params.frequencyPenalty)
      .float(params.presencePenalty)
      .float(params.temperature)
      .float(params.minP)
      .int(Math.min(params.topK, this.#spec.vocabSize))
      .float(params.topP)
      .float(Math.min(uniform, LARGEST_UNIFORM))
      .int(logprobs ?? NONE)
      .int(params.scoresBeam ?? false);
    return logprobs;
  }
}

/** How many `lb_token_value`s a step gives. */
export function resultCount(layout: ResultLayout): number {
  return layout.reduce((count: number, logprobs) => count + 1 + (logprobs ?? 0), 0);
}

export function decodeSamples(results: Int32Array, layout: ResultLayout): Sample[] {
  const floats = new Float32Array(results.buffer);
  const entry = (index: number): TokenLogprob => ({
    tokenId: results[2 * index] as number,
    logprob: floats[2 * index + 1] as number,
  });
  let next = 0;
  return layout.map((topCount): Sample => {
    const first = next;
    next += 1 + (topCount ?? 0);
    const { tokenId, logprob } = entry(first);
    if (tokenId === NONE) return { kind: "no-token" };
    if (topCount === undefined) return { kind: "token", tokenId };
    const top = Array.from({ length: topCount }, (_, rank) => entry(first + 1 + rank));
    return { kind: "token", tokenId, logprobs: { chosen: logprob, top } };
  });
}
