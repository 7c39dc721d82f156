// Finds and checks the tensors that hold a quantized matrix, under the names that each library gives them.
import { isByInput, type Scheme } from "./quantization.ts";
import type { StoredTensor } from "./safetensors.ts";
import type { StoredTensors } from "./stored-tensors.ts";
import type { QuantizedTensors, ScaleFormat } from "./types.ts";

const FLOAT_SCALES = { F32: "f32", F16: "f16", BF16: "bf16" } as const;
const EXPONENT_SCALES = { U8: "e8m0", F8_E8M0: "e8m0" } as const;

/** Scales of activations and of the KV cache. Neither is quantized as the checkpoint would have it. */
export const UNUSED_SCALES =
  /[._]((input|output|activation|[qkv]|kv|prob)_(global_scale|scale|zero_point)|[kv]_proj\.[kv]_bias|weight_shape)$/;

/** A matrix's tensors are named by suffixes to `name`, which is what its one tensor of floats would be called. */
export interface MatrixRequest {
  name: string;
  outputs: number;
  inputs: number;
  /** If the tensors are stacks of experts. */
  experts?: number;
  /** Whether its codes, which are then bytes, and its scales are stored by inputs. */
  transposed?: boolean;
}

/** The tensor of codes that the scheme would have, if the checkpoint has it. */
function findCodes({ remaining }: StoredTensors, name: string, scheme: Scheme): StoredTensor | undefined {
  if (isByInput(scheme))
    return name.endsWith(".weight") ? remaining.get(name.replace(/weight$/, "qweight")) : undefined;
  const dtype =
    scheme.packing === "pack-quantized" ? "I32" : { fp8: "F8_E4M3", int8: "I8", fp4: "U8", int4: "" }[scheme.format];
  return ["", "_packed", "_blocks"].map((suffix) => remaining.get(name + suffix)).find((each) => each?.dtype === dtype);
}

/**
 * How the checkpoint stores a matrix; undefined for floats. The tensors decide, since lists of ignored modules are
 * often loose. The first of `schemes` that suits them is taken.
 */
export const findScheme = (tensors: StoredTensors, name: string, schemes: Scheme[]): Scheme | undefined =>
  schemes.find((scheme) => findCodes(tensors, name, scheme));

function takeScales(tensors: StoredTensors, name: string, shape: number[], formats: Record<string, ScaleFormat>) {
  // Libraries differ in the dimensions of 1 that they keep.
  const stored = tensors.remaining.get(name)?.shape ?? shape;
  const squeeze = (sizes: number[]) => sizes.filter((size) => size !== 1).join();
  const scales = tensors.take(name, Object.keys(formats), squeeze(stored) === squeeze(shape) ? stored : shape);
  return { ...scales, format: formats[scales.dtype] as ScaleFormat };
}

function takeByInput(
  tensors: StoredTensors,
  { name, outputs, inputs }: MatrixRequest,
  scheme: Scheme,
): QuantizedTensors {
  const module = name.replace(/\.weight$/, "");
  const [isAwq, groupSize] = [scheme.packing === "awq", scheme.groupSize ?? inputs];
  const hasGIdx = scheme.actOrder || (!isAwq && tensors.remaining.has(`${module}.g_idx`));
  return {
    scheme,
    codes: tensors.take(`${module}.qweight`, ["I32"], isAwq ? [inputs, outputs / 8] : [inputs / 8, outputs]),
    zeros: tensors.take(`${module}.qzeros`, ["I32"], [inputs / groupSize, outputs / 8]),
    scales: takeScales(tensors, `${module}.scales`, [inputs / groupSize, outputs], FLOAT_SCALES),
    gIdx: hasGIdx ? tensors.take(`${module}.g_idx`, ["I32"], [inputs]) : undefined,
  };
}

/** A config may not say whether there is one scale for the tensor or one for each output, but their number does. */
function inferBlockShape(
  scheme: Scheme,
  scales: StoredTensor | undefined,
  { outputs, experts = 1 }: MatrixRequest,
): Scheme {
  const isPerTensor = scales?.shape.reduce((product, size) => product * size, 1) === experts;
  return isPerTensor && scheme.format !== "fp4" ? { ...scheme, groupSize: null, blockRows: outputs } : scheme;
}

/** `declared` is what `findScheme` gave. */
export function takeQuantized(tensors: StoredTensors, matrix: MatrixRequest, declared: Scheme): QuantizedTensors {
  if (isByInput(declared)) return takeByInput(tensors, matrix, declared);
  const { name, outputs, inputs, experts } = matrix;
  const stack = experts ? [experts] : [];
  const shape = (...sizes: number[]) => [...stack, ...(matrix.transposed ? sizes.toReversed() : sizes)];
  const has = (suffix: string) => tensors.remaining.has(name + suffix);
  // Despite its name, a `scale_inv` multiplies.
  const scalesName = name + (["_scale_inv", "_scales"].find(has) ?? "_scale");
  const scheme = inferBlockShape(declared, tensors.remaining.get(scalesName), matrix);
  const { format, groupSize, blockRows = 1 } = scheme;
  const groups = Math.ceil(inputs / (groupSize ?? inputs));

  const found = findCodes(tensors, name, scheme) as StoredTensor;
  const codesPerValue = (found.dtype === "I32" ? 4 : 1) * (format === "int4" || format === "fp4" ? 2 : 1);
  const columns = has("_blocks") ? [groups, inputs / groups / 2] : [Math.ceil(inputs / codesPerValue)];
  const codes = tensors.take(found.name, [found.dtype], shape(outputs, ...columns));

  const isNvfp4 = format === "fp4" && groupSize === 16;
  const fp4Scales = isNvfp4 ? ({ F8_E4M3: "fp8" } as const) : EXPONENT_SCALES;
  const scaleFormats = format === "fp4" ? fp4Scales : { ...FLOAT_SCALES, ...EXPONENT_SCALES };
  const scales = takeScales(tensors, scalesName, shape(Math.ceil(outputs / blockRows), groups), scaleFormats);
  const divides = has("_global_scale");
  const tensorScale = isNvfp4
    ? { ...takeScales(tensors, name + (divides ? "_global_scale" : "_scale_2"), stack, { F32: "f32" }), divides }
    : undefined;

  const zerosName = `${name}_zero_point`;
  const zeros = scheme.hasZeros ? tensors.take(zerosName, ["I32"], shape(Math.ceil(outputs / 8), groups)) : undefined;
  const gIdx = scheme.actOrder ? tensors.take(`${name}_g_idx`, ["I32"], [inputs]) : undefined;
  return { scheme, codes, scales, tensorScale, zeros, gIdx };
}
