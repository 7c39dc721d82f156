import { isLayerMatrix, planTensors } from "../models/tensor-plan.ts";
import { type DecoderSpec, type FloatFormat, FORMAT_BYTES, type WeightRows } from "../models/types.ts";
import { type Storage, storageOf, widestRank } from "../storage.ts";
import type { GpuLimits } from "./executor.ts";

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
    experts: { router: "", list: "", gate: "", up: "", down: "" },
    transposed: false,
    ignored: /^$/,
    ...(spec.gated && { gate: "" }),
    ...(spec.qkNorm && { queryNorm: "", keyNorm: "" }),
  };
  return planTensors(spec, unnamed).flatMap(({ weight, layer, columns, runs }) =>
    runs.map((run) => ({ weight, layer, columns, ...run })),
  );
}

export const parameterCount = (spec: DecoderSpec) =>
  weightRows(spec).reduce((sum, { rows, columns }) => sum + rows * columns, 0);

/** A float, or an f16 scale and an f16 zero. */
const SCALE_BYTES = 4;

function rowBytes({ weight, columns }: WeightRows, format: FloatFormat, storage: Storage): number {
  if (columns === 1) return FORMAT_BYTES.f32;
  const isTable = weight === "embedding" || weight === "head";
  const bits = isLayerMatrix(weight) ? storage.layerBits : isTable ? storage.tableBits : 0;
  if (bits === 0) return columns * FORMAT_BYTES[format];
  return (columns * bits) / 8 + SCALE_BYTES * (bits === 4 ? columns / storage.packedGroup : 1);
}

/** In the rank that holds the most. Matrices of floats keep `format`; vectors are widened to f32. */
export function weightBytes(spec: DecoderSpec, format: FloatFormat, storage = storageOf(spec, {}, false)): number {
  return weightRows(widestRank(spec, storage)).reduce(
    (sum, part) => sum + part.rows * rowBytes(part, format, storage),
    0,
  );
}

/** The cache is as wide as the weights. On the CPU it is f16 rather than bf16, which keeps three more bits of each key. */
export function cacheFormat(weightFormat: FloatFormat, onGpu: boolean): FloatFormat {
  return onGpu || weightFormat === "f32" ? weightFormat : "f16";
}

/** In one rank. */
export function blockBytes(
  spec: DecoderSpec,
  weightFormat: FloatFormat,
  blockSize: number,
  storage = storageOf(spec, {}, false),
): number {
  const { layerCount, kvHeadCount, headSize } = widestRank(spec, storage);
  const headBytes = storage.cacheBits
    ? (headSize * storage.cacheBits) / 8 + SCALE_BYTES
    : headSize * FORMAT_BYTES[weightFormat];
  return 2 * layerCount * kvHeadCount * headBytes * blockSize;
}

/** As users are told of them. */
export function formatNames(spec: DecoderSpec, format: FloatFormat, storage: Storage, onGpu: boolean) {
  const floats = storage.tableBits || storage.layerBits === 8 ? "int8" : format;
  return {
    weightFormat: spec.packing ? `${spec.packing.layout} int4 and ${floats}` : floats,
    cacheFormat: storage.cacheBits ? `int${storage.cacheBits}` : cacheFormat(format, onGpu),
  };
}

const SAMPLED_ROWS = 256;
const CUBLAS_WORKSPACE_BYTES = 32 * 2 ** 20;

/** About what each GPU allocates beside its weights: a step's activations, the sampler's rows, and cuBLASLt's room. */
export function gpuWorkspaceBytes(spec: DecoderSpec, limits: GpuLimits, storage: Storage): number {
  const { hiddenSize, intermediateSize, headCount, kvHeadCount, headSize, experts } = widestRank(spec, storage);
  const dense = experts?.layers.every(Boolean) ? 0 : (storage.layerBits === 4 ? 4 : 3) * intermediateSize;
  const routed = experts ? experts.perToken * (experts.size + Math.max(2 * experts.size, hiddenSize)) : 0;
  const rowValues = 5 * hiddenSize + 2 * (headCount + kvHeadCount) * headSize + dense + routed;
  const logitBytes = (storage.ranks > 1 ? 16 : 12) * spec.vocabSize * Math.min(SAMPLED_ROWS, limits.maxSequences);
  return 2 * rowValues * limits.maxStepTokens + logitBytes + CUBLAS_WORKSPACE_BYTES;
}
