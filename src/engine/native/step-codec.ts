import type {
  Chunk,
  EncoderWork,
  PromptLogprobsRequest,
  Sample,
  SampleRequest,
  SamplingParams,
  Step,
  TokenLogprob,
} from "../executor.ts";
import type { DynamicRope } from "../models/graph.ts";
import { ropeThetaScale } from "../models/rope.ts";
import { NONE, type Struct } from "./abi.ts";
import { StructArray } from "./struct-array.ts";

/** A draw just under 1 would round up to it as a float. */
const LARGEST_UNIFORM = 1 - 2 ** -24;

const NO_TOKENS = new Int32Array();
const PLAIN_SAMPLE = {
  repetitionPenalty: 1,
  frequencyPenalty: 0,
  presencePenalty: 0,
  temperature: 0,
  minP: 0,
  topK: 0,
  topP: 1,
};

/** For each sample of a step, how many top log-probabilities it asked for; undefined for no log-probabilities. */
export type ResultLayout = (number | undefined)[];

export interface StepEncoderConfig {
  blockSize: number;
  vocabSize: number;
  hiddenSize: number;
  dynamicRope?: DynamicRope | undefined;
}

/** Native code checks the arrays' contents, but cannot see their lengths. */
function encodeWork({ piece, slots, from, to }: EncoderWork): Struct {
  if (from !== 0 || !piece || !slots) return { piece: null, from, to };
  const { pixels, width, height, patches, learnedPositions, ropePositions, windowEnds, mergedRows } = piece;
  const rowCount = patches.length;
  const positionsPerRow = Math.ceil((learnedPositions?.ids.length ?? 0) / rowCount);
  const sized = <Values extends ArrayLike<number>>(name: string, values: Values | undefined, length: number) => {
    if (values && values.length !== length) throw new RangeError(`a piece has ${values.length} ${name}, not ${length}`);
    return values ?? null;
  };
  const fields = {
    pixels: sized("bytes of pixels", pixels, 3 * width * height),
    patches,
    positionIds: sized("position ids", learnedPositions?.ids, rowCount * positionsPerRow),
    positionWeights: sized("position weights", learnedPositions?.weights, rowCount * positionsPerRow),
    ropePositions: sized("rope positions", ropePositions, 2 * rowCount),
    windowEnds: windowEnds ?? null,
    mergedRows,
    slots,
    width,
    height,
    rowCount,
    positionsPerRow,
    windowCount: windowEnds?.length ?? 0,
    mergedRowCount: mergedRows.length,
    slotCount: slots.length,
  };
  return { piece: fields, from, to };
}

/** Flattens a step into an `lb_step`. It reuses its arrays, so a result is valid until the next call. */
export class StepEncoder {
  readonly #lists = {
    chunks: new StructArray(),
    tokens: new StructArray(),
    positions: new StructArray(),
    encoderSlots: new StructArray(),
    ropeThetaScales: new StructArray(),
    blockTables: new StructArray(),
    embeddedRows: new StructArray(),
    embeddings: new StructArray(),
    samples: new StructArray(),
    biases: new StructArray(),
    histories: new StructArray(),
    copies: new StructArray(),
    savedStates: new StructArray(),
  };
  /** Those of the last step's samples, and their flattened copy. */
  readonly #bitmasks: Int32Array[] = [];
  readonly #bitmaskWords = new StructArray();
  /** By a sequence's tokens, whose array seldom changes. */
  readonly #distinctOfPrompt = new WeakMap<Int32Array, Int32Array>();
  readonly #config: StepEncoderConfig;

  constructor(config: StepEncoderConfig) {
    this.#config = config;
  }

  encode({ chunks, blockCopies = [], encoderWork = [], defersSampling }: Step): {
    step: Struct;
    results: ResultLayout;
  } {
    const lists = this.#lists;
    for (const list of Object.values(lists)) list.clear();
    this.#bitmasks.length = 0;
    const results: ResultLayout = [];
    const hasPositions = chunks.some(({ positions, positionDelta }) => positions || positionDelta);
    const hasSlots = chunks.some(({ encoderSlots }) => encoderSlots);
    const hasState = chunks.some(({ state }) => state);
    for (const chunk of chunks) {
      this.#addChunk(chunk);
      if (hasPositions) this.#addPositions(chunk);
      if (hasSlots) this.#addEncoderSlots(chunk);
      if (hasState) this.#addSavedStates(chunk);
      if (chunk.promptLogprobs) this.#addPromptLogprobs(chunk, chunk.promptLogprobs, results);
      chunk.draftSamples?.forEach((sample, at, { length }) => {
        results.push(this.#addSample(chunk, sample, length - at));
      });
      if (chunk.sample) results.push(this.#addSample(chunk, chunk.sample, 0));
    }
    for (const { from, to } of blockCopies) lists.copies.int(from).int(to);
    const step = {
      chunks: lists.chunks.array,
      tokens: lists.tokens.array,
      positions: hasPositions ? lists.positions.array : null,
      encoderSlots: hasSlots ? lists.encoderSlots.array : null,
      ropeThetaScales: this.#config.dynamicRope ? lists.ropeThetaScales.array : null,
      blockTables: lists.blockTables.array,
      embeddedRows: lists.embeddedRows.array,
      embeddings: lists.embeddings.array,
      samples: lists.samples.array,
      biases: lists.biases.array,
      histories: lists.histories.array,
      bitmasks: defersSampling ? null : this.encodeBitmasks(),
      copies: lists.copies.array,
      encoderWork: encoderWork.map(encodeWork),
      encoderWorkCount: encoderWork.length,
      chunkCount: chunks.length,
      embeddedRowCount: lists.embeddedRows.length,
      sampleCount: results.length,
      bitmaskCount: this.#bitmasks.length,
      copyCount: blockCopies.length,
      savedStates: hasState ? lists.savedStates.array : null,
    };
    return { step, results };
  }

  /** The bitmasks of the last step that was encoded, as they are now. */
  encodeBitmasks(): Int32Array {
    const words = this.#bitmaskWords;
    words.clear();
    for (const bitmask of this.#bitmasks) words.ints(bitmask, 0, Math.ceil(this.#config.vocabSize / 32));
    return words.array;
  }

  #addChunk(chunk: Chunk): void {
    const { tokens, start, length, blockTables, lastTokenFromSample, embeddings, promptLength } = chunk;
    const lists = this.#lists;
    const { blockSize, dynamicRope } = this.#config;
    const end = start + length;
    lists.chunks
      .int(start)
      .int(length)
      .int(lastTokenFromSample ?? NONE)
      .int(chunk.longRope ?? false)
      .int(chunk.state?.read ?? NONE);
    if (embeddings) this.#addEmbeddedTokens(chunk, embeddings);
    else lists.tokens.ints(tokens, start, end);
    if (dynamicRope) {
      for (let at = start; at < end; at++) lists.ropeThetaScales.float(ropeThetaScale(dynamicRope, promptLength, at));
    }
    for (const blocks of blockTables) lists.blockTables.ints(blocks, 0, Math.ceil(end / blockSize));
  }

  #addPositions({ start, length, positions, positionDelta = 0 }: Chunk): void {
    const list = this.#lists.positions;
    if (positions) list.ints(positions, 0, 3 * length);
    else for (let at = start + positionDelta; at < start + positionDelta + length; at++) list.int(at).int(at).int(at);
  }

  #addEncoderSlots({ length, encoderSlots }: Chunk): void {
    const list = this.#lists.encoderSlots;
    if (encoderSlots) list.ints(encoderSlots, 0, length);
    else for (let at = 0; at < length; at++) list.int(NONE);
  }

  #addSavedStates({ start, length, state }: Chunk): void {
    const list = this.#lists.savedStates;
    const snapshots = state?.snapshots ?? [];
    let next = 0;
    for (let position = start + 1; position < start + length; position++) {
      const snapshot = snapshots[next];
      list.int(snapshot?.position === position ? snapshot.slot : NONE);
      if (snapshot?.position === position) next++;
    }
    if (next < snapshots.length) throw new RangeError("a snapshot is outside its chunk, or out of order");
    list.int(state?.write ?? NONE);
  }

  #addEmbeddedTokens(chunk: Chunk, embeddings: Float32Array): void {
    const lists = this.#lists;
    const { vocabSize, hiddenSize } = this.#config;
    // Penalties count a chunk's last token as seen, so the id under a supplied embedding must be one of the prompt's.
    const standIn = this.#distinctPromptTokens(chunk).at(-1) ?? 0;
    for (const token of chunk.tokens.subarray(chunk.start, chunk.start + chunk.length)) {
      const first = (token - vocabSize) * hiddenSize;
      if (first + hiddenSize > embeddings.length) throw new RangeError(`token ${token} has no supplied embedding`);
      if (first >= 0) {
        lists.embeddedRows.int(lists.tokens.length);
        lists.embeddings.floats(embeddings.subarray(first, first + hiddenSize));
      }
      lists.tokens.int(first >= 0 ? standIn : token);
    }
  }

  /** A repetition penalty needs only the prompt's distinct tokens. Its last real token comes last. */
  #distinctPromptTokens({ tokens, promptLength }: Chunk): Int32Array {
    let distinct = this.#distinctOfPrompt.get(tokens);
    if (!distinct) {
      const lastFirst = new Set(tokens.slice(0, promptLength).reverse());
      distinct = Int32Array.from([...lastFirst].filter((token) => token < this.#config.vocabSize)).reverse();
      this.#distinctOfPrompt.set(tokens, distinct);
    }
    return distinct;
  }

  /** Scoring a prompt token is a sample whose token is forced. The back end makes the logits a few rows at a time. */
  #addPromptLogprobs(
    { tokens, start, length }: Chunk,
    { first, count, top }: PromptLogprobsRequest,
    results: ResultLayout,
  ): void {
    const rowOffset = this.#lists.tokens.length - (start + length);
    for (let position = first; position < first + count; position++) {
      const forcedToken = tokens[position + 1] as number;
      results.push(this.#addSampleRequest(rowOffset + position, { ...PLAIN_SAMPLE, logprobs: top }, { forcedToken }));
    }
  }

  /** Asks for the token after the chunk that was just added, without its last `unseen` tokens. */
  #addSample(chunk: Chunk, { params, uniform, banned, bitmask }: SampleRequest, unseen: number): number | undefined {
    const { biases, histories } = this.#lists;
    const { tokenIds, values } = params.logitBias;
    for (let at = 0; at < tokenIds.length; at++) biases.int(tokenIds[at] as number).float(values[at] as number);
    for (const tokenId of banned) biases.int(tokenId).float(Number.NEGATIVE_INFINITY);
    const penalized = params.repetitionPenalty !== 1 || params.frequencyPenalty !== 0 || params.presencePenalty !== 0;
    const prompt = params.repetitionPenalty === 1 ? NO_TOKENS : this.#distinctPromptTokens(chunk);
    const outputLength = penalized ? chunk.start + chunk.length - unseen - chunk.promptLength : 0;
    if (penalized) {
      histories.ints(prompt, 0, prompt.length);
      histories.ints(chunk.tokens, chunk.promptLength, chunk.promptLength + outputLength);
    }
    return this.#addSampleRequest(this.#lists.tokens.length - 1 - unseen, params, {
      uniform,
      bitmask: bitmask ? this.#bitmasks.push(bitmask) - 1 : NONE,
      biasCount: tokenIds.length + banned.length,
      historyLength: prompt.length + outputLength,
      promptLength: prompt.length,
    });
  }

  /** Appends an `lb_sample_request`, and returns its entry of the result layout. */
  #addSampleRequest(
    row: number,
    params: Omit<SamplingParams, "logitBias">,
    { uniform = 0, bitmask = NONE, biasCount = 0, historyLength = 0, promptLength = 0, forcedToken = NONE },
  ): number | undefined {
    const logprobs = params.logprobs === undefined ? undefined : Math.min(params.logprobs, this.#config.vocabSize);
    this.#lists.samples
      .int(row)
      .int(bitmask)
      .int(biasCount)
      .int(historyLength)
      .int(promptLength)
      .float(params.repetitionPenalty)
      .float(params.frequencyPenalty)
      .float(params.presencePenalty)
      .float(params.temperature)
      .float(params.minP)
      .int(Math.min(params.topK, this.#config.vocabSize))
      .float(params.topP)
      .float(Math.min(uniform, LARGEST_UNIFORM))
      .int(forcedToken)
      .int(logprobs ?? NONE)
      .int(params.scoresBeam ?? false);
    return logprobs;
  }
}

/** How many `lb_token_value`s a step gives. */
export function countResults(layout: ResultLayout): number {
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
