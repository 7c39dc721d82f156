// Mirrors native/include/llmbench.h.
import koffi from "koffi";
import type { DecoderSpec, FloatFormat, Packing, WeightName } from "../models/types.ts";

export const NONE = -1;
export const FORMATS: readonly FloatFormat[] = ["f32", "f16", "bf16"];
export const NORMS: readonly DecoderSpec["norm"][] = ["rms", "layer"];
export const ACTIVATIONS: readonly DecoderSpec["activation"][] = ["silu", "gelu-tanh"];
export const PACKINGS: readonly Packing["layout"][] = ["awq", "gptq", "gptq_v2"];
export const WEIGHTS: readonly WeightName[] = [
  "embedding",
  "positionEmbedding",
  "finalNorm",
  "finalNormBias",
  "head",
  "attentionNorm",
  "attentionNormBias",
  "qkv",
  "qkvBias",
  "queryNorm",
  "keyNorm",
  "attentionOut",
  "attentionOutBias",
  "mlpNorm",
  "mlpNormBias",
  "up",
  "upBias",
  "down",
  "downBias",
  "router",
];

/** An `lb_step`. Each array holds 32-bit fields, integer or float. */
export interface NativeStep {
  chunks: Int32Array;
  tokens: Int32Array;
  ropeThetaScales: Int32Array;
  blocks: Int32Array;
  embedded: Int32Array;
  embeddings: Int32Array;
  orders: Int32Array;
  biases: Int32Array;
  histories: Int32Array;
  copies: Int32Array;
  chunkCount: number;
  embeddedCount: number;
  orderCount: number;
  copyCount: number;
}

/** An `lb_packed`. */
export interface NativePacked {
  codes: Uint8Array;
  zeros: Uint8Array;
  scales: Uint8Array;
  groups: Uint8Array | null;
  packing: number;
  groupSize: number;
  outputs: number;
  firstOutput: number;
}

type EngineHandle = bigint;

export class NativeError extends Error {}
export class BadArgument extends NativeError {}
export class OutOfMemory extends NativeError {}

/** By `lb_status`. */
const ERRORS = [undefined, BadArgument, OutOfMemory];

/** The calls throw where the C function returns a failure. `shape`, `settings` and `slab` are their structs' fields. */
export interface Abi {
  kernels(): string;
  freeMemory(ranks: number, bytes: Float64Array): void;
  selfCheck(format: number, headSize: number): void;
  create(
    shape: Int32Array,
    ropeFrequencies: Float32Array,
    windows: Int32Array,
    sparseLayers: Int32Array,
    settings: Int32Array,
    engine: [EngineHandle],
  ): void;
  writeWeight(engine: EngineHandle, slab: Int32Array, data: Uint8Array): void;
  writePackedWeight(engine: EngineHandle, slab: Int32Array, packed: NativePacked): void;
  allocateCache(engine: EngineHandle, blockCount: number): void;
  submit(engine: EngineHandle, step: NativeStep, heartbeat: Int32Array | null): void;
  collect(engine: EngineHandle, results: Int32Array, capacity: number, busyMs: Float64Array): void;
  destroy(engine: EngineHandle): void;
}

// Native code runs on koffi's own stack, whose size is fixed once a library is loaded.
koffi.config({ ...koffi.config(), sync_stack_size: 8 * 1024 * 1024 });

const stepType = koffi.struct({
  chunks: "const void *",
  tokens: "const void *",
  ropeThetaScales: "const void *",
  blocks: "const void *",
  embedded: "const void *",
  embeddings: "const void *",
  orders: "const void *",
  biases: "const void *",
  histories: "const void *",
  copies: "const void *",
  chunkCount: "int32_t",
  embeddedCount: "int32_t",
  orderCount: "int32_t",
  copyCount: "int32_t",
} satisfies Record<keyof NativeStep, string>);

const packedType = koffi.struct({
  codes: "const void *",
  zeros: "const void *",
  scales: "const void *",
  groups: "const void *",
  packing: "int32_t",
  groupSize: "int32_t",
  outputs: "int32_t",
  firstOutput: "int32_t",
} satisfies Record<keyof NativePacked, string>);

export function loadAbi(path: string): Abi {
  const library = koffi.load(path);
  const lastError = library.func("const char *lb_last_error()");
  const checked =
    (call: (...args: unknown[]) => number) =>
    (...args: unknown[]): void => {
      const status = call(...args);
      if (status !== 0) throw new (ERRORS[status] ?? NativeError)(lastError());
    };
  return {
    kernels: library.func("const char *lb_kernels()"),
    freeMemory: checked(library.func("int32_t lb_free_memory(int32_t, double *)")),
    selfCheck: checked(library.func("int32_t lb_self_check(int32_t, int32_t)")),
    create: checked(
      library.func(
        "int32_t lb_create(const void *, const void *, const void *, const void *, const void *, _Out_ void **)",
      ),
    ),
    writeWeight: checked(library.func("int32_t lb_write_weight(void *, const void *, const void *)")),
    writePackedWeight: checked(
      library.func("lb_write_packed_weight", "int32_t", ["void *", "const void *", koffi.pointer(packedType)]),
    ),
    allocateCache: checked(library.func("int32_t lb_allocate_cache(void *, int32_t)")),
    submit: checked(library.func("lb_submit", "int32_t", ["void *", koffi.pointer(stepType), "void *"])),
    collect: checked(library.func("int32_t lb_collect(void *, void *, int32_t, double *)")),
    destroy: library.func("void lb_destroy(void *)"),
  };
}

export function freeMemory(abi: Abi, ranks = 1): number {
  const bytes = new Float64Array(1);
  abi.freeMemory(ranks, bytes);
  return bytes[0] as number;
}
