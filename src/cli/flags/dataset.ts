import type { Command } from "commander";
import { DEFAULT_LIMITS, type LengthLimits } from "../../bench/workload/types.ts";
import { integer } from "./values.ts";

export interface DatasetFlags extends Partial<LengthLimits> {
  shuffle: boolean;
  repeat?: boolean;
}

export function addLengthFlags(command: Command): void {
  const { maxPromptLen, maxTotalLen } = DEFAULT_LIMITS;
  command
    .option("--max-prompt-len <n>", `skip longer prompts, in tokens (default: ${maxPromptLen})`, integer(1))
    .option("--max-total-len <n>", `skip longer exchanges, in tokens (default: ${maxTotalLen})`, integer(1));
}

export function addDatasetFlags(command: Command): void {
  addLengthFlags(command.optionsGroup("Dataset:"));
  command.option("--no-shuffle", "keep the file's order").option("--repeat", "use prompts again when -n needs more");
}
