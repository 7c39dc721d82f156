import type { Command } from "commander";
import { exitingWith } from "./exit.ts";
import { addFileFlags, DEFAULT_RESULTS_DIR } from "./flags/results.ts";
import { someText } from "./flags/values.ts";
import type { ExperimentFlags } from "./run/experiment.ts";

const EXAMPLES = `
The file is YAML. Under a workload or a load, a key is the long name of a flag of "llmbench stress":
  slo: ttft:500,tpot:50
  runs: 3
  servers:
    - label: vllm-{seqs}
      command: [vllm, serve, my/model, --port, "{port}", --max-num-seqs, "{seqs}"]
      matrix: { seqs: [64, 256] }
    - { label: staging, url: "https://llm.example.com", api-key: "\${STAGING_KEY}" }
  workloads:
    - { label: chat, dataset: "random:in=512,out=128" }
  loads:
    - { concurrency: [1, 8, 32], num-prompts: 64 }

Examples:
  llmbench run bake-off.yaml --dry-run
  llmbench run bake-off.yaml --html bake-off.html`;

export function addRunCommand(program: Command): void {
  const command = program
    .command("run")
    .usage("<file> [options]")
    .summary("Run an experiment of servers x workloads x loads, and say which is best")
    .description(
      "Run every server of a YAML file at each workload and load, and say which is best. It resumes if run again",
    )
    .argument("<file>", "the experiment; its paths are relative to it")
    .option("--dry-run", "check the file and list its runs; start and send nothing")
    .option("--fresh", "measure finished runs again too")
    .addHelpText("after", EXAMPLES);
  addFileFlags(command);
  command
    .option(
      "--results-dir <folder>",
      `the file's runs and logs get a folder here (default: ${DEFAULT_RESULTS_DIR})`,
      someText,
    )
    .option("--strict", "exit 1 on a suspect run too")
    .action(
      exitingWith(async (path: string, flags: ExperimentFlags) => {
        const ownFlags = command.options.map((option) => option.name());
        return (await import("./run/experiment.ts")).runExperimentFile(path, flags, ownFlags);
      }),
    );
}
