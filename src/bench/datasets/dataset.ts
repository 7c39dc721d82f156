import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { type DatasetFile, indexFile, type ReadingOptions } from "./file.ts";
import { isShape, parseShape, type Shape } from "./shape.ts";

/** One text, sent as it is each time. */
export interface OnePrompt {
  kind: "prompt";
  name: string;
  text: string;
}

export type Dataset = DatasetFile | Shape | OnePrompt;

/** What a load on a server sends unless told otherwise. */
export const DEFAULT_DATASET = "random:in=128,out=128";

/** Checks a file or a shape. It needs no tokenizer, so a bad dataset is refused before any model is touched. */
export async function openDataset(
  source: string,
  onProgress?: ProgressListener,
  options: ReadingOptions = {},
): Promise<Dataset> {
  if (!isShape(source)) return indexFile(source, onProgress, options);
  if (options.column !== undefined) throw new InputError(`--column needs a file, and ${source} is a shape.`);
  return parseShape(source);
}

export function onePrompt(text: string): OnePrompt {
  if (text.trim() === "") throw new InputError("--prompt is blank. Give it a text, or leave it out.");
  return { kind: "prompt", name: "--prompt", text };
}
