// Plans a draft model's memory. It is set aside first, and the target's cache takes a share of what is left.
import { countBlockBytes, countStateBytes, layOutModel, type ModelLayout } from "../models/layout.ts";
import type { ResolvedOptions } from "../models/overrides.ts";
import { countWeightBytes } from "../models/weight-formats.ts";
import type { GpuLimits } from "../native/abi.ts";
import { maxDraftTokens } from "../options.ts";
import type { SchedulerConfig } from "../scheduler/scheduler.ts";
import type { DraftModelConfig } from "../speculation/draft-model.ts";

/** In a larger batch the target is bound by compute, and drafts no longer pay. */
const MAX_SEQUENCES = { cpu: 16, cuda: 64 };
const CATCH_UP_TOKENS = { cpu: 256, cuda: 2048 };
/** The most that its caches take of the memory that both models' weights leave. */
const MAX_CACHE_SHARE = 0.15;

export interface DraftPlan {
  layout: ModelLayout;
  config: DraftModelConfig;
  stateSlots: number;
  limits: GpuLimits;
  weightBytes: number;
  /** Its KV cache and recurrent state. */
  cacheBytes: number;
}

/** It is not sharded: with tensor parallelism it runs on the first GPU. `freeBytes` is what the target leaves there. */
export function planDraftModel(
  target: ModelLayout,
  options: ResolvedOptions,
  { backend, blockSize, maxBatchSize }: Pick<SchedulerConfig, "backend" | "blockSize" | "maxBatchSize">,
  freeBytes: number,
): DraftPlan | undefined {
  const checkpoint = target.checkpoint.draft;
  if (!checkpoint) return undefined;
  const { dtype, quantize, sessionLen } = options;
  const layout = layOutModel(checkpoint, { dtype, quantize, sessionLen }, backend === "cuda");
  const weightBytes = countWeightBytes(layout);
  const budget = MAX_CACHE_SHARE * Math.max(freeBytes - weightBytes, 0);
  const countFitting = (most: number, bytes: number, each: number) =>
    Math.max(1, Math.min(most, Math.floor(bytes / each)));

  const maxPositions = Math.min(sessionLen, checkpoint.maxPositions);
  const stateBytes = 2 * countStateBytes(layout);
  const maxSequences = countFitting(Math.min(maxBatchSize, MAX_SEQUENCES[backend]), budget / 2, stateBytes || 1);
  const groupCount = layout.cacheGroups.length;
  const blockBytes = groupCount * countBlockBytes(layout, blockSize);
  const blocks = countFitting(
    maxSequences * Math.ceil(maxPositions / blockSize),
    budget - maxSequences * stateBytes,
    blockBytes,
  );
  const isRecurrent = stateBytes > 0;
  const maxLag = maxDraftTokens(options) + 1;
  const catchUpTokens = CATCH_UP_TOKENS[backend];
  const maxStepTokens = Math.max(catchUpTokens, maxSequences * maxLag);
  return {
    layout,
    config: {
      blockSize,
      blockCount: groupCount * blocks,
      // A hit would need a snapshot of the recurrent state.
      prefixCacheTokens: isRecurrent ? 0 : Math.min(options.prefixCacheTokens ?? 4 * maxPositions, blocks * blockSize),
      groupCount,
      vocabSize: checkpoint.graph.vocabSize,
      maxPositions,
      maxSequences,
      isRecurrent,
      maxLag,
      catchUpTokens,
      costRatio: Math.min(weightBytes / countWeightBytes(target), 0.5),
    },
    stateSlots: isRecurrent ? 2 * maxSequences : 0,
    limits: { maxStepTokens, maxSequences, maxSamples: maxSequences, maxPositions, cudaGraphs: !options.eager },
    weightBytes,
    cacheBytes: blocks * blockBytes + maxSequences * stateBytes,
  };
}
