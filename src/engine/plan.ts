import { InputError } from "../errors.ts";
import { availableMemory, type CacheRequest, foreseeGpuBlockCount, planBlockCount } from "./memory-plan.ts";
import { dynamicRopeOf } from "./models/rope.ts";
import type { DecoderSpec, FloatFormat, Model } from "./models/types.ts";
import type { GpuLimits } from "./native/executor.ts";
import { blockBytes, gpuWorkspaceBytes, weightBytes } from "./native/footprint.ts";
import { notify, optionName } from "./options.ts";
import { maxStepTokens } from "./scheduler/capacity.ts";
import type { SchedulerConfig } from "./scheduler/scheduler.ts";
import { type Storage, storageOf, withModelFormat } from "./storage.ts";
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
  storage: Storage;
  gpu?: { limits: GpuLimits; cache: CacheRequest } | undefined;
}

/** `ropeScalingFactor` replaces a dynamic rope's factor, and extends any other rope from where that ends. */
function withRopeScaling(model: Model, { ropeScalingFactor: factor }: PipelineOptions): Model {
  if (!factor) return model;
  const { positions } = model.spec;
  if (positions.kind !== "rope") {
    throw new InputError(`${optionName("ropeScalingFactor")} is set, but ${model.name} has no rope. Leave it out.`);
  }
  const dynamic = { factor, from: model.maxPositions };
  return { ...model, spec: { ...model.spec, positions: { ...positions, dynamic } } };
}

function withSessionLen(model: Model, options: PipelineOptions): SizedOptions {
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

/** The model as the options change it, and the options with the session length settled. */
export function fitToOptions(opened: Model, given: PipelineOptions): { model: Model; options: SizedOptions } {
  const model = withModelFormat(withRopeScaling(opened, given), given);
  // A split that no back end can make is refused before one is chosen.
  storageOf(model.spec, given, false);
  return { model, options: withSessionLen(model, given) };
}

function sizesOf(options: SizedOptions, defaultPrefixCacheTokens: number) {
  const { sessionLen, numTokensPerIter, maxPrefillIters, cacheBlocks, cacheMaxEntryCount } = options;
  const sizes = {
    sessionLen,
    maxBatchSize: options.maxBatchSize ?? DEFAULT_MAX_BATCH_SIZE,
    blockSize: options.cacheBlockSeqLen ?? DEFAULT_BLOCK_SIZE,
    prefixCacheTokens: options.prefixCacheTokens ?? defaultPrefixCacheTokens,
  };
  return {
    policy: { ...sizes, numTokensPerIter, maxPrefillIters },
    cache: { ...sizes, cacheBlocks, cacheMaxEntryCount },
  };
}

/** Refuses what the machine's memory cannot hold. */
export function planCpu(
  spec: DecoderSpec,
  options: SizedOptions,
  format: FloatFormat,
  availableBytes = availableMemory(),
): Plan {
  const storage = storageOf(spec, options, false);
  const { policy, cache } = sizesOf(options, Math.max(DEFAULT_PREFIX_CACHE_TOKENS, options.sessionLen));
  const blockCount = planBlockCount({
    ...cache,
    availableBytes,
    weightBytes: storage.ranks * weightBytes(spec, format, storage),
    blockBytes: storage.ranks * blockBytes(spec, format, cache.blockSize, storage),
  });
  return { scheduling: { ...policy, backend: "cpu", blockCount }, storage };
}

export function gpuLimitsOf(options: SizedOptions): GpuLimits {
  const { policy } = sizesOf(options, 0);
  const stepTokens = maxStepTokens({ ...policy, backend: "cuda" });
  return {
    maxStepTokens: stepTokens,
    maxSequences: Math.min(policy.maxBatchSize, stepTokens),
    maxPositions: policy.sessionLen,
    graphs: !options.eager,
  };
}

/** Refuses what `availableBytes` of each GPU's memory cannot hold. */
export function planGpu(spec: DecoderSpec, options: SizedOptions, availableBytes: number): Plan {
  const storage = storageOf(spec, options, true);
  // A GPU's pool is allocated whole, so keeping idle blocks for prefix hits costs nothing.
  const { policy, cache: sizes } = sizesOf(options, Number.POSITIVE_INFINITY);
  const cache = { ...sizes, blockBytes: blockBytes(spec, "f16", sizes.blockSize, storage) };
  const limits = gpuLimitsOf(options);
  const needs = {
    weightBytes: weightBytes(spec, "f16", storage),
    workspaceBytes: gpuWorkspaceBytes(spec, limits, storage),
  };
  const blockCount = foreseeGpuBlockCount({ ...cache, ...needs, availableBytes });
  return { scheduling: { ...policy, backend: "cuda", blockCount }, storage, gpu: { limits, cache } };
}
