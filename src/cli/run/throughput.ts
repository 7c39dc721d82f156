import { DEFAULT_ENGINE_CONCURRENCY } from "../flags/load.ts";
import { openEngine } from "../measure/engine-subject.ts";
import { runAndReport } from "../measure/runs.ts";
import type { ThroughputFlags } from "../throughput.ts";
import { refuseSwappedDataset } from "./swapped.ts";

export function runThroughput(source: string, model: string, flags: ThroughputFlags): Promise<number> {
  refuseSwappedDataset("throughput", source, model, flags);
  const { concurrency = DEFAULT_ENGINE_CONCURRENCY, maxBatchSize = concurrency } = flags;
  return runAndReport(flags, source, (display) => openEngine(source, model, { ...flags, maxBatchSize }, display));
}
