// Two arguments in the wrong order would fail as a missing file or an unknown hub id, which hides the cause.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { isSyntheticDataset } from "../../bench/datasets/synthetic.ts";
import { isFile } from "../../engine/models/locate.ts";
import { InputError } from "../../errors.ts";
import type { EngineFlags } from "../flags/engine.ts";

const OWNER_AND_NAME = /^\S+\/\S+$/;

function looksLikeDataset(argument: string): boolean {
  return isSyntheticDataset(argument) || isFile(argument);
}

export function refuseSwappedDataset(
  command: string,
  dataset: string,
  model: string,
  { dummyWeights }: EngineFlags,
): void {
  // With dummy weights the model may be a file too, a lone config, and the dataset merely misspelt.
  if (dummyWeights && isFile(model) && !existsSync(dataset)) return;
  if (looksLikeDataset(model) && !looksLikeDataset(dataset)) {
    throw new InputError(
      `The arguments look swapped. The dataset comes first: llmbench ${command} ${model} ${dataset}`,
    );
  }
}

export function refuseSwappedPrompt(model: string, texts: string[]): void {
  if (existsSync(model) || OWNER_AND_NAME.test(model)) return;
  const folder = texts.find((text) => text !== "" && existsSync(join(text, "config.json")));
  // A single word may be a hub id, as gpt2 is.
  const misplaced = folder ?? (/\s/.test(model) ? texts.find((text) => OWNER_AND_NAME.test(text)) : undefined);
  if (misplaced !== undefined) {
    throw new InputError(`The arguments look swapped. The model comes first: llmbench generate ${misplaced} PROMPT`);
  }
}
