import { InputError } from "../errors.ts";
import { availableMemory, type CacheRequest, foreseeGpuBlockCount, planBlockCount } from "./memory-plan.ts";
import { dynamicRopeOf } from "./models/rope.ts";
import type { DecoderSpec, FloatFormat, Model } from "./models/types.ts";
import type { GpuLimits } from "./native/executor.ts";
import { blockBytes, gpuWorkspaceBytes, weightBytes } from "./native/footprint.ts";
import { notify, optionName } from "./options.ts";
import type { SchedulerConfig } from "./scheduler/scheduler.ts";
import { maxStepTokens } from "./scheduler/step-budget.ts";
import type { PipelineOptions } from "./types.ts";

const DEFAULT_SESSION_LEN = 4096;
/** A 32-bit float holds every position up to here. */
const MOST_ROPE_POSITIONS = 2 ** 24;
const DEFAULT_MAX_BATCH_SIZE = 256;
const DEFAULT_BLOCK_SIZE = 32;
const DEFAULT_PREFIX_CACHE_TOKENS = 4096;

export type SizedOptions = PipelineOptions & { sessionLen: number };

/** On a GPU the pool's size is an estimate, which the engine's thread replaces once it has loaded the weights. */
export interface Plan {
  scheduling: SchedulerConfig;
  gpu?: { limits: GpuLimits; cache: CacheRequest } | undefined;
}

/** `ropeScalingFactor` replaces a dynamic rope's factor, and extends any other rope from where that ends. */
export function withRopeScaling(model: Model, { ropeScalingFactor: factor }: PipelineOptions): Model {
  if (!factor) return model;
  const { positions } = model.spec;
  if (positions.kind !== "rope") {
    throw new InputError(`${optionName("ropeScalingFactor")} is set, but ${model.name} has no rope. Leave it out.`);
  }
  const dynamic = { factor, from: model.maxPositions };
  return { ...model, spec: { ...model.spec, positions: { ...positions, dynamic } } };
}

export function withSessionLen(model: Model, options: PipelineOptions): SizedOptions {
  const sessionLen = options.sessionLen ?? Math.min(DEFAULT_SESSION_LEN, model.maxPositions);
  const dynamic = dynamicRopeOf(model.spec);
  if (options.ropeScalingFactor && sessionLen <= model.maxPositions) {
    const raise = `Raise ${optionName("sessionLen")} above that`;
    notify(
      options,
      `${optionName("ropeScalingFactor")} has no effect on the first ${model.maxPositions} positions. ${raise}.`,
    );
  }
  const limit = dynamic ? MOST_ROPE_POSITIONS : Math.min(model.maxPositions, MOST_ROPE_POSITIONS);
  if (sessionLen <= limit) return { ...options, sessionLen };
  const extensible = model.spec.positions.kind === "rope" && sessionLen <= MOST_ROPE_POSITIONS;
  throw new InputError(
    `${optionName("sessionLen")} is ${sessionLen}, but ${model.name} supports ${limit} positions. Use that or fewer` +
      `${extensible ? `, or stretch its rope with ${optionName("ropeScalingFactor")}, such as 2` : ""}.`,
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
