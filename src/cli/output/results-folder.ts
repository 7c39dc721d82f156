import { randomBytes } from "node:crypto";
import { accessSync, constants, mkdirSync } from "node:fs";
import { dirname, join, sep } from "node:path";
import { InputError } from "../../errors.ts";
import { DEFAULT_RESULTS_DIR, type KeepFlags } from "../flags/results.ts";
import { log } from "../log.ts";
import { causeOf, OutputFile } from "./file.ts";

const LONGEST_NAME = 40;

/** Starts with the UTC time, so that folders sort by age. */
function nameFolder(title: string): string {
  const time = new Date().toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  const words = [...title.replace(/[^\p{L}\p{N}_]+/gu, "-")].slice(0, LONGEST_NAME).join("");
  return `${time}-${words}-${randomBytes(3).toString("hex")}`.replace(/-+/g, "-");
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
