// A benchmark of the engine, in this process.

import type { Engine } from "../../engine/engine.ts";
import { prepareEngine } from "../../engine/loader.ts";
import type { EngineInfo, EngineStats, PipelineOptions, ResponseFormat, SpeculationStats } from "../../engine/types.ts";
import { InputError } from "../../errors.ts";
import { hasImages, openDataset } from "../datasets/dataset.ts";
import { type RunHooks, type Slice, sendFromThisThread } from "../load/driver.ts";
import { countClients, countInShard } from "../load/plan.ts";
import type { RunIdentity } from "../record.ts";
import { InProcessTarget } from "../targets/in-process.ts";
import { checkTextTarget } from "../targets/routing.ts";
import { counted, grouped, megabytes, percent, type Row } from "../words.ts";
import { resolveLengthLimits } from "../workload/length-filter.ts";
import type { Workload } from "../workload/types.ts";
import type { Monitor } from "./monitor.ts";
import { DEFAULT_ENGINE_CONCURRENCY, type EngineBenchmarkOptions } from "./options.ts";
import { type Benchmark, type PlannedRun, pickDatasetOptions, type TargetInfo, type TargetResult } from "./run.ts";
import { openReference } from "./verify/open-reference.ts";

type Options = EngineBenchmarkOptions & { responseFormat?: ResponseFormat | undefined };

function describeHardware({ backend, device, kernels, threads, eager, whyNotCuda, tp }: EngineInfo): string {
  if (backend === "cuda")
    return [backend, tp > 1 && `${tp} GPUs`, device, kernels, eager && "eager"].filter(Boolean).join(", ");
  return `${backend}, ${kernels}, ${counted(threads, "thread")}${tp > 1 ? ` in ${tp} ranks` : ""}${whyNotCuda ? `; ${whyNotCuda.summary}` : ""}`;
}

function describeSpeculation({ speculation }: EngineInfo): string {
  if (!speculation) return "";
  return `; drafts of up to ${counted(speculation.maxTokens, "token")} from ${speculation.model ?? "n-grams"}`;
}

/** Steps without a draft count too, so the last number is the gain from speculation over the whole run. */
function describeDrafts({ drafts, draftTokens, acceptedTokens }: SpeculationStats, outputTokens: number): string {
  if (drafts === 0) return "none, as no draft was expected to save time";
  const perStep = grouped(outputTokens / Math.max(outputTokens - acceptedTokens, 1), 2);
  return (
    `${percent(acceptedTokens / draftTokens)} of ${grouped(draftTokens)} accepted, ` +
    `${grouped(1 + acceptedTokens / drafts, 2)} tokens a step with a draft, ${perStep} over all steps`
  );
}

function describeModel(info: EngineInfo, dummyWeights: boolean): string {
  const cache = ["int8", "int4"].includes(info.cacheFormat) ? `, ${info.cacheFormat} cache` : "";
  return `${info.model} (${dummyWeights ? "dummy " : ""}${info.weightFormat}${cache}; ${describeHardware(info)}${describeSpeculation(info)})`;
}

/** The engine's counters over the timed run, with the metrics that follow from them. */
function summarizeStats(info: EngineInfo, stats: EngineStats | undefined, durationS: number) {
  if (!stats) {
    const rows: Row[] = [["Engine", "stopped during the run, so its counters are lost"]];
    return { rows, context: { engine: { info, stats: null } } };
  }
  const busyMs = info.backend === "cpu" ? stats.executorMs : stats.deviceMs;
  // After Ctrl-C, the last step can outlast the last request.
  const executorBusyShare = durationS > 0 ? Math.min(1, busyMs / 1000 / durationS) : null;
  const peakBlockBytes = stats.peakUsedBlocks * info.blockBytes;
  const { peakUsedStateSlots = 0 } = stats;
  const peakStateBytes = peakUsedStateSlots * (info.stateSlotBytes ?? 0);
  const peakCacheBytes = peakBlockBytes + peakStateBytes;
  const busy = executorBusyShare === null ? "-" : percent(executorBusyShare);
  const blocks = `${grouped(stats.peakUsedBlocks)} of ${counted(info.blockCount, "block")}`;
  const rows: Row[] = [
    ["Executor busy", `${busy} of the run, in ${counted(stats.steps, "step")}`],
    ["Preemptions", grouped(stats.preemptions)],
    [
      "Peak cache use",
      `${blocks} (${megabytes(peakBlockBytes)}); requests held at most ${grouped(stats.peakHeldBlocks)}`,
    ],
  ];
  if (stats.speculation) rows.unshift(["Draft tokens", describeDrafts(stats.speculation, stats.outputTokens)]);
  if (info.stateSlots) {
    const slots = `${grouped(peakUsedStateSlots)} of ${counted(info.stateSlots, "slot")}`;
    rows.push(["Peak recurrent state", `${slots} (${megabytes(peakStateBytes)}), snapshots included`]);
  }
  return { rows, context: { engine: { info, stats: { ...stats, executorBusyShare, peakCacheBytes } } } };
}

function sliceOf(workload: Workload, { from, to }: Slice): Workload {
  return { ...workload, count: to - from, requestAt: (index) => workload.requestAt(from + index) };
}

async function sendToEngine(
  engine: Engine,
  { workload, plan }: PlannedRun,
  { temperature, topK, topP, responseFormat, streamOutput: stream = false }: Options,
  hooks: RunHooks,
): Promise<TargetResult> {
  const target = new InProcessTarget(engine, { temperature, topK, topP, responseFormat, seed: plan.seed, stream });
  await target.warmUp(workload);
  const engineHooks: RunHooks = {
    ...hooks,
    async onWarmedUp(failures) {
      if (plan.warmUp > 0) await engine.reset();
      await hooks.onWarmedUp?.(failures);
    },
  };
  const expectations = responseFormat && { expectsShortOutput: true };
  let identity: RunIdentity | undefined;
  for await (const slice of hooks.slices ?? [{ from: 0, to: workload.count }]) {
    // Each slice has its own signal, so that listeners do not pile up on the run's.
    const ownHooks = {
      ...(identity ? { onRecord: hooks.onRecord, onSampled: hooks.onSampled } : engineHooks),
      signal: AbortSignal.any([hooks.signal]),
    };
    const ownPlan = identity ? { ...plan, warmUp: 0 } : plan;
    const sent = await sendFromThisThread(sliceOf(workload, slice), target, ownPlan, ownHooks, expectations);
    identity ??= sent;
  }
  // An engine that has halted has no counters. Its failed requests say why it halted.
  const stats = await engine.stats().catch(() => undefined);
  return {
    identity: identity as RunIdentity,
    conditions: { ...(engine.info.backend === "cuda" && { gpu: { count: engine.info.tp } }), counters: stats },
    summarize: ({ durationS }) => summarizeStats(engine.info, stats, durationS),
  };
}

/**
 * Makes every quick check of the dataset and the model. Each run then loads the weights into a fresh engine.
 * `prepare` may be that of another build.
 */
export async function openEngineBenchmark(
  model: string,
  engineOptions: PipelineOptions,
  options: Options,
  monitor: Monitor,
  prepare = prepareEngine,
): Promise<Benchmark> {
  const { onProgress } = monitor;
  const dataset = await openDataset(options.dataset, onProgress, options);
  const prepared = await prepare(model, { ...engineOptions, onProgress });
  const { vocabSize, sessionLen } = prepared;
  const tokenizer = await prepared.tokenizer;
  // Only a chat template can place images, so the prompts are then chats.
  const form = hasImages(dataset) ? "messages" : "ids";
  if (form === "messages" && !(prepared.takesImages && tokenizer?.hasChatTemplate)) {
    await prepared.close();
    const lack = prepared.takesImages
      ? "has no chat template to place them. Add --tokenizer"
      : "takes only text. Use a vision model";
    throw new InputError(`The dataset has images, and ${model} ${lack}.`);
  }
  const reference = await openReference(options, monitor).catch(async (error) => {
    await prepared.close();
    throw error;
  });
  const reusesFile = options.reusesRecords && dataset.kind === "file";

  function describeEngine(engine: Engine, { workload, plan }: PlannedRun): TargetInfo {
    const { info } = engine;
    const { dummyWeights = false } = engineOptions;
    const queues = info.maxBatchSize < countInShard(countClients(plan, workload), plan.shard);
    const limits = dataset.kind === "file" && resolveLengthLimits(dataset, { ...options, sessionLen: info.sessionLen });
    return {
      model: info.model,
      heading: [["Model", describeModel(info, dummyWeights)]],
      loadNote: queues ? `, of which ${grouped(info.maxBatchSize)} run at once` : "",
      settings: {
        command: "throughput",
        dummyWeights,
        ...(engineOptions.revision && { revision: engineOptions.revision }),
        tokenizer: engineOptions.tokenizer ?? null,
        ...(limits && { ...limits, shuffle: options.shuffle }),
        column: options.column,
        temperature: options.temperature,
        topK: options.topK,
        topP: options.topP,
        ...(options.responseFormat && { responseFormat: options.responseFormat }),
        streamOutput: options.streamOutput ?? false,
        numTokensPerIter: engineOptions.numTokensPerIter ?? null,
        maxPrefillIters: engineOptions.maxPrefillIters ?? null,
      },
      async describeActivity(seconds) {
        const { running, outputTokens } = await engine.stats();
        return `${grouped(running)} running, ${grouped(outputTokens)} tokens at ${grouped(outputTokens / seconds)}/s`;
      },
    };
  }

  return {
    dataset,
    defaultConcurrency: DEFAULT_ENGINE_CONCURRENCY,
    workloadOptions: () => ({
      ...pickDatasetOptions(options),
      form,
      tokenizer,
      vocabSize,
      sessionLen,
      remote: reusesFile,
    }),
    async send(run, begin) {
      const { uses } = run.workload;
      const parts = uses.parts.filter((type) => type !== "image_url");
      const workloadChanges = checkTextTarget({ ...uses, parts }, "the in-process engine");
      const engine = await prepared.start();
      monitor.debug(`Engine: ${JSON.stringify(engine.info)}`);
      try {
        await engine.checkFormat(options.responseFormat);
        const result = await sendToEngine(engine, run, options, begin(describeEngine(engine, run)));
        return { ...result, conditions: { ...result.conditions, workloadChanges } };
      } finally {
        await engine.close();
      }
    },
    verifiable: reference && {
      reference,
      greedyFields: [{ fields: {}, turnsPenaltiesOff: true }],
      describeRequests: () => ({ extraBody: {}, ignoreEos: true }),
      // An engine of its own keeps these requests out of the run's counters and cache.
      async openTarget() {
        const engine = await prepared.start();
        const target = new InProcessTarget(engine, { seed: 0, stream: false });
        return Object.assign(target, { close: () => engine.close() });
      },
      redact: (message) => message,
    },
    async close() {
      await Promise.all([prepared.close(), reference?.close()]);
    },
  };
}
