import type { Command } from "commander";
import { DEFAULT_COUNT } from "../bench/workload/types.ts";
import { exitingWith } from "./exit.ts";
import { addDatasetFlags, DATASET_HELP, type DatasetFlags } from "./flags/dataset.ts";
import { addEngineFlags, type EngineFlags } from "./flags/engine.ts";
import { addResultFlags, type ResultFlags } from "./flags/results.ts";
import { addSamplingFlags, type SamplingFlags, warnOfIdleSampling } from "./flags/sampling.ts";
import { integer, seed } from "./flags/values.ts";

export interface ThroughputFlags extends DatasetFlags, SamplingFlags, EngineFlags, ResultFlags {
  concurrency: number;
  numPrompts?: number;
  seed: number;
  streamOutput?: boolean;
}

const EXAMPLES = `
Examples:
  llmbench throughput sharegpt.json HuggingFaceTB/SmolLM2-135M-Instruct -n 64
  llmbench throughput random:in=512,out=128 ./model --dummy-weights -c 32 -n 128
  llmbench throughput sharegpt.jsonl ./model --json run.json --records run.jsonl`;

export function addThroughputCommand(program: Command): void {
  const command = program
    .command("throughput")
    .summary("Benchmark the engine on a dataset")
    .description("Run a dataset through the engine, and report latency and throughput")
    .argument("<dataset>", DATASET_HELP)
    .argument("<model>", "a Hugging Face folder or hub id")
    .optionsGroup("Load:")
    .option("-c, --concurrency <n>", "requests in flight", integer(1), 256)
    .option("-n, --num-prompts <n>", `requests in all (default: ${DEFAULT_COUNT}, or all the file has)`, integer(1))
    .option("--seed <n>", "picks the prompts, and seeds sampling", seed, 0)
    .option("--stream-output", "use the pipeline's streaming call, not its batch call")
    .addHelpText("after", EXAMPLES);
  addDatasetFlags(command);
  addSamplingFlags(command, { temperature: 0.8, topK: 1, topP: 0.8 });
  addResultFlags(command, "./profile_throughput.csv");
  addEngineFlags(command, "the concurrency");
  command.action(
    exitingWith(async (dataset: string, model: string, flags: ThroughputFlags) => {
      warnOfIdleSampling(command, ["temperature", "topK", "topP"]);
      const { runThroughput } = await import("./run/throughput.ts");
      return runThroughput(dataset, model, flags);
    }),
  );
}
