/** How one token is chosen. The order of the fields is the order in which they apply. */
export interface SamplingParams {
  logitBias: { tokenIds: Int32Array; values: Float32Array };
  /** Over the prompt and the output; 1 is off. */
  repetitionPenalty: number;
  /** These two look at the output alone; 0 is off. */
  frequencyPenalty: number;
  presencePenalty: number;
  /** 0 is greedy. */
  temperature: number;
  /** 0 is off. */
  minP: number;
  /** 0 is off. */
  topK: number;
  /** 1 is off. */
  topP: number;
  /** Report the chosen token's raw log-probability and this many of the likeliest; undefined for none. */
  logprobs: number | undefined;
  /** For beam search: biases and penalties apply to the log-probabilities, and the reported ones include them. */
  scoresBeam?: boolean;
}

/** Asks for the token that follows a chunk, or a part of it. */
export interface SampleRequest {
  params: SamplingParams;
  /** In [0, 1). The caller draws it, so that a seed gives the same tokens however steps are cut. */
  uniform: number;
  /** Ids that may not be chosen this time, such as EOS below the minimum length. */
  banned: readonly number[];
  /** The only tokens that may be chosen: `t` is one if bit `t % 32` of word `t / 32` is set. */
  bitmask?: Int32Array | undefined;
}

/** Asks for the log-probabilities of `count` prompt tokens, each given the tokens before it. */
export interface PromptLogprobsRequest {
  /** The position whose logits give the first of them. It and the `count - 1` after it lie within the chunk. */
  first: number;
  count: number;
  /** How many of the likeliest tokens to report beside each. */
  top: number;
}

/** Layers that share a block table. All groups draw their blocks from one pool. */
export interface CacheGroup {
  /** How many keys a query sees, its own included; null for full attention. */
  window: number | null;
}

/** In a block table, a block that has left the sliding window. */
export const NO_BLOCK = -1;

/** In `ChunkState.read`, the zero state that a sequence starts from. */
export const NO_STATE = -1;

/**
 * The slots of a chunk's recurrent state. A slot holds that of all layers. Chunks of one step may read the same slot,
 * but a slot that one of them writes is used by no other.
 */
export interface ChunkState {
  /** Has the state before the chunk; or `NO_STATE`. */
  read: number;
  /** Gets the state after it. It may be `read`. */
  write: number;
  /** Each gets the state after the sequence's first `position` tokens. They lie strictly inside the chunk, in order. */
  snapshots?: readonly { position: number; slot: number }[] | undefined;
}

/** Positions `start` to `start + length` of one sequence. Keys and values before `start` are in its blocks. */
export interface Chunk {
  /** The sequence from position 0. It may run on past the chunk. */
  tokens: Int32Array;
  start: number;
  length: number;
  /**
   * One block table for each cache group. Entry `i` holds the positions from `i * blockSize`, and a table covers
   * `start + length` at least. Entries that lie wholly before position `start - window + 1` may be `NO_BLOCK`.
   */
  blockTables: readonly (readonly number[])[];
  /** For a model with recurrent state. */
  state?: ChunkState | undefined;
  promptLogprobs?: PromptLogprobsRequest | undefined;
  /** One for each draft token at the chunk's end. It samples the model's own token for that position. */
  draftSamples?: readonly SampleRequest[] | undefined;
  sample?: SampleRequest | undefined;
  /** Dynamic rope depends on it. */
  promptLength: number;
  /** The sequence has passed LongRoPE's original context length, so all of its positions use the long factors. */
  longRope?: boolean | undefined;
  /** The chunk's last token is not known yet: it is this sample of the step submitted before. */
  lastTokenFromSample?: number | undefined;
  /** Rows of `hiddenSize` values. The token `vocabSize + i` stands for row `i`. */
  embeddings?: Float32Array | undefined;
  /** For each of the chunk's `length` tokens, the encoder cache's slot that replaces its embedding, or `NO_SLOT`. */
  encoderSlots?: Int32Array | undefined;
  /** M-RoPE: three positions for each of the chunk's `length` tokens. */
  positions?: Int32Array | undefined;
  /** Without `positions`, all three are the token's index plus this. Default: 0. */
  positionDelta?: number | undefined;
}

/** In `encoderSlots`, a token of text. */
export const NO_SLOT = -1;
/** In a piece's `patches`, the class token. */
export const NO_PATCH = -1;

/** What the encoder needs to know of a piece, other than its pixels. It depends only on the piece's size. */
export interface PieceLayout {
  /** For each row, its patch, counted along the piece's rows of patches, or `NO_PATCH`. Any order will do. */
  patches: Int32Array;
  /** For each row, equally many rows of the position table, which are summed with these weights. Default weight: 1. */
  learnedPositions?: { ids: Int32Array; weights?: Float32Array | undefined } | undefined;
  /** Two for each row. */
  ropePositions?: Int32Array | undefined;
  /** The row after each attention window's last, in rising order. Default: one window. */
  windowEnds?: Int32Array | undefined;
  /** For each output row in turn, the rows that a merge joins. It serves pixel shuffle, and drops a class token. */
  mergedRows: Int32Array;
}

/** A part of an image that is encoded by itself, such as a tile. */
export interface EncoderPiece extends PieceLayout {
  /** 8-bit RGB, by y, x and channel. */
  pixels: Uint8Array;
  width: number;
  height: number;
}

/**
 * Slices `from` to `to` (exclusive) of a piece's encoding, which `listSliceFlops` lists. One piece is under way at a
 * time: `from` is where its last work ended, or 0, which abandons any unfinished piece.
 */
export interface EncoderWork {
  /** These two are read only if `from` is 0. */
  piece?: EncoderPiece | undefined;
  /** The encoder cache's slot for each output row. Any slice may write them, and the last completes them. */
  slots?: Int32Array | undefined;
  from: number;
  to: number;
}

/** A ragged batch. In each layer, all chunks write their keys and values before any of them attends. */
export interface Step {
  /** It may be empty if there is encoder work. */
  chunks: readonly Chunk[];
  /** Done in order, before the chunks, which may read the slots that it completes. */
  encoderWork?: readonly EncoderWork[] | undefined;
  /** Done before the chunks. */
  blockCopies?: readonly BlockCopy[];
  /** A bitmask depends on a token of the step before. The forward pass starts, and the rest waits for `sample`. */
  defersSampling?: boolean;
}

export interface BlockCopy {
  from: number;
  to: number;
}

export interface TokenLogprob {
  tokenId: number;
  logprob: number;
}

export type SampledToken = { kind: "token"; tokenId: number; logprobs?: { chosen: number; top: TokenLogprob[] } };

export type Sample =
  | SampledToken
  /** The logits were not finite, or every token was banned. It concerns this sequence alone. */
  | { kind: "no-token" };

/**
 * Runs steps in the order submitted, so a step may reuse the blocks of one that is not collected yet.
 * It keeps weights and cache contents, and knows nothing of requests.
 */
export interface Executor {
  /** How long the device ran the steps collected so far. */
  readonly busyMs: number;
  /** Copies the step, so the caller may change its arrays afterwards. At most two steps can be uncollected. */
  submit(step: Step): void;
  /** Reads the bitmasks of a step that defers sampling, and lets it go on. It comes before the next `submit`. */
  sample(): void;
  /**
   * Waits for the oldest uncollected step, and throws if it failed. For each chunk in turn, it gives a sample for each
   * prompt token that was scored, one for each draft token, and then the one that follows the chunk.
   */
  collect(): Sample[];
  close(): void;
}
