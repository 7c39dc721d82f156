import type { PipelineOptions } from "../types.ts";

export type HubOptions = Pick<PipelineOptions, "revision" | "signal" | "onProgress" | "onNotice">;

/** A model's files, in a folder or on the hub. */
export interface Source {
  /** As the user named it. */
  name: string;
  /** Where the files are, or will be once fetched. */
  folder: string;
  has(file: string): Promise<boolean>;
  /** The top-level files. */
  list(): Promise<string[]>;
  /** Puts files that it `has` into `folder`. */
  fetch(files: readonly string[]): Promise<void>;
}
