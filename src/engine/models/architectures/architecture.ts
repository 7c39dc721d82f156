import type { Config } from "../config.ts";
import type { DecoderSpec } from "../types.ts";

/** The last three are under `<list>.<number>.` */
export interface ExpertNames {
  router: string;
  list: string;
  gate: string;
  up: string;
  down: string;
}

/** Module names; `.weight` and `.bias` follow each. The spec decides which of them a checkpoint must have. */
export interface TensorNames {
  /** Comes before every name but the head's. A checkpoint saved from the bare decoder goes without. */
  prefix: string;
  embedding: string;
  positionEmbedding?: string;
  finalNorm: string;
  head: string;
  /** The names from here on are under `<layers>.<number>.` */
  layers: string;
  attentionNorm: string;
  /** `fused` is all queries, keys, values; `grouped` is each key-value head's queries, key and value in turn. */
  qkv: { query: string; key: string; value: string } | { fused: string } | { grouped: string };
  queryNorm?: string;
  keyNorm?: string;
  attentionOut: string;
  mlpNorm: string;
  gate?: string;
  up: string;
  down: string;
  experts?: ExpertNames;
  /** The layers' matrices are stored as [inputs, outputs]. */
  transposed: boolean;
  /** Buffers that old checkpoints carry, and that follow from the config. */
  ignored: RegExp;
}

export interface Shape {
  spec: DecoderSpec;
  maxPositions: number;
}

export interface Architecture {
  /** `model_type` in `config.json`. */
  modelType: string;
  /** The entry of `architectures` that generates text. */
  className: string;
  shape(config: Config): Shape;
  tensors: TensorNames;
}
