import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import type { Api } from "../apis.ts";
import { type DatasetFile, indexFile } from "./file.ts";
import type { ReadingOptions } from "./source.ts";
import { isSyntheticDataset, parseSyntheticDataset, type SyntheticDataset } from "./synthetic.ts";

/** One text, sent as it is each time. */
export interface OnePrompt {
  kind: "prompt";
  name: string;
  text: string;
}

export type Dataset = DatasetFile | SyntheticDataset | OnePrompt;

/** What a load on a server sends unless told otherwise. */
export const DEFAULT_DATASET = "random:in=128,out=128";

/** Opens and checks a dataset. No tokenizer is needed, so a bad one is refused before any model is loaded. */
export async function openDataset(
  source: string,
  onProgress?: ProgressListener,
  options: ReadingOptions = {},
): Promise<Dataset> {
  if (!isSyntheticDataset(source)) return indexFile(source, onProgress, options);
  if (options.column !== undefined)
    throw new InputError(`--column needs a file, and ${source} is a synthetic dataset.`);
  return parseSyntheticDataset(source);
}

/** The APIs that the records were written for. Empty if they can go to any. Only a chat can have images. */
export function apisNamedBy(dataset: Dataset): Api[] {
  if (dataset.kind === "synthetic") return dataset.images ? ["chat"] : [];
  return dataset.kind === "file" ? [...dataset.summary.apis] : [];
}

export function hasImages(dataset: Dataset): boolean {
  return dataset.kind === "synthetic" ? Boolean(dataset.images) : dataset.kind === "file" && dataset.summary.hasImages;
}

/** Its records say when to send them. */
export function isTimed(dataset: Dataset): boolean {
  return dataset.kind === "trace"
    ? dataset.summary.starts.count > 0
    : dataset.kind === "file" && Boolean(dataset.times);
}

export function onePrompt(text: string): OnePrompt {
  if (text.trim() === "") throw new InputError("--prompt is blank. Give it a text, or leave it out.");
  return { kind: "prompt", name: "--prompt", text };
}
