// The format that each weight has in memory, its size there, and its name in reports.
import { findLmHead, isVector, listWeights, type Weight } from "./graph.ts";
import {
  CODE_BITS,
  type CodeFormat,
  findPackedFormat,
  nameScheme,
  type PackedFormat,
  suitsFp8Gemm,
} from "./quantization.ts";
import { countInSpans, listSlices, type Sharding, sliceAxis, sliceRows } from "./sharding.ts";
import { type Checkpoint, type FloatFormat, FORMAT_BYTES } from "./types.ts";

export type Format = FloatFormat | CodeFormat;

export interface WeightFormats {
  /** In the order of `listWeights`. */
  weightFormats: Map<Weight, Format>;
  /** The weights that stay as the checkpoint quantized them. */
  packedFormats: Map<Weight, PackedFormat>;
  /** For reports, as in `fp8 and bf16`. */
  weightSummary: string;
}

interface FormatRequest {
  sharding: Sharding;
  onGpu: boolean;
  /** The format of most float weights, and whether all must have it. */
  dtype: FloatFormat;
  forced: boolean;
  quantize: "int8" | undefined;
  quantizesCache: boolean;
  fp8Gemms: boolean;
}

/** What cuBLASLt asks of an FP8 GEMM's outputs. */
const FP8_OUTPUT_MULTIPLE = 16;

export const isFloat = (format: Format): format is FloatFormat => format in FORMAT_BYTES;

const countMatrices = (count: number) => `${count} ${count === 1 ? "matrix" : "matrices"}`;

function fitsFp8Gemm(weight: Weight, sharding: Sharding): boolean {
  const outputs = Array.from({ length: sharding.ranks }, (_, rank) => countInSpans(sliceRows(weight, sharding, rank)));
  return !weight.experts && outputs.every((count) => count % FP8_OUTPUT_MULTIPLE === 0);
}

function summarize(
  { graph, quantization }: Checkpoint,
  formats: Omit<WeightFormats, "weightSummary">,
  request: FormatRequest,
) {
  const { weightFormats, packedFormats } = formats;
  const hasOwnInt8 = [...weightFormats].some(([weight, format]) => format === "int8" && !packedFormats.has(weight));
  const listSchemes = (weights: Weight[]) =>
    weights.flatMap((weight) => quantization?.schemes.get(weight) ?? []).flatMap((part) => part ?? []);
  const kept = [...packedFormats.keys()];
  const names = new Set([...listSchemes(kept).map(nameScheme), hasOwnInt8 ? "int8" : request.dtype]);
  const others = kept.filter((weight) => !packedFormats.get(weight)?.fp8Inputs);
  const inFp8 = kept.length - others.length;
  // The CPU rounds the inputs of an FP8 matrix to 16 bits, and those of other quantized ones to 8.
  const runsWider = listSchemes(others).some(
    ({ format, activationBits = 16 }) => activationBits < (request.onGpu || format === "fp8" ? 16 : 8),
  );
  const head = findLmHead(graph);
  const widened = [...(quantization?.schemes.keys() ?? [])].filter((weight) => !packedFormats.has(weight));
  const widenedLayers = widened.filter((weight) => weight !== head).length;
  const wider = [
    ...(runsWider ? [inFp8 > 0 ? "other activations" : "activations"] : []),
    ...(quantization?.quantizesCache && !request.quantizesCache ? ["KV cache"] : []),
    ...(widenedLayers < widened.length ? ["LM head"] : []),
    ...(widenedLayers > 0 ? [countMatrices(widenedLayers)] : []),
  ];
  // The first use of Intl takes 20 ms, which one name does not need.
  const list = (items: string[]) => (items.length === 1 ? items[0] : new Intl.ListFormat("en-GB").format(items));
  const notes = [
    ...(inFp8 > 0 ? [`fp8 activations${others.length > 0 ? ` for ${countMatrices(inFp8)}` : ""}`] : []),
    ...(wider.length > 0 ? [`${list(wider)} wider than the checkpoint's`] : []),
  ];
  return `${list([...names])}${notes.length > 0 ? `, with ${notes.join(", and ")}` : ""}`;
}

/** A quantized weight that no kernel takes as it is, such as a router or an embedding, is widened as it loads. */
export function chooseWeightFormats(checkpoint: Checkpoint, request: FormatRequest): WeightFormats {
  const { graph, quantization, otherFormats } = checkpoint;
  const { sharding, onGpu, dtype, forced, quantize, fp8Gemms } = request;
  const ownHead = graph.tiedHead || onGpu ? undefined : findLmHead(graph);
  const packedFormats = new Map<Weight, PackedFormat>();
  for (const [weight, schemes] of quantization?.schemes ?? []) {
    if (weight.role !== "linear" && weight !== ownHead) continue;
    const packed = findPackedFormat(schemes, listSlices(weight.columns, sharding));
    const fp8Inputs = fp8Gemms && schemes.every(suitsFp8Gemm) && fitsFp8Gemm(weight, sharding);
    if (packed) packedFormats.set(weight, { ...packed, ...(fp8Inputs && { fp8Inputs }) });
  }
  const chooseFormat = (weight: Weight): Format => {
    if (isVector(weight)) return "f32";
    const canQuantize = weight.role === "linear" || (weight.role === "vocab" && !onGpu);
    // A plain matrix is widened as it is read, so f32 would only double its size.
    const staysNarrow = weight.role === "plain" && dtype === "f32" && !quantization?.schemes.has(weight);
    const float = forced && !staysNarrow ? dtype : (otherFormats?.get(weight) ?? checkpoint.format);
    return packedFormats.get(weight)?.format ?? (quantize && canQuantize ? quantize : float);
  };
  const weightFormats = new Map(listWeights(graph).map((weight) => [weight, chooseFormat(weight)]));
  return {
    weightFormats,
    packedFormats,
    weightSummary: summarize(checkpoint, { weightFormats, packedFormats }, request),
  };
}

/** A quantized row has an f32 scale. Each of its groups has a byte if it is FP4, or else an f16 and any zero point. */
export function countRowBytes(
  { weightFormats, packedFormats }: WeightFormats,
  weight: Weight,
  columns: number,
): number {
  const format = weightFormats.get(weight) as Format;
  if (isFloat(format)) return columns * FORMAT_BYTES[format];
  const { groupSize = 0, hasZeros = false } = packedFormats.get(weight) ?? {};
  // The CPU gives FP8 a scale for every 128 inputs at least.
  const groups = groupSize || format === "fp8" ? Math.ceil(columns / (groupSize || 128)) : 0;
  return (columns * CODE_BITS[format]) / 8 + 4 + groups * (format === "fp4" ? 1 : hasZeros ? 4 : 2);
}

/** In the rank that holds the most. */
export function countWeightBytes(layout: WeightFormats & Sharding, weights = [...layout.weightFormats.keys()]): number {
  const inRank = (rank: number) =>
    weights.reduce((sum, weight) => {
      const rows = countInSpans(sliceRows(weight, layout, rank)) * (weight.experts ?? 1);
      return sum + rows * countRowBytes(layout, weight, sliceAxis(weight.columns, layout, rank).count);
    }, 0);
  return Math.max(...Array.from({ length: layout.ranks }, (_, rank) => inRank(rank)));
}
