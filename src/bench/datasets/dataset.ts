import type { ProgressListener } from "../../progress.ts";
import { type DatasetFile, indexFile } from "./file.ts";
import { isShape, parseShape, type Shape } from "./shape.ts";

export type Dataset = DatasetFile | Shape;

/** Checks a file or a shape. It needs no tokenizer, so a bad dataset is refused before any model is touched. */
export async function openDataset(source: string, onProgress?: ProgressListener): Promise<Dataset> {
  return isShape(source) ? parseShape(source) : indexFile(source, onProgress);
}

/** What a load on a server sends unless told otherwise. */
export const DEFAULT_DATASET = "random:in=128,out=128";
