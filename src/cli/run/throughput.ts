import { existsSync } from "node:fs";
import { type Dataset, openDataset } from "../../bench/datasets/dataset.ts";
import { isShape } from "../../bench/datasets/shape.ts";
import { runHere } from "../../bench/load/local.ts";
import { closedLoop } from "../../bench/load/plan.ts";
import type { RequestRecord } from "../../bench/record.ts";
import { environment } from "../../bench/report/environment.ts";
import { reportOf } from "../../bench/report/report.ts";
import type { Row } from "../../bench/report/text.ts";
import type { RunAbout } from "../../bench/saved/notes.ts";
import { InProcessTarget } from "../../bench/targets/in-process.ts";
import { counted, grouped } from "../../bench/words.ts";
import { limitsOf } from "../../bench/workload/length-filter.ts";
import type { Workload } from "../../bench/workload/types.ts";
import { buildWorkload } from "../../bench/workload/workload.ts";
import { type Engine, prepareEngine } from "../../engine/engine.ts";
import { isFile } from "../../engine/models/locate.ts";
import { InputError } from "../../errors.ts";
import { workloadOptionsOf } from "../flags/dataset.ts";
import { pipelineOptionsOf } from "../flags/engine.ts";
import { figureOptionsOf } from "../flags/results.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";
import { type ProgressDisplay, withProgress } from "../progress-display.ts";
import type { ThroughputFlags } from "../throughput.ts";
import { VERSION } from "../version.ts";
import { engineRows, engineUse, modelRow } from "./engine-rows.ts";
import { LiveFigures } from "./live-figures.ts";
import { RunOutputs, type RunResult } from "./outputs.ts";

interface Run {
  flags: ThroughputFlags;
  dataset: Dataset;
  workload: Workload;
  engine: Engine;
}

function looksLikeDataset(argument: string): boolean {
  return isShape(argument) || isFile(argument);
}

function refuseSwapped(dataset: string, model: string, { dummyWeights }: ThroughputFlags): void {
  // With dummy weights the model may be a file too, a lone config, and the dataset merely misspelt.
  if (dummyWeights && isFile(model) && !existsSync(dataset)) return;
  if (looksLikeDataset(model) && !looksLikeDataset(dataset)) {
    throw new InputError(
      `The arguments look swapped. The dataset comes first: llmbench throughput ${model} ${dataset}`,
    );
  }
}

async function measure({ flags, workload, engine }: Run, outputs: RunOutputs, display: ProgressDisplay) {
  const { temperature, topK, topP, seed, concurrency, streamOutput = false } = flags;
  const target = new InProcessTarget(engine, { temperature, topK, topP, seed, stream: streamOutput });
  const warmedUp = display.begin("Warming up");
  await target.warmUp(workload);
  warmedUp();

  const live = new LiveFigures(display, { requests: workload.count }, async (seconds) => {
    const { running, outputTokens } = await engine.stats();
    return `${grouped(running)} running, ${grouped(outputTokens)} tokens at ${grouped(outputTokens / seconds)}/s`;
  });
  const records: RequestRecord[] = [];
  const onRecord = (record: RequestRecord) => {
    records.push(record);
    outputs.record(record);
    live.add(record);
  };
  await runHere(workload, target, closedLoop(concurrency), { signal: interruptible(), onRecord }).finally(() =>
    live.finish(),
  );
  return records;
}

function settingsOf({ flags, dataset, workload, engine }: Run) {
  const { sessionLen, model } = engine.info;
  return {
    command: "throughput",
    model,
    dummyWeights: flags.dummyWeights ?? false,
    tokenizer: flags.tokenizer ?? null,
    dataset: dataset.name,
    workload: workload.fingerprint,
    numPrompts: workload.count,
    repeatedPrompts: workload.repeatedPrompts,
    ...(dataset.kind === "file" && { ...limitsOf(dataset, { ...flags, sessionLen }), shuffle: flags.shuffle }),
    concurrency: flags.concurrency,
    seed: flags.seed,
    temperature: flags.temperature,
    topK: flags.topK,
    topP: flags.topP,
    streamOutput: flags.streamOutput ?? false,
    numTokensPerIter: flags.numTokensPerIter ?? null,
    maxPrefillIters: flags.maxPrefillIters ?? null,
    maxErrorRate: flags.maxErrorRate,
  };
}

function aboutOf(run: Run): RunAbout {
  const { flags, dataset, workload, engine } = run;
  const { concurrency, maxErrorRate } = flags;
  const { maxBatchSize, model } = engine.info;
  const queueing = maxBatchSize < concurrency ? `, of which ${grouped(maxBatchSize)} run at once` : "";
  const setup: Row[] = [
    modelRow(engine.info, flags.dummyWeights),
    [
      "Workload",
      `${dataset.name}: ${counted(workload.count, "request")}, concurrency ${grouped(concurrency)}${queueing}`,
    ],
  ];
  const options = { ...figureOptionsOf(flags), maxErrorRate };
  return { model, dataset: dataset.name, concurrency, setup, settings: settingsOf(run), options };
}

async function resultOf(run: Run, records: RequestRecord[]): Promise<RunResult> {
  const { engine } = run;
  const about = aboutOf(run);
  // A halted engine has no counters. Its failed requests say why it halted.
  const stats = await engine.stats().catch(() => undefined);
  const options = { ...about.options, counters: stats };
  const report = reportOf(records, options);
  const use = stats && engineUse(engine.info, stats, report.durationS);
  return {
    ...about,
    report,
    options,
    target: engineRows(engine.info, use),
    context: {
      run: records[0]?.run,
      peakMemoryBytes: process.resourceUsage().maxRSS * 1024,
      engine: { info: engine.info, stats: use ?? null },
      settings: settingsOf(run),
      environment: { llmbench: VERSION, ...environment() },
    },
  };
}

export async function runThroughput(source: string, model: string, flags: ThroughputFlags): Promise<number> {
  const options = pipelineOptionsOf({ maxBatchSize: flags.concurrency, ...flags });
  const outputs = new RunOutputs(flags, source);
  refuseSwapped(source, model, flags);
  return withProgress(async (display) => {
    const onProgress = display.update;
    const dataset = await openDataset(source, onProgress, flags);
    const prepared = await prepareEngine(model, { ...options, onProgress });
    try {
      const { tokenizer, vocabSize, sessionLen } = prepared;
      const { numPrompts: count, seed } = flags;
      const sampling = { count, seed, ...workloadOptionsOf(flags) };
      const workload = await buildWorkload(dataset, { tokenizer, vocabSize, sessionLen, ...sampling, onProgress });
      for (const notice of workload.notices) log.warn(notice);

      const run = { flags, dataset, workload, engine: await prepared.start() };
      log.debug(`Engine: ${JSON.stringify(run.engine.info)}`);
      outputs.begin(aboutOf(run));
      return outputs.finish([await resultOf(run, await measure(run, outputs, display))]);
    } finally {
      await prepared.close();
    }
  });
}
