import { readdirSync } from "node:fs";
import { InputError } from "../errors.ts";
import { openFileLimit } from "../open-file-limit.ts";
import { counted, grouped } from "./words.ts";

/** For a thread's event loop and the modules that it loads. */
const FILES_A_THREAD = 10;
/** For result files, the tokenizer's thread and the server's metrics. */
const SPARE_FILES = 12;

export interface FileLimit {
  limit: number;
  needed: number;
}

export function fileLimitMessage({ limit, needed }: FileLimit): string {
  return (
    `This load needs ${counted(needed, "open file")}, and the limit is ${grouped(limit)}. ` +
    `Raise it with: ulimit -n ${needed}\nIf that is refused, the hard limit is too low, and root can raise it: ` +
    `sudo prlimit --pid $$ --nofile=${needed}:${needed}`
  );
}

export class FileLimitError extends InputError {
  readonly fileLimit: FileLimit;

  constructor(fileLimit: FileLimit) {
    super(`fd-limit: ${fileLimitMessage(fileLimit)}`);
    this.fileLimit = fileLimit;
  }
}

/**
 * Refuses a load that needs more open files than the limit allows, since its failures would look like the server's.
 * Returns how many connections fit.
 */
export function checkOpenFiles(connections: number, threads: number): number {
  const limit = openFileLimit();
  if (!Number.isFinite(limit)) return limit;
  const others = readdirSync("/dev/fd").length + threads * FILES_A_THREAD + SPARE_FILES;
  const needed = Math.max(connections, threads) + others;
  if (needed > limit) throw new FileLimitError({ limit, needed });
  return limit - others;
}
