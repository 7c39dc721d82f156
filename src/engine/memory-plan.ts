import { freemem } from "node:os";
import { InputError } from "../errors.ts";
import type { PoolShape } from "./cache/block-pool.ts";
import { CudaProblem, TOO_LITTLE_MEMORY } from "./native/cuda/problem.ts";
import { optionName } from "./options.ts";

/** The threads' heaps and the native workspace. */
export const RUNTIME_BYTES = 250e6;
/** What a GPU takes after its cache is allocated: the decode graphs, and kernels that load on first use. */
export const GPU_RESERVE_BYTES = 400e6;
const DEFAULT_CACHE_SHARE = 0.8;

export interface CacheRequest extends Omit<PoolShape, "blockCount"> {
  blockBytes: number;
  maxBatchSize: number;
  sessionLen: number;
  cacheBlocks: number | undefined;
  cacheMaxEntryCount: number | undefined;
}

export interface MemoryPlanInput extends CacheRequest {
  availableBytes: number;
  weightBytes: number;
}

/** What this process can still take, from the machine and within its container. */
export function availableMemory(): number {
  const containerLimit = process.constrainedMemory() || Number.POSITIVE_INFINITY;
  return Math.min(freemem(), containerLimit - process.memoryUsage.rss());
}

export function formatBytes(bytes: number): string {
  return bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** The share is of `leftBytes`, and the pool never passes `spareBytes`. */
function blocksWithin(cache: CacheRequest, leftBytes: number, spareBytes: number): number {
  const { blockBytes, blockSize, cacheBlocks } = cache;
  if (cacheBlocks !== undefined) {
    if (cacheBlocks * blockBytes <= spareBytes) return cacheBlocks;
    throw new InputError(
      `${optionName("cacheBlocks")} of ${cacheBlocks} needs ${formatBytes(cacheBlocks * blockBytes)}, and the weights ` +
        `leave ${formatBytes(spareBytes)}. Use ${Math.floor(spareBytes / blockBytes)} or fewer.`,
    );
  }

  const share = cache.cacheMaxEntryCount ?? DEFAULT_CACHE_SHARE;
  const affordable = Math.floor(Math.min(leftBytes * share, spareBytes) / blockBytes);
  if (affordable < 1) {
    throw new InputError(
      `${optionName("cacheMaxEntryCount")} of ${share} gives less than one cache block of ${formatBytes(blockBytes)}, ` +
        `out of the ${formatBytes(leftBytes)} that the weights leave. Raise it.`,
    );
  }
  const usable =
    cache.maxBatchSize * Math.ceil(cache.sessionLen / blockSize) + Math.floor(cache.prefixCacheTokens / blockSize);
  return Math.min(affordable, usable);
}

/** The number of blocks in the CPU's pool. Refuses a model or a cache that memory cannot hold. */
export function planBlockCount(plan: MemoryPlanInput): number {
  const { availableBytes, weightBytes } = plan;
  const spare = availableBytes - weightBytes - RUNTIME_BYTES;
  if (spare >= plan.blockBytes) return blocksWithin(plan, spare, spare);
  throw new InputError(
    `The model does not fit in memory: it needs ${formatBytes(weightBytes)} for its weights, ` +
      `${formatBytes(RUNTIME_BYTES)} to run and room for a cache, and ${formatBytes(availableBytes)} is available. ` +
      `Use a smaller model, ${optionName("quantize")} or a 4-bit release, or free some memory.`,
  );
}

export function gpuFull(cause: string): CudaProblem {
  return new CudaProblem(
    TOO_LITTLE_MEMORY,
    `The model does not fit in the GPU's memory: ${cause}. Use a smaller or a quantised model, more cards with ` +
      `${optionName("tp")}, end what else \`nvidia-smi\` shows on ` +
      `the card, or shrink the workspace with a lower ${optionName("numTokensPerIter")}.`,
  );
}

/** The number of blocks in a GPU's pool, given what the weights and the workspace leave. */
export function planGpuBlockCount(cache: CacheRequest, freeBytes: number): number {
  const spare = freeBytes - GPU_RESERVE_BYTES;
  // A position's place in the pool is a 32-bit integer.
  const addressable = Math.floor((2 ** 31 - 1) / cache.blockSize) * cache.blockBytes;
  if (spare >= cache.blockBytes) return blocksWithin(cache, freeBytes, Math.min(spare, addressable));
  throw gpuFull(
    `its weights and workspace leave ${formatBytes(freeBytes)}, and it needs ${formatBytes(GPU_RESERVE_BYTES)} and a cache`,
  );
}

/** The same, foreseen before anything is loaded. */
export function foreseeGpuBlockCount(plan: MemoryPlanInput & { workspaceBytes: number }): number {
  const { availableBytes, weightBytes, workspaceBytes } = plan;
  const freeBytes = availableBytes - weightBytes - workspaceBytes;
  if (freeBytes - GPU_RESERVE_BYTES >= plan.blockBytes) return planGpuBlockCount(plan, freeBytes);
  throw gpuFull(
    `it needs ${formatBytes(weightBytes)} for its weights, ${formatBytes(workspaceBytes + GPU_RESERVE_BYTES)} to run ` +
      `and room for a cache, and ${formatBytes(availableBytes)} is available`,
  );
}
