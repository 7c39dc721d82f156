import { mkdirSync, readdirSync } from "node:fs";
import { listed } from "../../bench/words.ts";
import { InputError, messageOf } from "../../errors.ts";
import { log } from "../log.ts";
import type { OutputFile } from "./file.ts";

/** Writes to result files. One that fails is reported once, and spoils no other. */
export class Saver {
  readonly #written = new Set<OutputFile>();
  readonly #failed = new Set<OutputFile>();

  get hasFailed(): boolean {
    return this.#failed.size > 0;
  }

  attempt<File extends OutputFile>(file: File | undefined, write: (file: File) => void): void {
    if (!file || this.#failed.has(file)) return;
    try {
      write(file);
      this.#written.add(file);
    } catch (error) {
      this.#failed.add(file);
      log.error(messageOf(error));
    }
  }

  /** Names those of `files` that were saved, and the results folder, since it and the CSV are written unasked. */
  announce(files: (OutputFile | undefined)[], folder?: string): void {
    const paths = files.flatMap((file) =>
      file?.isRegular && this.#written.has(file) && !this.#failed.has(file) ? file.path : [],
    );
    if (folder) paths.push(folder);
    if (paths.length > 0) log.info(`Saved ${listed(paths)}`);
  }
}

/** Makes a folder for a file a run. Files from before would be taken for this command's, so it must be empty. */
export function emptyFolder(flag: string, path: string): string {
  try {
    mkdirSync(path, { recursive: true });
    if (readdirSync(path).length === 0) return path;
  } catch (error) {
    throw new InputError(`Can't make the folder ${path} for ${flag}: ${messageOf(error)}.`);
  }
  throw new InputError(`The folder ${path} is not empty. Give ${flag} another, or empty it.`);
}
