import type { Command } from "commander";
import { namesServer } from "../bench/server-name.ts";
import { InputError } from "../errors.ts";
import { exitingWith } from "./exit.ts";
import { applyDefaults, copyFlags, refuseFlags } from "./flags/command.ts";
import { addDatasetFlags } from "./flags/dataset.ts";
import { addEngineFlags } from "./flags/engine.ts";
import { addGpuFlags } from "./flags/gpu.ts";
import { addLoadFlags } from "./flags/load.ts";
import { addResultFlags } from "./flags/results.ts";
import { addSamplingFlags, ENGINE_SAMPLING, warnOfUnusedSampling } from "./flags/sampling.ts";
import { addPromptFlags, addServerFlags } from "./flags/server.ts";
import { addCostFlags, addStepFlags } from "./flags/sweep.ts";
import { addVerifyFlags } from "./flags/verify.ts";
import type { SweepFlags } from "./run/sweep.ts";

const EXAMPLES = `
Examples:
  llmbench sweep --url http://localhost:8000 -c 1,2,4,8,16,32
  llmbench sweep --url http://localhost:8000 --slo ttft:500,tpot:50
  llmbench sweep --url http://localhost:8000 --slo ttft:1s --target-rate 100 --price-per-hour 4
  llmbench sweep --url http://localhost:8000 --slo mlperf-8b --duration 600 --dataset sharegpt.json
  llmbench sweep random:in=128,out=32 HuggingFaceTB/SmolLM2-135M-Instruct -c 1,4,16`;

export function addSweepCommand(program: Command): void {
  const command = program
    .command("sweep")
    .usage("(--url <url> | [dataset] <model>) [options]")
    .summary("Step the load, and find the most that meets a latency SLO")
    .description("Measure a server or the engine at several loads; report the knee, and the most load that meets --slo")
    .argument("[dataset]", "without --url: a file or a synthetic dataset, as for throughput")
    .argument("[model]", "without --url: a Hugging Face folder or hub id, run in this process")
    .addHelpText("after", EXAMPLES);
  addStepFlags(command);
  copyFlags(command, addLoadFlags, ["--ramp-to", "--runs", "--shard", "--start-at"]);
  addCostFlags(command);
  addGpuFlags(command);
  addVerifyFlags(command);
  command
    .optionsGroup("Results:")
    .option("--csv <file>", "a row a point, saved as the sweep goes", "./profile_sweep.csv")
    .option("--append", "add the rows to the CSV in place of replacing it")
    .option("--json <file>", "the answer, and every point's metrics")
    .option("--records <folder>", "a file of records for each point, for llmbench report")
    .option("--strict", "exit 1 on a suspect point too");
  copyFlags(command, (source) => addResultFlags(source, ""), ["--effective-rps"]);
  addSamplingFlags(command, {});
  const serverFlags = [addServerFlags, addPromptFlags]
    .flatMap((add) => copyFlags(command, add))
    .filter((name) => name !== "--tokenizer" && name !== "--dataset");
  copyFlags(command, addDatasetFlags, ["--speed"]);
  const engineFlags = copyFlags(command, (source) => addEngineFlags(source, "256, or the highest concurrency"));

  command.action(
    exitingWith(async (first: string | undefined, second: string | undefined, flags: SweepFlags) => {
      if (first !== undefined && namesServer(first))
        throw new InputError("A server is named by a flag: llmbench sweep --url URL.");
      if ((first === undefined) === (flags.url === undefined)) {
        throw new InputError("Name one target: a server, with --url URL, or a model, as llmbench sweep DATASET MODEL.");
      }
      if (second !== undefined && flags.dataset !== undefined)
        throw new InputError("The dataset is given twice. Drop --dataset.");
      if (first === undefined)
        refuseFlags(command, engineFlags, "sets up an engine in this process, not a server. Drop it.");
      else {
        refuseFlags(command, serverFlags, "is for a server, at --url. Drop it.");
        applyDefaults(command, ENGINE_SAMPLING);
      }
      warnOfUnusedSampling(command);
      const { runSweep } = await import("./run/sweep.ts");
      return runSweep(second ?? first, {
        ...command.opts<SweepFlags>(),
        dataset: second === undefined ? flags.dataset : first,
      });
    }),
  );
}
