import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { RECORD_START } from "../record.ts";

/** Records and results from before format 1 carry the same version number, but their `run` has no `load`. */
export function refuseOldFormat(saved: unknown, source: string): void {
  if (!isObject(saved) || !isObject(saved.run) || saved.run.id === undefined || saved.run.load !== undefined) return;
  throw new InputError(
    `${source} has no "run.load", so it was saved before format 1, the oldest that llmbench reads. ` +
      "Run the benchmark again.",
  );
}

export function unreadable(path: string, error: unknown): InputError {
  const isMissing = (error as NodeJS.ErrnoException).code === "ENOENT";
  return new InputError(`Can't read ${path}: ${isMissing ? "there is no such file" : messageOf(error)}.`);
}

export function listFolder(folder: string): string[] {
  const names = readdirSync(folder).filter((name) => !name.startsWith("."));
  return names.sort(new Intl.Collator("en", { numeric: true }).compare).map((name) => join(folder, name));
}

/** The file itself, or those of a folder that have the extension and are not hidden. `fix` is told if there are none. */
export function savedFiles(path: string, extension: string, fix: string): string[] {
  let files: string[];
  try {
    if (!statSync(path).isDirectory()) return [path];
    files = listFolder(path).filter((each) => each.toLowerCase().endsWith(extension));
  } catch (error) {
    throw unreadable(path, error);
  }
  if (files.length === 0) throw new InputError(`The folder ${path} has no ${extension} file. ${fix}`);
  return files;
}

/** What `--json` wrote: a run's result, which has no `kind`, or a sweep or a comparison. Only its head is checked. */
export interface SavedJson {
  schema: 1;
  kind?: string;
}

export function readSavedJson(path: string): SavedJson {
  let text: string;
  try {
    text = new TextDecoder().decode(readFileSync(path));
  } catch (error) {
    throw unreadable(path, error);
  }
  const refusal = (cause: string) => new InputError(`${path} ${cause}. Give a file that llmbench saved with --json.`);
  let saved: Partial<SavedJson> | null;
  try {
    saved = JSON.parse(text);
  } catch {
    if (text.startsWith(RECORD_START)) throw refusal("holds records; llmbench report --json makes a result of them");
    throw refusal(text.trim() === "" ? "is empty" : "is not JSON in UTF-8, or is cut off");
  }
  if (saved?.schema === undefined) throw refusal("is not a result of llmbench");
  if (saved.schema !== 1) {
    throw new InputError(
      `${path} has schema ${JSON.stringify(saved.schema)}, and this version reads 1. Update llmbench.`,
    );
  }
  return saved as SavedJson;
}
