// Sizes the KV cache: the memory that the weights and the workspace leave, and the blocks that it holds.
import { InputError } from "../../errors.ts";
import { availableMemory } from "../../system-memory.ts";
import { type Axis, type Encoder, listOperands, type Op, sumSizes } from "../models/graph.ts";
import { assignBuffers, countBlockBytes, countWeightBytes, layOutModel, type ModelLayout } from "../models/layout.ts";
import type { ResolvedOptions } from "../models/overrides.ts";
import { countColumns } from "../models/sharding.ts";
import type { Checkpoint } from "../models/types.ts";
import type { GpuLimits } from "../native/abi.ts";
import { CudaProblem, TOO_LITTLE_MEMORY } from "../native/cuda/problem.ts";
import { optionName } from "../options.ts";
import { maxStepTokens } from "../scheduler/capacity.ts";
import type { SchedulerConfig } from "../scheduler/scheduler.ts";
import { estimateEncoderMemory } from "./encoder-memory.ts";

const DEFAULT_MAX_BATCH_SIZE = 256;
const DEFAULT_BLOCK_SIZE = 32;
const DEFAULT_CACHE_SHARE = 0.8;
const DEFAULT_IMAGE_MEMORY_MIB = 256;
/** The encoder cache holds at least this many tokens beside its largest piece, for images that come again. */
const MIN_SPARE_ENCODER_SLOTS = 4096;
/** The CPU's cache takes memory only as it fills, and shares it with other programs, so idle prefixes get a part. */
const CPU_PREFIX_CACHE = { share: 0.25, maxBytes: 4 * 2 ** 30, maxTokens: 2 ** 18 };
/** The threads' heaps and the CPU's workspace. */
const CPU_RUNTIME_BYTES = 250e6;
/** What a GPU takes after its cache is allocated: CUDA graphs, and kernels that load on first use. */
export const GPU_RESERVE_BYTES = 400e6;
const CUBLAS_WORKSPACE_BYTES = 32 * 2 ** 20;
/** A GPU makes logits for this many rows at a time. */
const LOGIT_ROWS = 256;

/** Here a block is `blockSize` tokens of all layers, as in `cacheBlocks`. The pool has one for each cache group. */
export interface CacheRequest {
  blockSize: number;
  blockBytes: number;
  maxBatchSize: number;
  sessionLen: number;
  prefixCacheTokens: number;
  cacheBlocks: number | undefined;
  cacheMaxEntryCount: number | undefined;
}

/** On a GPU the pool's size is an estimate, until `resizeGpuCache` knows what the weights really leave. */
export interface MemoryPlan {
  layout: ModelLayout;
  scheduling: SchedulerConfig;
  gpu?: { limits: GpuLimits; cache: CacheRequest } | undefined;
}

export function formatBytes(bytes: number): string {
  return bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** `cacheMaxEntryCount` is a share of `freeBytes`, and the cache never passes `maxBytes`. */
function countBlocks(cache: CacheRequest, freeBytes: number, maxBytes: number): number {
  const { blockBytes, blockSize, cacheBlocks } = cache;
  if (cacheBlocks !== undefined) {
    if (cacheBlocks * blockBytes <= maxBytes) return cacheBlocks;
    throw new InputError(
      `${optionName("cacheBlocks")} of ${cacheBlocks} needs ${formatBytes(cacheBlocks * blockBytes)}, and the weights ` +
        `leave ${formatBytes(maxBytes)}. Use ${Math.floor(maxBytes / blockBytes)} or fewer.`,
    );
  }

  const share = cache.cacheMaxEntryCount ?? DEFAULT_CACHE_SHARE;
  const affordable = Math.floor(Math.min(freeBytes * share, maxBytes) / blockBytes);
  if (affordable < 1) {
    throw new InputError(
      `${optionName("cacheMaxEntryCount")} of ${share} gives less than one cache block of ${formatBytes(blockBytes)}, ` +
        `out of the ${formatBytes(freeBytes)} that the weights leave. Raise it.`,
    );
  }
  const usable =
    cache.maxBatchSize * Math.ceil(cache.sessionLen / blockSize) + Math.floor(cache.prefixCacheTokens / blockSize);
  return Math.min(affordable, usable);
}

/** Refuses a model or a cache that memory cannot hold. */
export function countCpuBlocks(
  cache: CacheRequest,
  weightBytes: number,
  availableBytes: number,
  runtimeBytes = CPU_RUNTIME_BYTES,
): number {
  const freeBytes = availableBytes - weightBytes - runtimeBytes;
  if (freeBytes >= cache.blockBytes) return countBlocks(cache, freeBytes, freeBytes);
  throw new InputError(
    `The model does not fit in memory: it needs ${formatBytes(weightBytes)} for its weights, ` +
      `${formatBytes(runtimeBytes)} to run and room for a cache, and ${formatBytes(availableBytes)} is available. ` +
      `Use a smaller model, ${optionName("quantize")} or a 4-bit release, free some memory, or raise \`ulimit -v\` if it is set.`,
  );
}

export function gpuOutOfMemory(cause: string): CudaProblem {
  return new CudaProblem(
    TOO_LITTLE_MEMORY,
    `The model does not fit in the GPU's memory: ${cause}. Use a smaller or a quantized model, more GPUs with ` +
      `${optionName("tp")}, end what else \`nvidia-smi\` shows on ` +
      `the GPU, or shrink the workspace with a lower ${optionName("numTokensPerIter")}.`,
  );
}

/** `freeBytes` is what the weights and the workspace leave. */
export function countGpuBlocks(cache: CacheRequest, freeBytes: number, groups = 1): number {
  const maxBytes = freeBytes - GPU_RESERVE_BYTES;
  // Kernels index the pool's slots with 32-bit integers.
  const addressable = Math.floor((2 ** 31 - 1) / cache.blockSize / groups) * cache.blockBytes;
  if (maxBytes >= cache.blockBytes) return countBlocks(cache, freeBytes, Math.min(maxBytes, addressable));
  throw gpuOutOfMemory(
    `its weights and workspace leave ${formatBytes(freeBytes)}, and it needs ${formatBytes(GPU_RESERVE_BYTES)} and a cache`,
  );
}

/** Enough for the largest piece, and beside it all the placeholders of one step. */
function countEncoderSlots({ ops, maxRows }: Encoder, stepTokens: number): number {
  const merge = ops.find((op) => op.kind === "merge");
  const rowsPerToken = merge ? sumSizes(merge.out.axes) / sumSizes(merge.in.axes) : 1;
  return Math.ceil(maxRows / rowsPerToken) + Math.max(stepTokens, MIN_SPARE_ENCODER_SLOTS);
}

/** The scheduler's settings, but for the two sizes that depend on memory. */
function configureScheduler(
  { cacheGroups, checkpoint }: ModelLayout,
  options: ResolvedOptions,
  backend: "cpu" | "cuda",
) {
  const { encoder } = checkpoint.graph;
  const config = {
    backend,
    sessionLen: options.sessionLen,
    maxBatchSize: options.maxBatchSize ?? DEFAULT_MAX_BATCH_SIZE,
    numTokensPerIter: options.numTokensPerIter,
    maxPrefillIters: options.maxPrefillIters,
    blockSize: options.cacheBlockSeqLen ?? DEFAULT_BLOCK_SIZE,
    cacheGroups: cacheGroups.map(([layer]) => ({ window: layer?.window ?? null })),
    longRopeAfter: listOperands(checkpoint.graph.ops, "rope")[0]?.long?.after,
  };
  return {
    ...config,
    encoderSlots: encoder && countEncoderSlots(encoder, maxStepTokens(config)),
    imageMemoryBytes: encoder && (options.imageMemoryMib ?? DEFAULT_IMAGE_MEMORY_MIB) * 2 ** 20,
  };
}

/** What images take in each rank. On the CPU, decoded images share that memory with the encoder. */
export function planVisionMemory(layout: ModelLayout, options: ResolvedOptions, onGpu: boolean) {
  const config = configureScheduler(layout, options, onGpu ? "cuda" : "cpu");
  const { encoderSlots = 0, imageMemoryBytes = 0 } = config;
  const { workspaceBytes, cacheBytes } = estimateEncoderMemory(
    layout,
    encoderSlots,
    onGpu ? maxStepTokens(config) : undefined,
  );
  const imageBytes = onGpu ? 0 : imageMemoryBytes / layout.ranks;
  return { workspaceBytes, cacheBytes, imageBytes, totalBytes: workspaceBytes + cacheBytes + imageBytes };
}

/** What all ranks take beside their weights and the KV cache. */
export function estimateCpuRuntime(layout: ModelLayout, options: ResolvedOptions): number {
  return CPU_RUNTIME_BYTES + layout.ranks * planVisionMemory(layout, options, false).totalBytes;
}

/** Never less than one full context, so that the next turn of a chat can hit. */
export function choosePrefixCacheTokens(
  cache: Pick<CacheRequest, "blockSize" | "blockBytes" | "sessionLen">,
  freeBytes: number,
): number {
  const { share, maxBytes, maxTokens } = CPU_PREFIX_CACHE;
  const affordable = Math.floor(Math.min(share * freeBytes, maxBytes) / cache.blockBytes) * cache.blockSize;
  return Math.max(Math.min(affordable, maxTokens), cache.sessionLen);
}

/** Refuses what the machine's memory cannot hold. */
export function planCpuMemory(
  checkpoint: Checkpoint,
  options: ResolvedOptions,
  availableBytes = availableMemory(),
): MemoryPlan {
  const layout = layOutModel(checkpoint, options, false);
  const config = configureScheduler(layout, options, "cpu");
  const groups = layout.cacheGroups.length;
  const { cacheBlocks, cacheMaxEntryCount } = options;
  const weightBytes = layout.ranks * countWeightBytes(layout);
  const blockBytes = layout.ranks * groups * countBlockBytes(layout, config.blockSize);
  const runtimeBytes = estimateCpuRuntime(layout, options);
  const prefixCacheTokens =
    options.prefixCacheTokens ??
    choosePrefixCacheTokens({ ...config, blockBytes }, availableBytes - weightBytes - runtimeBytes);
  const cache = { ...config, blockBytes, prefixCacheTokens, cacheBlocks, cacheMaxEntryCount };
  const blockCount = groups * countCpuBlocks(cache, weightBytes, availableBytes, runtimeBytes);
  return { layout, scheduling: { ...config, blockCount, prefixCacheTokens } };
}

export function findGpuLimits(layout: ModelLayout, options: ResolvedOptions): GpuLimits {
  const config = configureScheduler(layout, options, "cuda");
  const stepTokens = maxStepTokens(config);
  return {
    maxStepTokens: stepTokens,
    maxSequences: Math.min(config.maxBatchSize, stepTokens),
    // Scoring a prompt samples every row.
    maxSamples: stepTokens,
    maxPositions: config.sessionLen,
    cudaGraphs: !options.eager,
  };
}

/** About what each GPU allocates beside its weights: activations, GEMM scratch, logits and cuBLASLt's workspace. */
export function estimateGpuWorkspace(layout: ModelLayout, { maxStepTokens, maxSamples }: GpuLimits): number {
  const { graph } = layout.checkpoint;
  const width = (axes: Axis[]) => countColumns(axes, layout);
  const gemmScratch = (op: Op) => (op.kind === "linear" && op.weight.gated ? width(op.weight.rows) : 0);
  const actOrderScratch = (op: Op) =>
    op.kind === "linear" && layout.weightFormats.get(op.weight) === "int4" ? width([op.weight.columns]) : 0;
  const moeScratch = (op: Op) =>
    op.kind === "moe" ? op.topK * (width([op.down.columns]) + Math.max(width(op.gateUp.rows), width(op.down.rows))) : 0;
  const largest = (scratch: (op: Op) => number) => graph.ops.reduce((most, op) => Math.max(most, scratch(op)), 0);
  const buffers = assignBuffers(graph).buffers.map(({ axes, isResidual }) => width(axes) * (isResidual ? 2 : 1));
  const scratch = largest(gemmScratch) + largest(actOrderScratch) + largest(moeScratch);
  const rowValues = buffers.reduce((sum, values) => sum + values, scratch);
  const logitBytes = (layout.ranks > 1 ? 16 : 12) * graph.vocabSize * Math.min(LOGIT_ROWS, maxSamples);
  const sampledRowBytes = 4 * graph.hiddenSize * maxSamples;
  return 2 * rowValues * maxStepTokens + sampledRowBytes + logitBytes + CUBLAS_WORKSPACE_BYTES;
}

/** Refuses what `availableBytes` on each GPU cannot hold. */
export function planGpuMemory(checkpoint: Checkpoint, options: ResolvedOptions, availableBytes: number): MemoryPlan {
  const layout = layOutModel(checkpoint, options, true);
  const config = configureScheduler(layout, options, "cuda");
  const groups = layout.cacheGroups.length;
  // A GPU's pool is allocated whole, so keeping idle blocks for prefix hits costs nothing.
  const { prefixCacheTokens = Number.POSITIVE_INFINITY, cacheBlocks, cacheMaxEntryCount } = options;
  const blockBytes = groups * countBlockBytes(layout, config.blockSize);
  const cache = { ...config, blockBytes, prefixCacheTokens, cacheBlocks, cacheMaxEntryCount };
  const limits = findGpuLimits(layout, options);
  const weightBytes = countWeightBytes(layout);
  const workspaceBytes = estimateGpuWorkspace(layout, limits) + planVisionMemory(layout, options, true).totalBytes;
  const freeBytes = availableBytes - weightBytes - workspaceBytes;
  if (freeBytes - GPU_RESERVE_BYTES < blockBytes) {
    throw gpuOutOfMemory(
      `it needs ${formatBytes(weightBytes)} for its weights, ${formatBytes(workspaceBytes + GPU_RESERVE_BYTES)} to run ` +
        `and room for a cache, and ${formatBytes(availableBytes)} is available`,
    );
  }
  const blockCount = groups * countGpuBlocks(cache, freeBytes, groups);
  return { layout, scheduling: { ...config, blockCount, prefixCacheTokens }, gpu: { limits, cache } };
}

/** The scheduler's settings, given what each GPU has free once the weights and the workspace are on it. */
export function resizeGpuCache(
  { layout, scheduling }: MemoryPlan,
  cache: CacheRequest,
  freeBytes: number,
): SchedulerConfig {
  const groups = layout.cacheGroups.length;
  const blocks = countGpuBlocks(cache, freeBytes, groups);
  const prefixCacheTokens = Math.min(cache.prefixCacheTokens, blocks * cache.blockSize);
  return { ...scheduling, blockCount: groups * blocks, prefixCacheTokens };
}
