import { InputError } from "../errors.ts";
import { availableMemory, type CacheRequest, foreseeGpuBlockCount, planBlockCount } from "./memory-plan.ts";
import type { DecoderSpec, FloatFormat, Model } from "./models/types.ts";
import type { GpuLimits } from "./native/executor.ts";
import { blockBytes, gpuWorkspaceBytes, weightBytes } from "./native/footprint.ts";
import { optionName } from "./options.ts";
import type { SchedulerConfig } from "./scheduler/scheduler.ts";
import { maxStepTokens } from "./scheduler/step-budget.ts";
import type { PipelineOptions } from "./types.ts";

const DEFAULT_SESSION_LEN = 4096;
const DEFAULT_MAX_BATCH_SIZE = 256;
const DEFAULT_BLOCK_SIZE = 32;
const DEFAULT_PREFIX_CACHE_TOKENS = 4096;

export type SizedOptions = PipelineOptions & { sessionLen: number };

/** On a GPU the pool's size is an estimate, which the engine's thread replaces once it has loaded the weights. */
export interface Plan {
  scheduling: SchedulerConfig;
  gpu?: { limits: GpuLimits; cache: CacheRequest } | undefined;
}

export function withSessionLen(model: Model, options: PipelineOptions): SizedOptions {
  const sessionLen = options.sessionLen ?? Math.min(DEFAULT_SESSION_LEN, model.maxPositions);
  if (sessionLen <= model.maxPositions) return { ...options, sessionLen };
  throw new InputError(
    `${optionName("sessionLen")} is ${sessionLen}, but ${model.name} supports ${model.maxPositions} positions. Use that or fewer.`,
  );
}

function sizesOf(spec: DecoderSpec, options: SizedOptions, format: FloatFormat, defaultPrefixCacheTokens: number) {
  const { sessionLen, numTokensPerIter, maxPrefillIters, cacheBlocks, cacheMaxEntryCount } = options;
  const sizes = {
    sessionLen,
    maxBatchSize: options.maxBatchSize ?? DEFAULT_MAX_BATCH_SIZE,
    blockSize: options.cacheBlockSeqLen ?? DEFAULT_BLOCK_SIZE,
    prefixCacheTokens: options.prefixCacheTokens ?? defaultPrefixCacheTokens,
  };
  return {
    policy: { ...sizes, numTokensPerIter, maxPrefillIters },
    cache: { ...sizes, cacheBlocks, cacheMaxEntryCount, blockBytes: blockBytes(spec, format, sizes.blockSize) },
  };
}

/** Refuses what the machine's memory cannot hold. */
export function planCpu(spec: DecoderSpec, options: SizedOptions, format: FloatFormat): Plan {
  const { policy, cache } = sizesOf(spec, options, format, Math.max(DEFAULT_PREFIX_CACHE_TOKENS, options.sessionLen));
  const memory = { availableBytes: availableMemory(), weightBytes: weightBytes(spec, format) };
  return { scheduling: { ...policy, backend: "cpu", blockCount: planBlockCount({ ...cache, ...memory }) } };
}

/** Refuses what `availableBytes` of a GPU's memory cannot hold. */
export function planGpu(spec: DecoderSpec, options: SizedOptions, availableBytes: number): Plan {
  // A GPU's pool is allocated whole, so keeping idle blocks for prefix hits costs nothing.
  const { policy, cache } = sizesOf(spec, options, "f16", Number.POSITIVE_INFINITY);
  const stepTokens = maxStepTokens({ ...policy, backend: "cuda" });
  const limits = {
    maxStepTokens: stepTokens,
    maxSequences: Math.min(policy.maxBatchSize, stepTokens),
    maxPositions: policy.sessionLen,
    graphs: !options.eager,
  };
  const needs = { weightBytes: weightBytes(spec, "f16"), workspaceBytes: gpuWorkspaceBytes(spec, stepTokens) };
  const blockCount = foreseeGpuBlockCount({ ...cache, ...needs, availableBytes });
  return { scheduling: { ...policy, backend: "cuda", blockCount }, gpu: { limits, cache } };
}
