import { availableParallelism } from "node:os";
import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import { availableMemory, planBlockCount } from "./memory-plan.ts";
import { openModel } from "./models/open.ts";
import type { FloatFormat, Model } from "./models/types.ts";
import { checkToolchain, ensureLibrary } from "./native/build.ts";
import { blockBytes, cacheFormat, weightBytes } from "./native/footprint.ts";
import { checkOptions, optionName } from "./options.ts";
import type { SchedulerConfig } from "./scheduler/scheduler.ts";
import { openTokenizer, type Tokenizer } from "./text/tokenizer.ts";
import { type Engine, ThreadedEngine } from "./threaded-engine.ts";
import type { PipelineOptions } from "./types.ts";
import { createHeartbeat } from "./worker/messages.ts";
import { startWorker } from "./worker/start.ts";

export type { Engine };

/** A model and options that passed every quick check. Nothing large has been downloaded, built or loaded yet. */
export interface PreparedEngine {
  tokenizer: Tokenizer | undefined;
  sessionLen: number;
  vocabSize: number;
  /** Does the long work. Each call gives a fresh engine. */
  start(): Promise<Engine>;
  /** Closes the tokenizer, and any engine that is still open. */
  close(): Promise<void>;
}

const DEFAULT_SESSION_LEN = 4096;
const DEFAULT_MAX_BATCH_SIZE = 256;
const DEFAULT_BLOCK_SIZE = 32;
const DEFAULT_PREFIX_CACHE_TOKENS = 4096;
const WATCHDOG_TICK_MS = 1000;

export async function prepareEngine(name: string, options: PipelineOptions): Promise<PreparedEngine> {
  if (typeof name !== "string" || name === "") {
    throw new InputError(`The model must be a folder or a hub id, not ${describeValue(name)}.`);
  }
  checkOptions(options);
  const { dummyWeights, onProgress } = options;
  const model = await openModel(name, { tokenizer: options.tokenizer, dummyWeights, onProgress });
  // No checkpoint is narrower than 16 bits, so what does not fit so is refused before its weights are downloaded.
  const { sessionLen } = planScheduling(model, options, "bf16");
  await checkToolchain();
  const tokenizer = await openFittingTokenizer(model);

  const engines: Promise<Engine>[] = [];
  return {
    tokenizer,
    sessionLen,
    vocabSize: model.spec.vocabSize,
    start() {
      const engine = startEngine(model, tokenizer, options);
      engines.push(engine);
      return engine;
    },
    async close() {
      // Whoever called `start` has heard of its failure.
      await Promise.allSettled(engines.splice(0).map(async (engine) => (await engine).close()));
      await tokenizer?.close();
    },
  };
}

function planScheduling(model: Model, options: PipelineOptions, format: FloatFormat): SchedulerConfig {
  const sessionLen = options.sessionLen ?? Math.min(DEFAULT_SESSION_LEN, model.maxPositions);
  if (sessionLen > model.maxPositions) {
    throw new InputError(
      `${optionName("sessionLen")} is ${sessionLen}, but ${model.name} supports ${model.maxPositions} positions. Use that or fewer.`,
    );
  }
  const sizes = {
    sessionLen,
    maxBatchSize: options.maxBatchSize ?? DEFAULT_MAX_BATCH_SIZE,
    blockSize: options.cacheBlockSeqLen ?? DEFAULT_BLOCK_SIZE,
    prefixCacheTokens: options.prefixCacheTokens ?? Math.max(DEFAULT_PREFIX_CACHE_TOKENS, sessionLen),
  };
  const blockCount = planBlockCount({
    ...sizes,
    availableBytes: availableMemory(),
    weightBytes: weightBytes(model.spec, format),
    blockBytes: blockBytes(model.spec, format, sizes.blockSize),
    cacheBlocks: options.cacheBlocks,
    cacheMaxEntryCount: options.cacheMaxEntryCount,
  });
  const { numTokensPerIter, maxPrefillIters } = options;
  return { ...sizes, backend: "cpu", blockCount, numTokensPerIter, maxPrefillIters };
}

async function openFittingTokenizer(model: Model): Promise<Tokenizer | undefined> {
  if (model.tokenizerFolder === undefined) return undefined;
  const tokenizer = await openTokenizer(model.tokenizerFolder);
  if (tokenizer.vocabSize <= model.spec.vocabSize) return tokenizer;
  await tokenizer.close();
  throw new InputError(
    `The tokenizer in ${model.tokenizerFolder} has ${tokenizer.vocabSize} tokens, but ${model.name} knows only ` +
      `${model.spec.vocabSize}. Name the model's own with ${optionName("tokenizer")}.`,
  );
}

async function startEngine(model: Model, tokenizer: Tokenizer | undefined, options: PipelineOptions): Promise<Engine> {
  const { spec } = model;
  const [weights, library] = await Promise.all([model.fetchWeights(), ensureLibrary(options.onProgress)]);
  const scheduling = planScheduling(model, options, weights.format);
  const threads = options.threads ?? availableParallelism();
  const heartbeat = createHeartbeat();
  const { worker, kernels } = await startWorker(
    { library, spec, weights, threads, scheduling, heartbeat, overlap: false, vocabulary: tokenizer?.vocabulary },
    options.onProgress,
  );
  return new ThreadedEngine({
    worker,
    heartbeat,
    watchdogTickMs: WATCHDOG_TICK_MS,
    tokenizer,
    eosTokenIds: [...model.eosTokenIds, tokenizer?.eosTokenId].filter((id) => id !== undefined),
    info: {
      model: model.name,
      architecture: model.architecture,
      backend: "cpu",
      kernels,
      threads,
      weightFormat: weights.format,
      weightBytes: weightBytes(spec, weights.format),
      cacheFormat: cacheFormat(weights.format),
      blockSize: scheduling.blockSize,
      blockCount: scheduling.blockCount,
      blockBytes: blockBytes(spec, weights.format, scheduling.blockSize),
      prefixCacheTokens: scheduling.prefixCacheTokens,
      maxBatchSize: scheduling.maxBatchSize,
      sessionLen: scheduling.sessionLen,
      vocabSize: spec.vocabSize,
    },
  });
}
