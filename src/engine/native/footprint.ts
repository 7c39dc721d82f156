import { planTensors } from "../models/tensor-plan.ts";
import { type DecoderSpec, type FloatFormat, FORMAT_BYTES, type WeightName } from "../models/types.ts";

export interface WeightRows {
  weight: WeightName;
  layer: number;
  firstRow: number;
  rows: number;
  columns: number;
}

/** Every row of every weight, with no checkpoint at hand. */
export function weightRows(spec: DecoderSpec): WeightRows[] {
  const unnamed = {
    prefix: "",
    layers: "",
    embedding: "",
    positionEmbedding: "",
    finalNorm: "",
    head: "",
    attentionNorm: "",
    qkv: { fused: "" },
    attentionOut: "",
    mlpNorm: "",
    up: "",
    down: "",
    transposed: false,
    ignored: /^$/,
    ...(spec.gated && { gate: "" }),
    ...(spec.qkNorm && { queryNorm: "", keyNorm: "" }),
  };
  return planTensors(spec, unnamed).flatMap(({ weight, layer, columns, runs }) =>
    runs.map((run) => ({ weight, layer, columns, ...run })),
  );
}

/** Matrices keep `format`; vectors are widened to f32. */
export function weightBytes(spec: DecoderSpec, format: FloatFormat): number {
  return weightRows(spec).reduce(
    (sum, { rows, columns }) => sum + rows * columns * FORMAT_BYTES[columns === 1 ? "f32" : format],
    0,
  );
}

/** The cache is as wide as the weights. On the CPU it is f16 rather than bf16, which keeps three more bits of each key. */
export function cacheFormat(weightFormat: FloatFormat, onGpu: boolean): FloatFormat {
  return onGpu || weightFormat === "f32" ? weightFormat : "f16";
}

export function blockBytes(spec: DecoderSpec, weightFormat: FloatFormat, blockSize: number): number {
  return 2 * spec.layerCount * spec.kvHeadCount * spec.headSize * blockSize * FORMAT_BYTES[weightFormat];
}

const SAMPLED_ROWS = 256;
const CUBLAS_WORKSPACE_BYTES = 32 * 2 ** 20;

/** About what a GPU allocates beside the weights: a step's activations, logits and token counts, and cuBLASLt's room. */
export function gpuWorkspaceBytes(spec: DecoderSpec, maxStepTokens: number): number {
  const { hiddenSize, intermediateSize, headCount, kvHeadCount, headSize, vocabSize } = spec;
  const rowValues = 10 * hiddenSize + 2 * (headCount + kvHeadCount) * headSize + 3 * intermediateSize;
  return 2 * rowValues * maxStepTokens + 8 * SAMPLED_ROWS * vocabSize + CUBLAS_WORKSPACE_BYTES;
}
