import type { ProgressListener } from "../../progress.ts";
import type { Executor } from "../executor.ts";
import type { DecoderSpec, Weights } from "../models/types.ts";
import { type Storage, storageOf } from "../storage.ts";
import { type Abi, ACTIVATIONS, FORMATS, freeMemory, loadAbi, NONE, NORMS } from "./abi.ts";
import { cacheFormat } from "./footprint.ts";
import { loadWeights } from "./load-weights.ts";
import { decodeSamples, type ResultLayout, resultCount, StepEncoder } from "./step-codec.ts";
import { Words } from "./words.ts";

/** What a GPU sizes its workspace by. It refuses a step beyond them. */
export interface GpuLimits {
  maxStepTokens: number;
  maxSequences: number;
  maxPositions: number;
  /** Whether decode steps are replayed as CUDA graphs. */
  graphs: boolean;
}

/** The CPU's workspace grows as needed. */
const UNUSED_LIMITS: GpuLimits = { maxStepTokens: 1, maxSequences: 1, maxPositions: 1, graphs: false };

export interface NativeExecutorOptions {
  /** The path that `ensureLibrary` gives. */
  library: string;
  spec: DecoderSpec;
  weights: Weights;
  /** Default: one rank, and nothing narrower than the checkpoint has it. */
  storage?: Storage;
  threads: number;
  blockSize: number;
  /** A function is given the GPU's free bytes, once the weights are loaded. */
  blockCount: number | ((freeBytes: number) => number);
  /** With a CUDA library, for which `weights.format` must be 16 bits wide. */
  gpu?: GpuLimits | undefined;
  /** Its first element goes up after each layer, for a watchdog on another thread. */
  heartbeat?: Int32Array | undefined;
  onProgress?: ProgressListener | undefined;
}

function encodeShape(spec: DecoderSpec): Int32Array {
  const { positions, experts } = spec;
  return new Words()
    .int(spec.vocabSize)
    .int(spec.hiddenSize)
    .int(spec.intermediateSize)
    .int(spec.layerCount)
    .int(spec.headCount)
    .int(spec.kvHeadCount)
    .int(spec.headSize)
    .int(NORMS.indexOf(spec.norm))
    .float(spec.normEpsilon)
    .int(ACTIVATIONS.indexOf(spec.activation))
    .int(spec.gated)
    .int(spec.qkNorm)
    .int(spec.qkvBias)
    .int(spec.attentionOutBias)
    .int(spec.mlpBias)
    .int(spec.tiedHead)
    .int(positions.kind === "learned" ? positions.count : 0)
    .float(positions.kind === "rope" ? positions.scale : 1)
    .int(experts?.count ?? 0)
    .int(experts?.perToken ?? 0)
    .int(experts?.size ?? 0)
    .int(experts?.renormalize ?? false).array;
}

function createEngine(
  abi: Abi,
  { spec, weights, threads, blockSize, gpu }: NativeExecutorOptions,
  storage: Storage,
): bigint {
  const { ranks, layerBits, tableBits, cacheBits, packedGroup } = storage;
  const formats = [weights.format, cacheFormat(weights.format, gpu !== undefined)].map((format) =>
    FORMATS.indexOf(format),
  );
  const { maxStepTokens, maxSequences, maxPositions, graphs } = gpu ?? UNUSED_LIMITS;
  const frequencies = spec.positions.kind === "rope" ? spec.positions.frequencies : [];
  const engine: [bigint] = [0n];
  abi.create(
    encodeShape(spec),
    Float32Array.from({ length: spec.headSize / 2 }, (_, index) => frequencies[index] ?? 0),
    Int32Array.from({ length: spec.layerCount }, (_, layer) => spec.windows[layer] ?? NONE),
    Int32Array.from({ length: spec.layerCount }, (_, layer) => Number(spec.experts?.layers[layer] ?? false)),
    Int32Array.of(
      threads,
      ...formats,
      blockSize,
      maxStepTokens,
      maxSequences,
      maxPositions,
      Number(graphs),
      ranks,
      layerBits,
      tableBits,
      cacheBits,
      packedGroup,
    ),
    engine,
  );
  return engine[0];
}

/** Loads a model into the native library. Every call blocks, so it belongs on a worker thread. */
export function createNativeExecutor(
  options: NativeExecutorOptions,
): Executor & { kernels: string; blockCount: number } {
  const abi = loadAbi(options.library);
  const storage = options.storage ?? storageOf(options.spec, {}, options.gpu !== undefined);
  let engine = createEngine(abi, options, storage);
  let { blockCount } = options;
  try {
    loadWeights(abi, engine, options);
    if (typeof blockCount === "function") blockCount = blockCount(freeMemory(abi, storage.ranks));
    abi.allocateCache(engine, blockCount);
  } catch (error) {
    abi.destroy(engine);
    throw error;
  }
  const encoder = new StepEncoder(options.blockSize, options.spec);
  const uncollected: ResultLayout[] = [];
  const stepMs = new Float64Array(1);
  let busyMs = 0;
  return {
    kernels: abi.kernels(),
    blockCount,
    get busyMs() {
      return busyMs;
    },
    submit(batch) {
      const { step, layout } = encoder.encode(batch);
      abi.submit(engine, step, options.heartbeat ?? null);
      uncollected.push(layout);
    },
    collect() {
      const layout = uncollected.shift() ?? [];
      const count = resultCount(layout);
      const results = new Int32Array(2 * count);
      abi.collect(engine, results, count, stepMs);
      busyMs += stepMs[0] as number;
      return decodeSamples(results, layout);
    },
    close() {
      abi.destroy(engine);
      engine = 0n; // the library refuses a null engine, where a freed one would crash
    },
  };
}
