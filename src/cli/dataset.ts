import type { Command } from "commander";
import { exitingWith } from "./exit.ts";
import { addReadingFlags } from "./flags/dataset.ts";
import { integer } from "./flags/values.ts";
import type { DatasetCommandFlags } from "./run/dataset.ts";

const EXAMPLES = `
Examples:
  llmbench dataset sharegpt.json
  llmbench dataset questions.xlsx --column Question
  llmbench dataset sharegpt.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct`;

export function addDatasetCommand(program: Command): void {
  const command = program
    .command("dataset")
    .summary("Say how a dataset file is read")
    .description("Say how a dataset file is read: its records, why any are skipped, and its first request")
    .argument(
      "<file>",
      "prompts, conversations or a trace: JSON, JSON Lines, .csv, .xlsx, .txt or Parquet, gzipped or not, or an hf:// URL",
    )
    .option("--json <file>", "write {records, usable, skipped: {reason: count}}")
    .option("--tokenizer <model>", "apply the length filter too, with this folder's or hub id's tokenizer")
    .option("--max-tokens <n>", "the output length, in place of each record's own", integer(1))
    .addHelpText("after", EXAMPLES);
  addReadingFlags(command);
  command.action(
    exitingWith(async (file: string, flags: DatasetCommandFlags) => {
      const { runDataset } = await import("./run/dataset.ts");
      return runDataset(file, flags);
    }),
  );
}
