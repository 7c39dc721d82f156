import { freemem } from "node:os";
import { InputError } from "../errors.ts";
import { optionName } from "./options.ts";
import type { PoolShape } from "./scheduler/block-pool.ts";

/** The threads' heaps and the native workspace. */
const RUNTIME_BYTES = 250e6;
const DEFAULT_CACHE_SHARE = 0.8;

export interface MemoryPlanInput extends Omit<PoolShape, "blockCount"> {
  availableBytes: number;
  weightBytes: number;
  blockBytes: number;
  maxBatchSize: number;
  sessionLen: number;
  cacheBlocks: number | undefined;
  cacheMaxEntryCount: number | undefined;
}

/** What this process can still take, from the machine and within its container. */
export function availableMemory(): number {
  const containerLimit = process.constrainedMemory() || Number.POSITIVE_INFINITY;
  return Math.min(freemem(), containerLimit - process.memoryUsage.rss());
}

function formatBytes(bytes: number): string {
  return bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** The number of blocks in the pool. Refuses a model or a cache that memory cannot hold. */
export function planBlockCount(plan: MemoryPlanInput): number {
  const { availableBytes, weightBytes, blockBytes, blockSize, cacheBlocks } = plan;
  const spare = availableBytes - weightBytes - RUNTIME_BYTES;
  if (spare < blockBytes) {
    throw new InputError(
      `The model does not fit in memory: it needs ${formatBytes(weightBytes)} for its weights, ` +
        `${formatBytes(RUNTIME_BYTES)} to run and room for a cache, and ${formatBytes(availableBytes)} is available. ` +
        "Use a smaller model, or free some memory.",
    );
  }
  if (cacheBlocks !== undefined) {
    if (cacheBlocks * blockBytes <= spare) return cacheBlocks;
    throw new InputError(
      `${optionName("cacheBlocks")} of ${cacheBlocks} needs ${formatBytes(cacheBlocks * blockBytes)}, and the weights ` +
        `leave ${formatBytes(spare)}. Use ${Math.floor(spare / blockBytes)} or fewer.`,
    );
  }

  const share = plan.cacheMaxEntryCount ?? DEFAULT_CACHE_SHARE;
  const affordable = Math.floor((spare * share) / blockBytes);
  if (affordable < 1) {
    throw new InputError(
      `${optionName("cacheMaxEntryCount")} of ${share} gives less than one cache block of ${formatBytes(blockBytes)}, ` +
        `out of the ${formatBytes(spare)} that the weights leave. Raise it.`,
    );
  }
  const usable =
    plan.maxBatchSize * Math.ceil(plan.sessionLen / blockSize) + Math.floor(plan.prefixCacheTokens / blockSize);
  return Math.min(affordable, usable);
}
