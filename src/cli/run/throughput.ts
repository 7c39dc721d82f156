import { existsSync } from "node:fs";
import { isShape } from "../../bench/datasets/shape.ts";
import { isFile } from "../../engine/models/locate.ts";
import { InputError } from "../../errors.ts";
import type { EngineFlags } from "../flags/engine.ts";
import { DEFAULT_ENGINE_CONCURRENCY } from "../flags/load.ts";
import { openEngine } from "../measure/engine-subject.ts";
import { runAndReport } from "../measure/runs.ts";
import type { ThroughputFlags } from "../throughput.ts";

function looksLikeDataset(argument: string): boolean {
  return isShape(argument) || isFile(argument);
}

export function refuseSwapped(command: string, dataset: string, model: string, { dummyWeights }: EngineFlags): void {
  // With dummy weights the model may be a file too, a lone config, and the dataset merely misspelt.
  if (dummyWeights && isFile(model) && !existsSync(dataset)) return;
  if (looksLikeDataset(model) && !looksLikeDataset(dataset)) {
    throw new InputError(
      `The arguments look swapped. The dataset comes first: llmbench ${command} ${model} ${dataset}`,
    );
  }
}

export function runThroughput(source: string, model: string, flags: ThroughputFlags): Promise<number> {
  refuseSwapped("throughput", source, model, flags);
  const { concurrency = DEFAULT_ENGINE_CONCURRENCY, maxBatchSize = concurrency } = flags;
  return runAndReport(flags, source, (display) => openEngine(source, model, { ...flags, maxBatchSize }, display));
}
