import type { Config } from "./config.ts";

import type { StoredTensor } from "./safetensors.ts";

export type FloatFormat = "f32" | "f16" | "bf16";

export const FORMAT_BYTES: Record<FloatFormat, number> = { f32: 4, f16: 2, bf16: 2 };

/** Dynamic NTK: rope's base grows with a sequence, once that is longer than `from`. */
export interface DynamicRope {
  factor: number;
  from: number;
}

/** Gated feed-forward networks, of which a router picks a few for each token. */
export interface Experts {
  count: number;
  perToken: number;
  /** Each one's hidden width. */
  size: number;
  /** Whether the chosen ones' weights are scaled to sum to 1. */
  renormalize: boolean;
  /** Which layers have them. */
  layers: boolean[];
}

/** How a checkpoint holds its layers' matrices in 4 bits. */
export interface Packing {
  layout: "awq" | "gptq" | "gptq_v2";
  /** The inputs to each scale; null for all of a matrix's. */
  groupSize: number | null;
  /** A group's inputs are not neighbours. */
  reordered: boolean;
}

/** What the one native decoder needs to know. Every architecture is a way to fill this in. */
export interface DecoderSpec {
  vocabSize: number;
  hiddenSize: number;
  /** Width of the feed-forward layer's hidden part. */
  intermediateSize: number;
  layerCount: number;
  headCount: number;
  kvHeadCount: number;
  /** A multiple of 16, at most 256. */
  headSize: number;
  /** `layer` norms have a bias. */
  norm: "rms" | "layer";
  normEpsilon: number;
  activation: "silu" | "gelu-tanh";
  /** Whether the feed-forward layer is activation(gate) * up, rather than activation(up). */
  gated: boolean;
  /** An RMS norm over each query and key head, before rope. */
  qkNorm: boolean;
  qkvBias: boolean;
  attentionOutBias: boolean;
  mlpBias: boolean;
  /** The output head is the token embedding. */
  tiedHead: boolean;
  positions:
    | { kind: "learned"; count: number }
    /** `headSize / 2` radians a position; `scale` multiplies both cosine and sine. */
    | { kind: "rope"; frequencies: number[]; scale: number; dynamic?: DynamicRope };
  /** For each layer, how many keys a query sees, itself included; null for all. */
  windows: (number | null)[];
  experts?: Experts;
  packing?: Packing;
}

/**
 * The decoder's weights. Matrices are [outputs, inputs], and a vector is one column.
 * `qkv` is all query heads, then keys, then values; `up` is the gate's rows (if gated), then up's.
 * In a layer with experts, `up` and `down` are theirs, one below another.
 */
export type WeightName =
  | "embedding"
  | "positionEmbedding"
  | "finalNorm"
  | "finalNormBias"
  | "head"
  | "attentionNorm"
  | "attentionNormBias"
  | "qkv"
  | "qkvBias"
  | "queryNorm"
  | "keyNorm"
  | "attentionOut"
  | "attentionOutBias"
  | "mlpNorm"
  | "mlpNormBias"
  | "up"
  | "upBias"
  | "down"
  | "downBias"
  | "router";

/** Consecutive rows of a tensor, and the row of the weight where they start. */
export interface Run {
  firstRow: number;
  rows: number;
}

export interface WeightRows extends Run {
  weight: WeightName;
  /** 0 for weights outside the layers. */
  layer: number;
  /** All of the weight's columns; 1 for a vector. */
  columns: number;
}

/** A run of bytes in a checkpoint, checked against the file's length, and the rows of a weight that it fills. */
export interface WeightPiece extends WeightRows {
  /** The checkpoint's name for the tensor, for messages. */
  tensor: string;
  file: string;
  byteOffset: number;
  format: FloatFormat;
  /** Stored as [columns, rows], as GPT-2's Conv1D is. */
  transposed: boolean;
}

/** The checked tensors of a 4-bit matrix, and the rows of a weight that its outputs fill. */
export interface PackedPiece extends Omit<WeightRows, keyof Run> {
  runs: Run[];
  groupSize: number;
  codes: StoredTensor;
  zeros: StoredTensor;
  scales: StoredTensor & { format: FloatFormat };
  groups: StoredTensor | undefined;
}

/** `format` is the width that matrices of floats keep in memory. */
export type Weights =
  | { kind: "dummy"; format: FloatFormat }
  | { kind: "checkpoint"; format: FloatFormat; pieces: WeightPiece[]; packed: PackedPiece[] };

/** A model whose small files are on disk and checked. Its weights may still be on the hub. */
export interface Model {
  /** As the user named it. */
  name: string;
  architecture: string;
  spec: DecoderSpec;
  /** The most positions that the model supports, without dynamic rope. */
  maxPositions: number;
  /** From `config.json` and `generation_config.json`. The tokenizer may name one more. */
  eosTokenIds: number[];
  /** `generation_config.json`, if there is one. */
  generationConfig: Config | undefined;
  /** The folder with the tokenizer's files; only dummy weights can go without. */
  tokenizerFolder: string | undefined;
  /** Whether `fetchWeights` has nothing to download. */
  weightsAtHand: boolean;
  /** Downloads the weights if needed, and checks every tensor's name, shape and extent. */
  fetchWeights(): Promise<Weights>;
}
