// Sorts the paths that `report` is given into records, saved JSON and everything else.
import { closeSync, existsSync, lstatSync, openSync, readSync, realpathSync, statSync } from "node:fs";
import { basename, extname, join } from "node:path";
import { InputError } from "../../errors.ts";
import { RECORD_START } from "../record.ts";
import { listFolder, unreadable } from "./files.ts";
import { STDIN } from "./record-file.ts";

export interface FoundFile {
  path: string;
  kind: "records" | "json" | "other";
  /** It lay in a folder, so the user may not have meant it. */
  wasFound: boolean;
}

/** It has all of an experiment's runs. The folders beside it may still hold runs that have since been replaced. */
const EXPERIMENT = "experiment.json";
const MOST_DEPTH = 5;
const MOST_FILES = 20_000;

function readHead(path: string): string {
  const descriptor = openSync(path, "r");
  try {
    const head = Buffer.alloc(64);
    return new TextDecoder().decode(head.subarray(0, readSync(descriptor, head)));
  } finally {
    closeSync(descriptor);
  }
}

/** A named file that is not saved JSON is read as records, whatever its name, since it may be a pod's log. */
function classify(path: string, wasFound: boolean): FoundFile["kind"] {
  const extension = extname(path).toLowerCase();
  const otherwise = wasFound ? "other" : "records";
  if (wasFound && extension !== ".json" && extension !== ".jsonl") return "other";
  if (!statSync(path, { throwIfNoEntry: !wasFound })?.isFile()) return otherwise;
  const head = readHead(path).trimStart();
  if (head.startsWith(RECORD_START)) return "records";
  // A tool that sorts keys moves "schema" from the top.
  if (/^\{\s*"schema"/.test(head) || (extension === ".json" && /^\{\s*"(?!v")/.test(head))) return "json";
  return extension === ".jsonl" ? "records" : otherwise;
}

function* walk(path: string, depth: number): Generator<FoundFile> {
  const wasFound = depth > 0;
  try {
    // Links in a folder could lead back to it.
    if (!(wasFound ? lstatSync : statSync)(path).isDirectory())
      yield { path, wasFound, kind: classify(path, wasFound) };
    else if (depth > MOST_DEPTH || (wasFound && basename(path) === "node_modules"))
      yield { path, wasFound, kind: "other" };
    else if (existsSync(join(path, EXPERIMENT)) && /^\{\s*"schema"/.test(readHead(join(path, EXPERIMENT))))
      yield* walk(join(path, EXPERIMENT), depth + 1);
    else for (const entry of listFolder(path)) yield* walk(entry, depth + 1);
  } catch (error) {
    if (!wasFound) throw unreadable(path, error);
    yield { path, wasFound, kind: "other" };
  }
}

/** Folders are searched with the folders in them. `output` is about to be replaced, so it is not taken from one. */
export function findSavedFiles(paths: string[], output?: string): FoundFile[] {
  const replaced =
    output !== undefined && output !== STDIN && existsSync(output) && statSync(output).isFile() && realpathSync(output);
  const files: FoundFile[] = [];
  for (const path of paths) {
    for (const file of path === STDIN ? [{ path, kind: "records" as const, wasFound: false }] : walk(path, 0)) {
      if (file.wasFound && file.kind === "json" && realpathSync(file.path) === replaced) continue;
      if (files.push(file) > MOST_FILES)
        throw new InputError(`${path} has over ${MOST_FILES} files. Name the folders that hold the runs.`);
    }
  }
  return files;
}
