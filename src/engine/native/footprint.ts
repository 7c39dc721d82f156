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

/** The cache is as wide as the weights. Of the 16-bit formats, f16 keeps three more bits of each key than bf16. */
export function cacheFormat(weightFormat: FloatFormat): FloatFormat {
  return weightFormat === "f32" ? "f32" : "f16";
}

export function blockBytes(spec: DecoderSpec, weightFormat: FloatFormat, blockSize: number): number {
  return 2 * spec.layerCount * spec.kvHeadCount * spec.headSize * blockSize * FORMAT_BYTES[cacheFormat(weightFormat)];
}
