import { type Dataset, openDataset } from "../../bench/datasets/dataset.ts";
import type { RunHooks } from "../../bench/load/hooks.ts";
import { runHere } from "../../bench/load/local.ts";
import { clientsOf, type LoadPlan, shareOf } from "../../bench/load/plan.ts";
import { InProcessTarget } from "../../bench/targets/in-process.ts";
import { grouped } from "../../bench/words.ts";
import { limitsOf } from "../../bench/workload/length-filter.ts";
import type { Workload } from "../../bench/workload/types.ts";
import type { Engine } from "../../engine/engine.ts";
import { prepareEngine } from "../../engine/loader.ts";
import { type DatasetFlags, workloadOptionsOf } from "../flags/dataset.ts";
import { type EngineFlags, pipelineOptionsOf } from "../flags/engine.ts";
import { DEFAULT_ENGINE_CONCURRENCY } from "../flags/load.ts";
import type { SamplingFlags } from "../flags/sampling.ts";
import { log } from "../log.ts";
import type { ProgressDisplay } from "../progress-display.ts";
import { engineRows, engineUse, modelRow } from "./engine-rows.ts";
import type { Ran, Stage, Subject } from "./subject.ts";

export interface EngineSubjectFlags extends EngineFlags, DatasetFlags, SamplingFlags {
  streamOutput?: boolean;
}

interface Staged {
  flags: EngineSubjectFlags;
  dataset: Dataset;
  workload: Workload;
  plan: LoadPlan;
  engine: Engine;
}

function settingsOf({ flags, dataset, engine }: Staged) {
  const { sessionLen } = engine.info;
  return {
    command: "throughput",
    dummyWeights: flags.dummyWeights ?? false,
    tokenizer: flags.tokenizer ?? null,
    ...(dataset.kind === "file" && { ...limitsOf(dataset, { ...flags, sessionLen }), shuffle: flags.shuffle }),
    temperature: flags.temperature,
    topK: flags.topK,
    topP: flags.topP,
    streamOutput: flags.streamOutput ?? false,
    numTokensPerIter: flags.numTokensPerIter ?? null,
    maxPrefillIters: flags.maxPrefillIters ?? null,
  };
}

async function run(staged: Staged, hooks: RunHooks): Promise<Ran> {
  const { flags, workload, plan, engine } = staged;
  const { info } = engine;
  const { temperature, topK, topP, streamOutput: stream = false } = flags;
  const target = new InProcessTarget(engine, { temperature, topK, topP, seed: plan.seed, stream });
  await target.warmUp(workload);
  const identity = await runHere(workload, target, plan, {
    ...hooks,
    async onWarmedUp(failures) {
      if (plan.warmUp > 0) await engine.reset();
      await hooks.onWarmedUp?.(failures);
    },
  });
  // A halted engine has no counters. Its failed requests say why it halted.
  const stats = await engine.stats().catch(() => undefined);
  return {
    identity,
    circumstances: { counters: stats },
    counts({ durationS }) {
      const use = stats && engineUse(info, stats, durationS);
      return { rows: engineRows(info, use), context: { engine: { info, stats: use ?? null } } };
    },
  };
}

function stageOf(staged: Staged): Stage {
  const { flags, workload, plan, engine } = staged;
  const { model, maxBatchSize } = engine.info;
  const queues = maxBatchSize < shareOf(clientsOf(plan, workload), plan.shard);
  log.debug(`Engine: ${JSON.stringify(engine.info)}`);
  return {
    model,
    heading: [modelRow(engine.info, flags.dummyWeights)],
    loadNote: queues ? `, of which ${grouped(maxBatchSize)} run at once` : "",
    settings: settingsOf(staged),
    run: (hooks) => run(staged, hooks).finally(() => engine.close()),
    async activity(seconds) {
      const { running, outputTokens } = await engine.stats();
      return `${grouped(running)} running, ${grouped(outputTokens)} tokens at ${grouped(outputTokens / seconds)}/s`;
    },
  };
}

/** Makes every quick check of the dataset and the model. Weights are loaded for each run, into a fresh engine. */
export async function openEngine(
  source: string,
  model: string,
  flags: EngineSubjectFlags,
  { update: onProgress }: ProgressDisplay,
): Promise<Subject> {
  const options = pipelineOptionsOf(flags);
  const dataset = await openDataset(source, onProgress, flags);
  const prepared = await prepareEngine(model, { ...options, onProgress });
  const { vocabSize, sessionLen } = prepared;
  const tokenizer = await prepared.tokenizer;
  return {
    dataset,
    defaultConcurrency: DEFAULT_ENGINE_CONCURRENCY,
    workloadOptions: () => ({ ...workloadOptionsOf(flags), tokenizer, vocabSize, sessionLen }),
    stage: async (workload, plan) => stageOf({ flags, dataset, workload, plan, engine: await prepared.start() }),
    close: () => prepared.close(),
  };
}
