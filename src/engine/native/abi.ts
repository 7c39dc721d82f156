// Mirrors native/include/llmbench.h. A test has the C++ compiler check every struct and enum here against it.
import koffi from "koffi";
import { InputError } from "../../errors.ts";

export const ABI_VERSION = 8;
export const NONE = -1;

/** Each enum's members, in the order of their values. */
export const FORMATS = ["f32", "f16", "bf16", "int8", "int4", "fp8", "fp4", "e8m0", "int16"] as const;
export const ACTIVATIONS = ["identity", "silu", "gelu-tanh", "gelu-erf", "quick-gelu", "sigmoid"] as const;
export const SCORINGS = ["softmax", "sigmoid"] as const;
export const PROJECTIONS = ["qkv", "qk", "q"] as const;
export const PACKINGS = ["awq", "gptq", "gptq_v2", "row-major", "pack-quantized"] as const;
export const WEIGHT_KINDS = ["vector", "matrix", "gatedMatrix", "plainMatrix"] as const;
export const OP_KINDS = [
  "embed",
  "norm",
  "linear",
  "ropeAndCache",
  "attention",
  "moe",
  "allReduce",
  "selectSampledRows",
  "sample",
  "addEncoded",
  "add",
  "gate",
  "copy",
  "meanSquares",
  "latentQueries",
  "latentValues",
  "gatedDelta",
  "patches",
  "embedPatches",
  "encoderRope",
  "encoderAttention",
  "merge",
  "storeEncoded",
] as const;

const fieldsOfType =
  (type: string) =>
  (...names: string[]) =>
    Object.fromEntries(names.map((name) => [name, type]));
const [ints, floats, arrays] = [fieldsOfType("int32_t"), fieldsOfType("float"), fieldsOfType("const void *")];

const span = koffi.struct(ints("first", "count"));
const weight = koffi.struct({
  ...ints("kind", "format", "groupSize", "experts", "rows", "columns"),
  shardRows: koffi.pointer(span),
  shardRowCount: "int32_t",
  shardColumns: span,
  ...ints("hasZeros", "fp8Inputs"),
});
const buffer = koffi.struct(ints("width", "isResidual", "holdsPiece"));
const cacheGroup = koffi.struct(
  ints("layerCount", "headCount", "kvHeadCount", "headSize", "window", "format", "latentSize", "bidirectional"),
);
const stateShape = koffi.struct(
  ints("layerCount", "keyHeadCount", "valueHeadCount", "keySize", "valueSize", "convSize"),
);
const rope = koffi.struct({
  ...arrays("frequencies", "longFrequencies", "axes"),
  ...ints("pairCount"),
  ...floats("scale"),
  ...ints("pairDistance"),
});
const rgb = koffi.array("float", 3);
const inPlaceOp = koffi.struct(ints("buffer"));
const opParams = koffi.union({
  embed: koffi.struct({
    ...ints("out", "table", "positionTable"),
    ...floats("scale", "tokenScale"),
    ...ints("standInToken"),
  }),
  norm: koffi.struct({
    ...ints("out", "in", "delta", "weight", "bias"),
    ...floats("deltaScale", "epsilon", "weightOffset", "scale"),
    ...ints("groupSize"),
  }),
  linear: koffi.struct(ints("out", "in", "weight", "bias", "activation")),
  ropeAndCache: koffi.struct({
    ...ints("qkv", "cacheGroup", "layer", "rope", "queryNorm", "keyNorm"),
    ...floats("epsilon", "weightOffset"),
    ...ints("projections", "valueNorm", "meanSquares"),
    ...floats("queryGrowth"),
    ...ints("queryPeriod"),
  }),
  attention: koffi.struct({
    ...ints("out", "qkv", "cacheGroup", "layer"),
    scale: "double",
    ...floats("softcap"),
    ...ints("sinks"),
  }),
  moe: koffi.struct({
    ...ints("out", "in", "router", "gateUp", "down", "activation", "topK", "renormalize"),
    ...ints("routerIn", "routerBias", "choiceBias", "expertScales", "gateUpBias", "downBias"),
    ...ints("scoring", "groupCount", "topGroups", "groupRankedBy"),
    ...floats("scale", "swigluLimit", "swigluAlpha"),
  }),
  allReduce: inPlaceOp,
  selectSampledRows: inPlaceOp,
  sample: koffi.struct({ ...ints("in", "head"), ...floats("logitScale", "softcap") }),
  addEncoded: koffi.struct(ints("residual", "plane")),
  add: koffi.struct(ints("residual", "delta", "gain", "scale")),
  gate: koffi.struct(ints("buffer", "gate", "firstColumn", "activation")),
  copy: koffi.struct(ints("out", "in", "firstColumn", "min", "max")),
  meanSquares: koffi.struct(ints("out", "qkv", "cacheGroup")),
  latentQueries: koffi.struct(ints("out", "queries", "latent", "weight", "cacheGroup")),
  latentValues: koffi.struct(ints("out", "in", "weight", "cacheGroup")),
  gatedDelta: koffi.struct({
    ...ints("out", "qkvz", "ba", "layer", "conv", "aLog", "dtBias", "norm"),
    ...floats("epsilon"),
  }),
  patches: koffi.struct({ ...ints("out", "patchSize", "frames"), scale: rgb, shift: rgb, ...ints("channelsLast") }),
  embedPatches: koffi.struct(ints("out", "in", "classToken", "positionTable")),
  encoderRope: koffi.struct({
    ...ints("qkv", "headSize", "rope", "queryNorm", "keyNorm"),
    ...floats("epsilon"),
    ...ints("valueNorm"),
  }),
  encoderAttention: koffi.struct({ ...ints("out", "qkv", "headSize", "windowed"), scale: "double" }),
  merge: koffi.struct({ ...ints("out", "in", "pooledRows", "shift", "gain"), ...floats("scale") }),
  storeEncoded: koffi.struct(ints("in", "plane")),
} satisfies Record<(typeof OP_KINDS)[number], unknown>);
const op = koffi.struct({ kind: "int32_t", params: opParams });
const graph = koffi.struct({ ops: koffi.pointer(op), opCount: "int32_t" });
const model = koffi.struct({
  weights: koffi.pointer(weight),
  buffers: koffi.pointer(buffer),
  cacheGroups: koffi.pointer(cacheGroup),
  ropes: koffi.pointer(rope),
  ...ints("weightCount", "bufferCount", "cacheGroupCount", "ropeCount", "vocabSize"),
  decoder: graph,
  encoder: graph,
  ...ints("maxPieceRows"),
  state: stateShape,
});
const settings = koffi.struct({
  ...ints("ranks", "threads", "blockSize", "dtype"),
  ...ints("maxStepTokens", "maxSequences", "maxSamples", "maxPositions", "cudaGraphs", "encoderSlots"),
});
const slab = koffi.struct(ints("weight", "format", "firstRow", "rows", "columns", "transposed"));
const packed = koffi.struct({
  ...arrays("codes", "zeros", "scales", "groups"),
  ...ints("packing", "format", "groupSize", "blockRows", "outputs", "firstOutput", "outputStep"),
  ...floats("tensorScale"),
});
const piece = koffi.struct({
  ...arrays(
    "pixels",
    "patches",
    "positionIds",
    "positionWeights",
    "ropePositions",
    "windowEnds",
    "mergedRows",
    "slots",
  ),
  ...ints("width", "height", "rowCount", "positionsPerRow", "windowCount", "mergedRowCount", "slotCount"),
});
const encoderWork = koffi.struct({ piece: koffi.pointer(piece), ...ints("from", "to") });
const step = koffi.struct({
  ...arrays("chunks", "tokens", "positions", "ropeThetaScales", "encoderSlots", "blockTables"),
  ...arrays("embeddedRows", "embeddings", "samples", "biases", "histories", "bitmasks", "copies"),
  encoderWork: koffi.pointer(encoderWork),
  ...ints("chunkCount", "embeddedRowCount", "sampleCount", "bitmaskCount", "copyCount", "encoderWorkCount"),
  ...arrays("savedStates"),
});

/** Each is the header's `lb_` struct of that name. */
export const STRUCTS = {
  weight,
  buffer,
  cacheGroup,
  rope,
  op,
  graph,
  model,
  settings,
  slab,
  packed,
  piece,
  encoderWork,
  step,
};

/** A struct's fields by name. koffi throws if one is missing. */
export type Struct = Readonly<Record<string, unknown>>;

/** What a GPU sizes its workspace by. It refuses a step beyond them. */
export interface GpuLimits {
  maxStepTokens: number;
  maxSequences: number;
  maxSamples: number;
  maxPositions: number;
  cudaGraphs: boolean;
}

export type EngineHandle = bigint;

export class NativeError extends Error {}
export class BadArgument extends NativeError {}
export class OutOfMemory extends NativeError {}

/** By `lb_status`. */
const ERRORS = [undefined, BadArgument, OutOfMemory];

/** The calls throw where the C function returns a failure. */
export interface Abi {
  kernels(): string;
  freeMemory(ranks: number): number;
  selfCheck(dtype: number, headSize: number): void;
  create(settings: Struct, models: Struct[]): EngineHandle;
  readFile(engine: EngineHandle, descriptor: number, offset: number, data: Uint8Array, size: number): void;
  writeWeight(engine: EngineHandle, slab: Struct, data: Uint8Array): void;
  writePackedWeight(engine: EngineHandle, slab: Struct, packed: Struct): void;
  allocateCache(engine: EngineHandle, blockCount: number, stateSlots: number): void;
  submit(engine: EngineHandle, step: Struct, heartbeat: Int32Array | null): void;
  sample(engine: EngineHandle, bitmasks: Int32Array): void;
  collect(engine: EngineHandle, results: Int32Array, capacity: number, busyMs: Float64Array): void;
  destroy(engine: EngineHandle): void;
}

// Native code runs on koffi's own stack, whose size is fixed once a library is loaded.
koffi.config({ ...koffi.config(), sync_stack_size: 8 * 1024 * 1024 });

function checkVersion(library: ReturnType<typeof koffi.load>, path: string): void {
  const fix = "Rebuild it from this release's sources, or unset LLMBENCH_CUDA_LIBRARY.";
  let version: number;
  try {
    version = library.func("int32_t lb_abi_version()")();
  } catch {
    throw new InputError(`${path} has no ABI version, so it is not this release's engine library. ${fix}`);
  }
  if (version !== ABI_VERSION) {
    throw new InputError(`${path} has ABI version ${version}, and this release needs ${ABI_VERSION}. ${fix}`);
  }
}

export function loadAbi(path: string): Abi {
  const library = koffi.load(path);
  checkVersion(library, path);
  const lastError = library.func("const char *lb_last_error()");
  const bind = (name: string, ...types: Parameters<typeof koffi.pointer>[1][]) => {
    const call = library.func(name, "int32_t", types);
    return (...args: unknown[]): void => {
      const status = call(...args);
      if (status !== 0) throw new (ERRORS[status] ?? NativeError)(lastError());
    };
  };
  const { pointer } = koffi;
  const freeMemory = bind("lb_free_memory", "int32_t", "double *");
  const create = bind("lb_create", pointer(settings), pointer(model), koffi.out("void **"));
  return {
    kernels: library.func("const char *lb_kernels()"),
    freeMemory(ranks) {
      const bytes = new Float64Array(1);
      freeMemory(ranks, bytes);
      return bytes[0] as number;
    },
    selfCheck: bind("lb_self_check", "int32_t", "int32_t"),
    create(...args) {
      const engine: [EngineHandle] = [0n];
      create(...args, engine);
      return engine[0];
    },
    readFile: bind("lb_read_file", "void *", "int32_t", "int64_t", "void *", "int64_t"),
    writeWeight: bind("lb_write_weight", "void *", pointer(slab), "const void *"),
    writePackedWeight: bind("lb_write_packed_weight", "void *", pointer(slab), pointer(packed)),
    allocateCache: bind("lb_allocate_cache", "void *", "int32_t", "int32_t"),
    submit: bind("lb_submit", "void *", pointer(step), "void *"),
    sample: bind("lb_sample", "void *", "const void *"),
    collect: bind("lb_collect", "void *", "void *", "int32_t", "double *"),
    destroy: library.func("void lb_destroy(void *)"),
  };
}
