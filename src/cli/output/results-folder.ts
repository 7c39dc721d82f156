import { randomBytes } from "node:crypto";
import { accessSync, constants, mkdirSync, readdirSync } from "node:fs";
import { dirname, join, sep } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { DEFAULT_RESULTS_DIR, type KeepFlags } from "../flags/results.ts";
import { log } from "../log.ts";
import { causeOf, OutputFile } from "./file.ts";

const LONGEST_NAME = 40;

/** A name that is safe in a path. */
export function slugOf(title: string, longest = LONGEST_NAME): string {
  return [...title.replace(/[^\p{L}\p{N}_]+/gu, "-")].slice(0, longest).join("");
}

/** Starts with the UTC time, so that folders sort by age. */
export function nameFolder(title: string): string {
  const time = new Date().toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  return `${time}-${slugOf(title)}-${randomBytes(3).toString("hex")}`.replace(/-+/g, "-");
}

/** A new folder under `--results-dir` for one command's results and records. It is made for the first of its files. */
export class ResultsFolder {
  /** Undefined where nothing is kept. */
  #path: string | undefined;
  #isMade = false;

  constructor(command: string, { label, resultsDir, noSave }: KeepFlags) {
    if (noSave) return;
    this.#path = join(resultsDir ?? DEFAULT_RESULTS_DIR, nameFolder(label ?? command));
    if (resultsDir === undefined) return;
    try {
      mkdirSync(resultsDir, { recursive: true });
      accessSync(resultsDir, constants.W_OK);
    } catch (error) {
      throw new InputError(
        `Can't keep results in --results-dir ${resultsDir}: ${causeOf(error)}. Name another folder.`,
      );
    }
  }

  /** For the message that says what was saved. */
  get saved(): string | undefined {
    return this.#isMade && this.#path ? this.#path + sep : undefined;
  }

  /** A read-only working directory, as in a container, gets a warning and does not stop the run. */
  file(name: string): OutputFile | undefined {
    if (this.#path === undefined) return undefined;
    const path = join(this.#path, name);
    try {
      mkdirSync(dirname(path), { recursive: true });
      this.#isMade = true;
      return new OutputFile("the kept file", path);
    } catch (error) {
      log.warn(`This run is not kept in ${dirname(this.#path)}: ${causeOf(error)}. Give --results-dir, or --no-save.`);
      this.#path = undefined;
      return undefined;
    }
  }
}

/** Makes a folder that gets one file for each run. Files from before would be taken for this command's, so it must be empty. */
export function emptyFolder(flag: string, path: string): string {
  try {
    mkdirSync(path, { recursive: true });
    if (readdirSync(path).length === 0) return path;
  } catch (error) {
    throw new InputError(`Can't make the folder ${path} for ${flag}: ${messageOf(error)}.`);
  }
  throw new InputError(`The folder ${path} is not empty. Give ${flag} another, or empty it.`);
}
