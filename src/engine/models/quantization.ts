// Quantized weights. In every format, a weight is the value of an 8-bit or 4-bit code, times its block's scale.
import { type Graph, listWeights, type Weight } from "./graph.ts";

export type CodeFormat = "int8" | "int4" | "fp8" | "fp4";

export const CODE_BITS: Record<CodeFormat, number> = { int8: 8, int4: 4, fp8: 8, fp4: 4 };

/** How a checkpoint stores one matrix. */
export interface Scheme {
  format: CodeFormat;
  /** As `lb_packing`. */
  packing: "awq" | "gptq" | "gptq_v2" | "row-major" | "pack-quantized";
  /** The inputs that share a scale; null for all of them. */
  groupSize: number | null;
  /** The outputs that share a scale. Default: 1. */
  blockRows?: number;
  hasZeros?: boolean;
  /** GPTQ's `desc_act`: the inputs of a group are not neighbors. */
  actOrder?: boolean;
  /** What the checkpoint means its inputs to be quantized to. */
  activationBits?: number | undefined;
}

export interface Quantization {
  /** The config's `quant_method`. */
  method: string;
  /** All that the config declares. */
  declared: Scheme[];
  /**
   * For a weight with any quantized tensor, how its tensors are stored, with undefined for floats. This follows from the
   * config, until the checkpoint itself has been read.
   */
  schemes: Map<Weight, (Scheme | undefined)[]>;
  /** Whether the checkpoint means its KV cache to be quantized. */
  quantizesCache?: boolean;
}

/** A quantized matrix in memory. */
export interface PackedFormat {
  format: CodeFormat;
  /** The inputs that share a scale; 0 for all of them. */
  groupSize: number;
  hasZeros: boolean;
  /** Whether its inputs are rounded to FP8 too, for a GPU's FP8 tensor cores. */
  fp8Inputs?: boolean;
}

/** The group sizes that kernels support. A checkpoint's larger group is kept as several of these. */
export const KERNEL_GROUP_SIZES = [128, 64, 32];

export const MXFP4: Scheme = { format: "fp4", packing: "row-major", groupSize: 32 };
export const NVFP4: Scheme = { format: "fp4", packing: "row-major", groupSize: 16 };
export const FP8_BLOCKS: Scheme = { format: "fp8", packing: "row-major", groupSize: 128, blockRows: 128 };

/** AWQ and GPTQ store a matrix as [inputs, outputs]. */
export const isByInput = ({ packing }: Scheme): boolean => packing !== "row-major" && packing !== "pack-quantized";

/** FP8 weights with no groups, whose inputs the checkpoint means to be FP8 too. */
export const suitsFp8Gemm = (scheme: Scheme | undefined): boolean =>
  scheme?.format === "fp8" && scheme.groupSize === null && scheme.activationBits === 8;

/** Its usual name, such as `awq int4` or `nvfp4`. */
export function nameScheme(scheme: Scheme): string {
  const { format, packing, groupSize } = scheme;
  if (format === "fp4") return groupSize === MXFP4.groupSize ? "mxfp4" : "nvfp4";
  return isByInput(scheme) ? `${packing.replace("_v2", "")} ${format}` : format;
}

/**
 * How a weight stays quantized, when the ranks hold these slices of its inputs. Undefined if it cannot: its tensors
 * differ in format, or the slices cut through its groups.
 */
export function findPackedFormat(
  schemes: (Scheme | undefined)[],
  slices: { first: number; count: number }[],
): PackedFormat | undefined {
  const [first] = schemes;
  if (!first || schemes.some((each) => each?.format !== first.format || !each.hasZeros !== !first.hasZeros)) return;
  const { format, hasZeros = false } = first;
  const stored = schemes.map((scheme) => scheme?.groupSize ?? 0);
  const hasBytes = CODE_BITS[format] === 8;
  if (hasBytes && stored.every((size) => size === 0)) return { format, groupSize: 0, hasZeros };
  const fits = (size: number) =>
    stored.every((own) => (format === "fp4" ? own === size : own % size === 0)) &&
    slices.every(({ first, count }) => first % size === 0 && (hasBytes || count % Math.max(size, 32) === 0));
  const groupSize = [...KERNEL_GROUP_SIZES, ...(format === "fp4" ? [16] : [])].find(fits);
  return groupSize ? { format, groupSize, hasZeros } : undefined;
}

export const listLinears = (graph: Graph): Weight[] => listWeights(graph).filter(({ role }) => role === "linear");

type AssumedFormat = "awq" | "gptq" | "fp8" | "mxfp4" | "nvfp4";

/** What a release of this graph in that format would be; undefined if its sizes allow none. */
export function assumeQuantization(graph: Graph, method: AssumedFormat): Quantization | undefined {
  const linears = listLinears(graph);
  const groupSize = KERNEL_GROUP_SIZES.find((size) => linears.every(({ columns }) => columns.size % size === 0));
  if (!groupSize && method !== "fp8") return undefined;
  const scheme: Scheme =
    method === "awq" || method === "gptq"
      ? { format: "int4", packing: method, groupSize: groupSize ?? null, hasZeros: true }
      : { fp8: FP8_BLOCKS, mxfp4: MXFP4, nvfp4: NVFP4 }[method];
  return { method, declared: [scheme], schemes: new Map(linears.map((weight) => [weight, [scheme]])) };
}
