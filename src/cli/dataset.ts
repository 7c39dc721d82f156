import type { Command } from "commander";
import type { LengthLimits } from "../bench/workload/types.ts";
import { exitingWith } from "./exit.ts";
import { addLengthFlags } from "./flags/dataset.ts";

export interface DatasetCommandFlags extends Partial<LengthLimits> {
  tokenizer?: string;
  json?: string;
}

const EXAMPLES = `
Examples:
  llmbench dataset sharegpt.json
  llmbench dataset sharegpt.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct`;

export function addDatasetCommand(program: Command): void {
  const command = program
    .command("dataset")
    .summary("Say how a dataset file is read")
    .description("Say how a dataset file is read: its records, and why any are skipped")
    .argument("<file>", "a ShareGPT file (JSON or JSON Lines)")
    .option("--json <file>", "write {records, usable, skipped: {reason: count}}")
    .option("--tokenizer <model>", "apply the length filter too, with this folder's or hub id's tokenizer")
    .addHelpText("after", EXAMPLES);
  addLengthFlags(command);
  command.action(
    exitingWith(async (file: string, flags: DatasetCommandFlags) => {
      const { runDataset } = await import("./run/dataset.ts");
      return runDataset(file, flags);
    }),
  );
}
