// Plans an engine's memory: its weights, its workspace, and the caches that take what those leave.
import { availableMemory } from "../../system-memory.ts";
import { type Activation, type Axis, type Encoder, listOperands, type Op, sumSizes } from "../models/graph.ts";
import { assignBuffers, countBlockBytes, countStateBytes, layOutModel, type ModelLayout } from "../models/layout.ts";
import type { ResolvedOptions } from "../models/overrides.ts";
import { countColumns } from "../models/sharding.ts";
import type { Checkpoint } from "../models/types.ts";
import { countWeightBytes, type Format, isFloat } from "../models/weight-formats.ts";
import type { GpuLimits } from "../native/abi.ts";
import { maxDraftTokens } from "../options.ts";
import { countSequenceBlocks, maxStepTokens } from "../scheduler/capacity.ts";
import type { SchedulerConfig } from "../scheduler/scheduler.ts";
import type { CacheLayoutConfig } from "./block-table.ts";
import { type DraftPlan, planDraftModel } from "./draft-memory.ts";
import { estimateEncoderMemory } from "./encoder-memory.ts";
import {
  type CacheRequest,
  countMinCacheBytes,
  formatBytes,
  GPU_RESERVE_BYTES,
  gpuOutOfMemory,
  type PoolSizes,
  sizeCpuPools,
  sizeGpuPools,
} from "./pool-sizes.ts";

const DEFAULT_MAX_BATCH_SIZE = 256;
const DEFAULT_BLOCK_SIZE = 32;
const DEFAULT_IMAGE_MEMORY_MIB = 256;
/** The encoder cache holds at least this many tokens beside its largest piece, for images that come again. */
const MIN_SPARE_ENCODER_SLOTS = 4096;
/** The CPU's cache takes memory only as it fills, and shares it with other programs, so idle prefixes get a part. */
const CPU_PREFIX_CACHE = { share: 0.25, maxBytes: 4 * 2 ** 30, maxTokens: 2 ** 18 };
/** Default bounds on the snapshots of recurrent state. One chat keeps about four, and a GPU's pool has room for more. */
const SNAPSHOTS = { min: 4, max: 1024 };
/** About how much of a long prompt the prefix cache keeps in each sliding-window layer, beside its last window. */
const CACHED_WINDOW_TOKENS = 8192;
/** The threads' heaps and the CPU's workspace. */
const CPU_RUNTIME_BYTES = 250e6;
/** What the CPU's GEMMs may keep beside the weights, as a share of them: see native/cpu/winograd.h. */
const CPU_WEIGHT_OVERHEAD = 0.011;
const CUBLAS_WORKSPACE_BYTES = 32 * 2 ** 20;
/** Beside its block tables, a GPU keeps room for the tokens that penalties look at. */
const MAX_SPARE_LIST_BYTES = 8 * 2 ** 20;
/** A GPU makes logits for this many rows at a time. */
const LOGIT_ROWS = 256;
/** From so many rows on, a GPU dequantizes a whole matrix into its workspace. */
const DEQUANTIZE_ROWS = 256;

/** On a GPU the pool's size is an estimate, until `resizeGpuCache` knows what the weights really leave. */
export interface MemoryPlan {
  layout: ModelLayout;
  scheduling: SchedulerConfig;
  gpu?: { limits: GpuLimits; cache: CacheRequest } | undefined;
  draft?: DraftPlan | undefined;
}

function countMaxPieceTokens({ ops, maxRows }: Encoder): number {
  const merge = ops.find((op) => op.kind === "merge");
  const rowsPerToken = merge ? merge.pooledRows || sumSizes(merge.out.axes) / sumSizes(merge.in.axes) : 1;
  return Math.ceil(maxRows / rowsPerToken);
}

/** The scheduler's settings, but for the sizes that depend on memory. */
export function configureScheduler(
  { cacheGroups, checkpoint }: ModelLayout,
  options: ResolvedOptions,
  backend: "cpu" | "cuda",
) {
  const { encoder } = checkpoint.graph;
  const pieceTokens = encoder && countMaxPieceTokens(encoder);
  const config = {
    backend,
    sessionLen: options.sessionLen,
    maxBatchSize: options.maxBatchSize ?? DEFAULT_MAX_BATCH_SIZE,
    numTokensPerIter: options.numTokensPerIter,
    maxPrefillIters: options.maxPrefillIters,
    blockSize: options.cacheBlockSeqLen ?? DEFAULT_BLOCK_SIZE,
    cacheGroups: cacheGroups.map(([layer]) => ({ window: layer?.window ?? null })),
    longRopeAfter: listOperands(checkpoint.graph.ops, "rope")[0]?.long?.after,
    maxImageSpan: cacheGroups.some(([layer]) => layer?.bidirectional) ? pieceTokens : undefined,
  };
  return {
    ...config,
    // Enough for the largest piece, and beside it all the placeholders of one step.
    encoderSlots: pieceTokens && pieceTokens + Math.max(maxStepTokens(config), MIN_SPARE_ENCODER_SLOTS),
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
  const overheadBytes = Math.ceil(CPU_WEIGHT_OVERHEAD * countWeightBytes(layout));
  return CPU_RUNTIME_BYTES + layout.ranks * (overheadBytes + planVisionMemory(layout, options, false).totalBytes);
}

/** Never less than one full context, so that the next turn of a chat can hit. */
export function choosePrefixCacheTokens(
  cache: CacheLayoutConfig & Pick<CacheRequest, "blockBytes" | "sessionLen">,
  freeBytes: number,
): number {
  const { blockSize, blockBytes, sessionLen, cacheGroups } = cache;
  const affordable = Math.floor(findCpuPrefixBudget(freeBytes) / blockBytes) * blockSize;
  const contextBlocks = countSequenceBlocks(sessionLen, cache, CACHED_WINDOW_TOKENS) / (cacheGroups?.length ?? 1);
  const context = Math.min(sessionLen, Math.ceil(contextBlocks) * blockSize);
  return Math.max(Math.min(affordable, CPU_PREFIX_CACHE.maxTokens), context);
}

function findCpuPrefixBudget(freeBytes: number): number {
  return Math.min(CPU_PREFIX_CACHE.share * freeBytes, CPU_PREFIX_CACHE.maxBytes);
}

/** `snapshotBytes` is the default memory for snapshots. Its sizes are for `ranks` ranks together. */
function describeCache(
  layout: ModelLayout,
  config: ReturnType<typeof configureScheduler>,
  options: ResolvedOptions,
  { ranks, prefixCacheTokens, snapshotBytes }: { ranks: number; prefixCacheTokens: number; snapshotBytes: number },
): CacheRequest {
  const { cacheBlocks, cacheMaxEntryCount, stateCacheMib } = options;
  const groups = layout.cacheGroups.length;
  const slotBytes = ranks * countStateBytes(layout);
  const byDefault = Math.min(Math.max(Math.floor(snapshotBytes / slotBytes), SNAPSHOTS.min), SNAPSHOTS.max);
  const wanted = stateCacheMib === undefined ? byDefault : Math.floor((stateCacheMib * 2 ** 20) / slotBytes);
  const snapshots = prefixCacheTokens > 0 ? wanted : 0;
  const fillsIdleSlots = config.backend === "cuda" && stateCacheMib === undefined && snapshots > 0;
  return {
    ...config,
    blockBytes: ranks * groups * countBlockBytes(layout, config.blockSize),
    contextBlocks: Math.ceil(countSequenceBlocks(config.sessionLen, config, maxStepTokens(config)) / groups),
    prefixCacheTokens,
    cacheBlocks,
    cacheMaxEntryCount,
    state: slotBytes > 0 ? { slotBytes, snapshots, draftSlots: maxDraftTokens(options), fillsIdleSlots } : undefined,
  };
}

function applyPoolSizes({ cacheGroups }: ModelLayout, { blocks, ...sizes }: PoolSizes) {
  return { ...sizes, blockCount: cacheGroups.length * blocks };
}

/** What a draft model takes, on the CPU or on the first GPU. `availableBytes` is the memory there, for both models. */
export function planDraftMemory(layout: ModelLayout, options: ResolvedOptions, onGpu: boolean, availableBytes: number) {
  const config = configureScheduler(layout, options, onGpu ? "cuda" : "cpu");
  const freeBytes = availableBytes - (onGpu ? 1 : layout.ranks) * countWeightBytes(layout);
  const draft = planDraftModel(layout, options, config, freeBytes);
  if (!draft) return { draft, weightBytes: 0, runtimeBytes: 0 };
  const workspaceBytes = onGpu ? estimateGpuWorkspace(draft.layout, options, draft.limits) : 0;
  const { workspaceBytes: encoderBytes } = estimateEncoderMemory(draft.layout, 1, draft.limits.maxStepTokens);
  return {
    draft,
    weightBytes: draft.weightBytes,
    runtimeBytes: draft.cacheBytes + workspaceBytes + (onGpu ? encoderBytes : 0),
  };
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
  const { ranks } = layout;
  const { draft, ...forDraft } = planDraftMemory(layout, options, false, availableBytes);
  const weightBytes = ranks * countWeightBytes(layout) + forDraft.weightBytes;
  const blockBytes = ranks * groups * countBlockBytes(layout, config.blockSize);
  const runtimeBytes = estimateCpuRuntime(layout, options) + forDraft.runtimeBytes;
  const freeBytes = availableBytes - weightBytes - runtimeBytes;
  const { prefixCacheTokens = choosePrefixCacheTokens({ ...config, blockBytes }, freeBytes) } = options;
  const snapshotBytes = findCpuPrefixBudget(freeBytes);
  const cache = describeCache(layout, config, options, { ranks, prefixCacheTokens, snapshotBytes });
  const sizes = sizeCpuPools(cache, weightBytes, availableBytes, runtimeBytes);
  return { layout, scheduling: { ...config, ...applyPoolSizes(layout, sizes), prefixCacheTokens }, draft };
}

function findGpuLimits(layout: ModelLayout, options: ResolvedOptions): GpuLimits {
  const config = configureScheduler(layout, options, "cuda");
  const stepTokens = maxStepTokens(config);
  return {
    maxStepTokens: stepTokens,
    // CUDA graphs are captured for up to so many rows, and a draft adds rows to its sequence.
    maxSequences: Math.min(config.maxBatchSize * (1 + maxDraftTokens(options)), stepTokens),
    // Scoring a prompt samples every row.
    maxSamples: stepTokens,
    maxPositions: config.sessionLen,
    cudaGraphs: !options.eager,
  };
}

/** About what each GPU allocates beside its weights: activations, GEMM scratch, logits, a step's lists and cuBLASLt's workspace. */
export function estimateGpuWorkspace(
  layout: ModelLayout,
  options: ResolvedOptions,
  limits = findGpuLimits(layout, options),
): number {
  const { maxStepTokens, maxSamples, maxSequences, maxPositions } = limits;
  const { graph } = layout.checkpoint;
  const width = (axes: Axis[]) => countColumns(axes, layout);
  const gemmScratch = (op: Op) => (op.kind === "linear" && op.weight.gated ? width(op.weight.rows) : 0);
  const actOrderScratch = (op: Op) =>
    op.kind === "linear" && layout.weightFormats.get(op.weight) === "int4" ? width([op.weight.columns]) : 0;
  const moeScratch = (op: Op) =>
    op.kind === "moe" ? op.topK * (width([op.down.columns]) + Math.max(width(op.gateUp.rows), width(op.down.rows))) : 0;
  const fp8Scratch = (op: Op) =>
    op.kind === "linear" && layout.packedFormats.get(op.weight)?.fp8Inputs ? width([op.weight.columns]) / 2 : 0;
  const dequantizedValues = (op: Op) =>
    op.kind === "linear" && !isFloat(layout.weightFormats.get(op.weight) as Format) && fp8Scratch(op) === 0
      ? width(op.weight.rows) * width([op.weight.columns])
      : 0;
  const largest = (scratch: (op: Op) => number) => graph.ops.reduce((most, op) => Math.max(most, scratch(op)), 0);
  const countValues = ({ axes, isResidual }: Activation) => width(axes) * (isResidual ? 2 : 1);
  const buffers = assignBuffers(graph).buffers.map(countValues);
  const scratch = largest(gemmScratch) + largest(actOrderScratch) + largest(moeScratch) + largest(fp8Scratch);
  const dequantizedBytes = maxStepTokens >= DEQUANTIZE_ROWS ? 2 * largest(dequantizedValues) : 0;
  const rowValues = buffers.reduce((sum, values) => sum + values, scratch);
  const logitBytes = (layout.ranks > 1 ? 16 : 12) * graph.vocabSize * Math.min(LOGIT_ROWS, maxSamples);
  const sampledRowBytes =
    2 * maxSamples * largest((op) => (op.kind === "selectSampledRows" ? countValues(op.buffer) : 0));
  const tableEntries =
    layout.cacheGroups.length * Math.ceil(maxPositions / (options.cacheBlockSeqLen ?? DEFAULT_BLOCK_SIZE));
  const listBytes = maxSequences * 4 * tableEntries + Math.min(8 * maxSequences * maxPositions, MAX_SPARE_LIST_BYTES);
  return (
    2 * rowValues * maxStepTokens + sampledRowBytes + dequantizedBytes + logitBytes + listBytes + CUBLAS_WORKSPACE_BYTES
  );
}

/** Refuses what `availableBytes` on each GPU cannot hold. */
export function planGpuMemory(checkpoint: Checkpoint, options: ResolvedOptions, availableBytes: number): MemoryPlan {
  const layout = layOutModel(checkpoint, options, true);
  const config = configureScheduler(layout, options, "cuda");
  const groups = layout.cacheGroups.length;
  // A GPU's pool is allocated whole, so keeping idle blocks for prefix hits costs nothing.
  const { prefixCacheTokens = Number.POSITIVE_INFINITY } = options;
  const cache = describeCache(layout, config, options, {
    ranks: 1,
    prefixCacheTokens,
    snapshotBytes: availableBytes / 4,
  });
  const limits = findGpuLimits(layout, options);
  const { draft, ...forDraft } = planDraftMemory(layout, options, true, availableBytes);
  const weightBytes = countWeightBytes(layout) + forDraft.weightBytes;
  const workspaceBytes =
    estimateGpuWorkspace(layout, options) + planVisionMemory(layout, options, true).totalBytes + forDraft.runtimeBytes;
  const freeBytes = availableBytes - weightBytes - workspaceBytes;
  if (freeBytes - GPU_RESERVE_BYTES < countMinCacheBytes(cache)) {
    throw gpuOutOfMemory(
      `it needs ${formatBytes(weightBytes)} for its weights, ${formatBytes(workspaceBytes + GPU_RESERVE_BYTES)} to run ` +
        `and room for a cache, and ${formatBytes(availableBytes)} is available`,
    );
  }
  const sizes = applyPoolSizes(layout, sizeGpuPools(cache, freeBytes, groups));
  return { layout, scheduling: { ...config, ...sizes, prefixCacheTokens }, gpu: { limits, cache }, draft };
}

/** The scheduler's settings, given what each GPU has free once the weights and the workspace are on it. */
export function resizeGpuCache(
  { layout, scheduling }: MemoryPlan,
  cache: CacheRequest,
  freeBytes: number,
): SchedulerConfig {
  const sizes = sizeGpuPools(cache, freeBytes, layout.cacheGroups.length);
  const prefixCacheTokens = Math.min(cache.prefixCacheTokens, sizes.blocks * cache.blockSize);
  return { ...scheduling, ...applyPoolSizes(layout, sizes), prefixCacheTokens };
}
