import { existsSync, statSync } from "node:fs";
import type { Command } from "commander";
import { isStdinOrUrl } from "../../bench/datasets/local-file.ts";
import { isSyntheticDataset } from "../../bench/datasets/synthetic.ts";
import { DEFAULT_LIMITS } from "../../bench/workload/types.ts";
import { InputError } from "../../errors.ts";
import { integer, numberWhere, oneOf } from "./values.ts";

export const DATASET_HELP =
  "a file of prompts, conversations or a trace (- for stdin, or hf://datasets/...), or a synthetic dataset like random:in=512,out=128";

const turnCount = numberWhere(
  'a whole number from 1 to 10000, or "all"',
  (n) => Number.isInteger(n) && n >= 1 && n <= 1e4,
);
const turns = (text: string) => (text.toLowerCase() === "all" ? Infinity : turnCount(text));
const speed = numberWhere("a number from 0.001 to 1000000", (factor) => factor >= 1e-3 && factor <= 1e6);

export function addReadingFlags(command: Command): void {
  const { maxPromptLen, maxTotalLen } = DEFAULT_LIMITS;
  command
    .option("--column <name>", "the column (a name or a number) or JSON field that holds the prompts")
    .option("--image-dir <dir>", "look for images here first; otherwise they must be in the dataset's folder")
    .option("--time-unit <unit>", "s or ms: what a timestamp that is a bare number counts", oneOf(["s", "ms"]))
    .option("--max-prompt-len <n>", `skip longer prompts, in tokens (ShareGPT's default: ${maxPromptLen})`, integer(1))
    .option("--max-total-len <n>", `skip longer exchanges, in tokens (ShareGPT's default: ${maxTotalLen})`, integer(1));
}

export function addDatasetFlags(command: Command): void {
  addReadingFlags(command.optionsGroup("Dataset:"));
  command
    .option("--no-shuffle", "keep the file's order")
    .option("--repeat", "use prompts again when -n needs more")
    .option("--turns <n>", 'send up to n turns of each conversation, or "all"; -n then counts conversations', turns)
    .option("--speed <factor>", "replay recorded times so many times faster", speed)
    .option("--no-cache-bust", "send prompts unaltered, and expect hits in the prefix cache");
}

/** Arguments in the wrong order would fail as a missing file or an unknown hub id, which hides the cause. */
export function refuseSwappedDataset(command: string, dataset: string, model: string, dummyWeights = false): void {
  const isFile = (path: string) => existsSync(path) && !statSync(path).isDirectory();
  const looksLikeDataset = (argument: string) =>
    isSyntheticDataset(argument) || isStdinOrUrl(argument) || isFile(argument);
  // With dummy weights the model may be a file too (a config.json), and the dataset may just be misspelt.
  if (dummyWeights && isFile(model) && !existsSync(dataset)) return;
  if (!looksLikeDataset(model) || looksLikeDataset(dataset)) return;
  throw new InputError(`The arguments look swapped. The dataset comes first: llmbench ${command} ${model} ${dataset}`);
}
