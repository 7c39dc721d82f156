// How a model lies in memory: each weight's format, the cache groups, the activation buffers, and their sizes.
import { InputError } from "../../errors.ts";
import { DTYPE_FORMATS, optionName } from "../options.ts";
import type { PipelineOptions } from "../types.ts";
import { groupCacheLayers } from "./cache-groups.ts";
import { type Activation, type CacheLayer, countStateValues, type Graph, listOperands } from "./graph.ts";
import { checkRanks, type Sharding } from "./sharding.ts";
import { type Checkpoint, type FloatFormat, FORMAT_BYTES } from "./types.ts";
import { chooseWeightFormats, type Format, isFloat, type WeightFormats } from "./weight-formats.ts";

type CacheFormat = Format | "int16";

export interface ModelLayout extends Sharding, WeightFormats {
  checkpoint: Checkpoint;
  /** The format of most float weights. On a GPU, of all of them and of the activations. */
  dtype: FloatFormat;
  cacheFormat: CacheFormat;
  /** The layers of each cache group, which have one shape and one window. */
  cacheGroups: CacheLayer[][];
}

export type LayoutOptions = Pick<PipelineOptions, "tp" | "dtype" | "quantize" | "quantPolicy" | "sessionLen"> & {
  /** Whether the GPU may round activations to FP8, where the checkpoint means it to. */
  fp8Gemms?: boolean;
};

/** A quantized head in the cache has an f16 scale and an f16 zero. */
const SCALE_BYTES = 4;
/** An int16 head has a bf16 scale. */
const INT16_SCALE_BYTES = 2;

/** A GPU computes in 16 bits. Activations can overflow f16, so it takes that only for a model that is all f16. */
function chooseGpuDtype({ graph, format, otherFormats }: Checkpoint): FloatFormat {
  return format === "f16" && !otherFormats?.size && !graph.overflowsF16 ? "f16" : "bf16";
}

/**
 * x86 multiplies int16 at twice the rate of floats. MLA's latent is read both as a key and as a value, which int16 would
 * need in two layouts. Otherwise the CPU takes f16, which keeps three more bits of each key than bf16 does.
 */
function chooseCacheFormat(
  graph: Graph,
  dtype: FloatFormat,
  { quantPolicy }: LayoutOptions,
  onGpu: boolean,
): CacheFormat {
  if (quantPolicy) return `int${quantPolicy}`;
  if (onGpu || dtype === "f32") return dtype;
  return process.arch === "x64" && !hasLatentCache(graph) ? "int16" : "f16";
}

export const hasLatentCache = ({ ops }: Graph): boolean =>
  listOperands(ops, "cache-layer").some(({ latentSize }) => latentSize);

function listCacheLayers(graph: Graph, { quantPolicy }: LayoutOptions): CacheLayer[] {
  const layers = listOperands(graph.ops, "cache-layer");
  if (layers.length === 0)
    throw new InputError("A model needs at least one attention layer, and this config has none.");
  if (quantPolicy && hasLatentCache(graph)) {
    throw new InputError(`${optionName("quantPolicy")} cannot quantize the latent that MLA caches. Leave it out.`);
  }
  return layers;
}

/** Refuses a number of ranks that the model cannot be split among. */
export function layOutModel(checkpoint: Checkpoint, options: LayoutOptions = {}, onGpu = false): ModelLayout {
  const { graph } = checkpoint;
  const forced = DTYPE_FORMATS[options.dtype ?? "auto"] ?? (onGpu ? chooseGpuDtype(checkpoint) : undefined);
  const dtype = forced ?? checkpoint.format;
  const cacheFormat = chooseCacheFormat(graph, dtype, options, onGpu);
  const sharding = checkRanks(checkpoint, options.tp ?? 1);
  const layers = listCacheLayers(graph, options);
  const inLayer = (layer: CacheLayer) => countLayerBytes(layer, cacheFormat, sharding.ranks);
  return {
    ...sharding,
    checkpoint,
    dtype,
    ...chooseWeightFormats(checkpoint, {
      sharding,
      onGpu,
      dtype,
      forced: Boolean(forced),
      quantize: options.quantize,
      quantizesCache: Boolean(options.quantPolicy),
      fp8Gemms: onGpu && Boolean(options.fp8Gemms),
    }),
    cacheFormat,
    cacheGroups: groupCacheLayers(layers, inLayer, options.sessionLen ?? Number.MAX_SAFE_INTEGER),
  };
}

function countHeadBytes(format: CacheFormat, size: number): number {
  if (format === "int16") return 2 * size + INT16_SCALE_BYTES;
  return isFloat(format) ? size * FORMAT_BYTES[format] : (format === "int8" ? size : size / 2) + SCALE_BYTES;
}

export const countRankKvHeads = ({ kvHeads }: CacheLayer, ranks: number): number => Math.ceil(kvHeads / ranks);

/** One token's key and value in one rank. MLA caches just a latent, which every rank holds whole. */
function countLayerBytes(layer: CacheLayer, format: CacheFormat, ranks: number): number {
  return (layer.latentSize ? 1 : 2) * countRankKvHeads(layer, ranks) * countHeadBytes(format, layer.headSize);
}

/** One slot of recurrent state, in one rank. 0 for a model that has none. */
export function countStateBytes({ checkpoint: { graph }, ranks }: ModelLayout): number {
  const values = listOperands(graph.ops, "state-layer").reduce((sum, layer) => sum + countStateValues(layer), 0);
  return (values * FORMAT_BYTES.f32) / ranks;
}

/** One block of the pool, in one rank. A token takes a slot in one block of each cache group. */
export function countBlockBytes({ cacheGroups, cacheFormat, ranks }: ModelLayout, blockSize: number): number {
  const inLayer = (layer: CacheLayer) => countLayerBytes(layer, cacheFormat, ranks);
  return blockSize * Math.max(...cacheGroups.map((layers) => layers.reduce((sum, layer) => sum + inLayer(layer), 0)));
}

/** Gives each activation a buffer. One is reused, for an activation of the same shape, after its last reader. */
export function assignBuffers({ ops }: Graph): { buffers: Activation[]; bufferIndex: Map<Activation, number> } {
  const used = ops.map((op) => listOperands([op], "activation"));
  const lastUse = new Map(used.flatMap((activations, at) => activations.map((activation) => [activation, at])));
  const buffers: Activation[] = [];
  const bufferIndex = new Map<Activation, number>();
  for (const [at, activations] of used.entries()) {
    for (const activation of activations.filter((each) => !bufferIndex.has(each))) {
      const shape = JSON.stringify(activation);
      const free = buffers.findIndex((old) => (lastUse.get(old) as number) < at && JSON.stringify(old) === shape);
      const index = free < 0 ? buffers.length : free;
      buffers[index] = activation;
      bufferIndex.set(activation, index);
    }
  }
  return { buffers, bufferIndex };
}

/** The formats as reports show them. */
export const describeFormats = ({ weightSummary, cacheFormat }: ModelLayout) => ({
  weightFormat: weightSummary,
  cacheFormat,
});
