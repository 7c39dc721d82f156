import { availableParallelism } from "node:os";
import { describeValue, InputError } from "../errors.ts";
import { checkAddressSpace } from "../system-memory.ts";
import {
  type Backend,
  type CpuBackend,
  chooseBackend,
  confirmBackend,
  fallBack,
  type GpuBackend,
  planOnGpu,
} from "./backend.ts";
import { type MemoryPlan, planCpuMemory } from "./cache/sizing.ts";
import { ReplyFormat } from "./chat/reply-format.ts";
import { Engine } from "./engine.ts";
import type { ImageConfig } from "./media/image-inputs.ts";
import { createImageProcessor } from "./media/processors.ts";
import { countBlockBytes, countStateBytes, describeFormats } from "./models/layout.ts";
import { openModel } from "./models/open.ts";
import { applyOptions, type ResolvedOptions } from "./models/overrides.ts";
import { listLinears } from "./models/quantization.ts";
import type { Model } from "./models/types.ts";
import { countWeightBytes } from "./models/weight-formats.ts";
import { ensureLibrary } from "./native/build.ts";
import { checkOptions, maxDraftTokens, notify, optionName } from "./options.ts";
import { attachDraftModel, checkDraftVocabulary } from "./speculation/open-draft.ts";
import { openTokenizer, type Tokenizer } from "./text/tokenizer.ts";
import type { PipelineOptions, Placement } from "./types.ts";
import { createHeartbeat } from "./worker/messages.ts";
import { startWorker } from "./worker/start.ts";

/** A model and options that passed every quick check. Nothing large has been downloaded, built or loaded yet. */
export interface PreparedEngine {
  generationConfig: Model["generationConfig"];
  hasTokenizer: boolean;
  takesImages: boolean;
  /** Still being read, since that takes as long as loading a small model. If it is refused, so is `start`. */
  tokenizer: Promise<Tokenizer | undefined>;
  sessionLen: number;
  vocabSize: number;
  hiddenSize: number;
  /** Does the long work. Each call gives a fresh engine. */
  start(): Promise<Engine>;
  /** Closes the tokenizer, and any engine that is still open. */
  close(): Promise<void>;
}

const WATCHDOG_TICK_MS = 1000;

export async function prepareEngine(name: string, given: PipelineOptions): Promise<PreparedEngine> {
  if (typeof name !== "string" || name === "") {
    throw new InputError(`The model must be a folder or a hub id, not ${describeValue(name)}.`);
  }
  checkOptions(given);
  checkAddressSpace();
  const { model, options } = applyOptions(await attachDraftModel(await openModel(name, given), given), given);
  const images = configureImages(model, options);
  // It loads on its own thread while this one chooses the back end.
  const tokenizer = openCheckedTokenizer(model);
  const tokenizerIfAny = tokenizer.catch(() => undefined);
  const closeTokenizer = async () => (await tokenizerIfAny)?.close();
  const candidate = await chooseBackend(model, options).catch(async (error) => {
    await closeTokenizer();
    throw error;
  });

  async function start(): Promise<Engine> {
    // Check the tokenizer before any download or build. Loading local weights is cheap enough to run beside it.
    const onlyLoads = model.isDownloaded && candidate.name === "cpu" && candidate.library !== undefined;
    if (!onlyLoads) await tokenizer;
    const startOn = (backend: Backend) => startEngine(model, tokenizer, images, options, backend);
    return confirmBackend(candidate, model, options)
      .then(startOn)
      .catch((error) => fallBack(model, options, error).then(startOn));
  }

  const engines: Promise<Engine>[] = [];
  return {
    generationConfig: model.generationConfig,
    hasTokenizer: model.tokenizerFolder !== undefined,
    takesImages: images !== undefined,
    tokenizer,
    sessionLen: options.sessionLen,
    vocabSize: model.graph.vocabSize,
    hiddenSize: model.graph.hiddenSize,
    start() {
      const engine = start();
      engines.push(engine);
      return engine;
    },
    async close() {
      // A failed start has already rejected its own promise.
      await Promise.allSettled(engines.splice(0).map(async (engine) => (await engine).close()));
      await closeTokenizer();
    },
  };
}

function configureImages(
  { vision, processorConfig, graph }: Model,
  { maxImages, maxImagePixels }: PipelineOptions,
): Omit<ImageConfig, "library"> | undefined {
  if (!vision || !graph.encoder) return undefined;
  const processor = createImageProcessor(vision, processorConfig, graph.encoder.maxRows);
  return { processor, placeholderId: vision.imageTokenId, maxImages, maxImagePixels };
}

async function openCheckedTokenizer(model: Model): Promise<Tokenizer | undefined> {
  if (model.tokenizerFolder === undefined) return undefined;
  const tokenizer = await openTokenizer(model.tokenizerFolder);
  const { vocabSize } = model.graph;
  // Special tokens may lie past the model's own: Gemma 3 1B has the tokenizer of the larger models, with their image token.
  const spare = tokenizer.specialTokenIds.filter((id) => id >= vocabSize && id !== tokenizer.eosTokenId);
  try {
    if (tokenizer.vocabSize - spare.length > vocabSize) {
      throw new InputError(
        `The tokenizer in ${model.tokenizerFolder} has ${tokenizer.vocabSize} tokens, but ${model.name} knows only ` +
          `${vocabSize}. Name the model's own with ${optionName("tokenizer")}.`,
      );
    }
    await checkDraftVocabulary(model, tokenizer);
    return tokenizer;
  } catch (error) {
    await tokenizer.close();
    throw error;
  }
}

/** What a back end needs to load the model. */
interface Launch extends MemoryPlan {
  library: string;
  threads: number;
  placement: Placement;
}

async function launchOnCpu(model: Model, options: ResolvedOptions, backend: CpuBackend): Promise<Launch> {
  if (options.eager) notify(options, `${optionName("eager")} has no effect: the CPU always runs one step at a time.`);
  const { tp = 1, threads = tp } = options;
  if (threads < tp)
    notify(
      options,
      `${optionName("threads")} is ${threads}, but each of the ${tp} ranks needs a thread, so ${tp} run.`,
    );
  const { problem, library: built } = backend;
  const [checkpoint, library] = await Promise.all([
    model.fetchCheckpoint(),
    built ?? ensureLibrary(options.onProgress),
  ]);
  const whyNotCuda = problem ? { summary: problem.summary, message: problem.message } : null;
  return {
    ...planCpuMemory(checkpoint, options),
    library,
    threads: Math.max(options.threads ?? availableParallelism(), tp),
    placement: { backend: "cpu", device: null, whyNotCuda },
  };
}

async function launchOnGpu(model: Model, options: ResolvedOptions, backend: GpuBackend): Promise<Launch> {
  const { cuda, freeBytes, defaults } = backend;
  const useCpu = `Set ${optionName("backend")} to cpu`;
  if (options.threads !== undefined) {
    notify(options, `${optionName("threads")} has no effect on the GPU. ${useCpu} to compute on threads.`);
  }
  if (options.quantize && listLinears(model.graph).every((weight) => model.quantization?.schemes.has(weight))) {
    notify(
      options,
      `${optionName("quantize")} has no effect: the layers are quantized, and a GPU keeps the rest in 16 bits.`,
    );
  }
  const checkpoint = await model.fetchCheckpoint();
  if (checkpoint.format === "f32" && (options.dtype ?? "auto") === "auto") {
    notify(options, `The GPU computes in 16 bits, so the weights of ${model.name} run as bf16. ${useCpu} for f32.`);
  }
  const placement: Placement = { backend: "cuda", device: cuda.device?.name ?? null, whyNotCuda: null };
  const plan = await planOnGpu(checkpoint, { ...options, ...defaults }, freeBytes);
  return { ...plan, library: cuda.library, threads: 1, placement };
}

async function startEngine(
  model: Model,
  openingTokenizer: Promise<Tokenizer | undefined>,
  images: Omit<ImageConfig, "library"> | undefined,
  options: ResolvedOptions,
  backend: Backend,
): Promise<Engine> {
  const { graph, dynamicRope, vision } = model;
  const onGpu = backend.name === "cuda";
  const { placement, ...launch } = await (onGpu
    ? launchOnGpu(model, options, backend)
    : launchOnCpu(model, options, backend));
  const { layout } = launch;
  const overlap = onGpu && !options.eager;
  const heartbeat = createHeartbeat();
  const maxTokens = maxDraftTokens(options);
  const { worker, kernels, scheduling } = await startWorker(
    { ...launch, dynamicRope, vision, heartbeat, overlap, maxDraftTokens: maxTokens },
    openingTokenizer.then((opened) => opened?.vocabulary),
    options.onProgress,
  );
  if (options.maxBatchSize !== undefined && scheduling.maxBatchSize < options.maxBatchSize) {
    notify(
      options,
      `At most ${scheduling.maxBatchSize} sequences run at once, not ${options.maxBatchSize}, as memory holds no more ` +
        `recurrent states. For more, raise ${optionName("cacheMaxEntryCount")} or lower ${optionName("stateCacheMib")}.`,
    );
  }
  const tokenizer = await openingTokenizer;
  return new Engine({
    worker,
    heartbeat,
    watchdogTickMs: WATCHDOG_TICK_MS,
    tokenizer,
    replyFormat: tokenizer && new ReplyFormat(tokenizer, options, (message) => notify(options, message)),
    eosTokenIds: [...model.eosTokenIds, tokenizer?.eosTokenId].filter((id) => id !== undefined),
    suppressedTokenIds: model.suppressedTokenIds,
    dynamicRope,
    images: images && { ...images, library: launch.library },
    capacity: scheduling,
    info: {
      model: model.name,
      architecture: model.architecture,
      ...placement,
      kernels,
      threads: launch.threads,
      eager: !overlap,
      tp: layout.ranks,
      ...describeFormats(layout),
      weightBytes: layout.ranks * countWeightBytes(layout),
      blockSize: scheduling.blockSize,
      blockCount: scheduling.blockCount,
      blockBytes: layout.ranks * countBlockBytes(layout, scheduling.blockSize),
      cacheGroups: layout.cacheGroups.length,
      stateSlots: scheduling.stateSlots,
      stateSlotBytes: scheduling.stateSlots && layout.ranks * countStateBytes(layout),
      prefixCacheTokens: scheduling.prefixCacheTokens,
      maxBatchSize: scheduling.maxBatchSize,
      sessionLen: scheduling.sessionLen,
      vocabSize: graph.vocabSize,
      hiddenSize: graph.hiddenSize,
      imageMemoryBytes: scheduling.imageMemoryBytes,
      speculation: maxTokens
        ? { method: model.draft ? "draft_model" : "ngram", model: model.draft?.name, maxTokens }
        : undefined,
    },
  });
}
