import { readdirSync } from "node:fs";
import { InputError } from "../../errors.ts";
import { fileLimitMessage } from "../report/findings/failures.ts";

/** For a thread's event loop and the modules that it loads. */
const FILES_A_THREAD = 10;
/** For result files, the tokenizer's thread and the server's metrics. */
const SPARE_FILES = 12;

export class FileLimitError extends InputError {
  readonly fileLimit: { limit: number; needed: number };

  constructor(fileLimit: FileLimitError["fileLimit"]) {
    super(`fd-limit: ${fileLimitMessage(fileLimit)}`);
    this.fileLimit = fileLimit;
  }
}

/** Undefined where there is none. Node has already raised the soft limit as far as the hard one. */
function openFileLimit(): number | undefined {
  const { userLimits } = process.report.getReport() as { userLimits?: { open_files?: { soft: number | string } } };
  const limit = userLimits?.open_files?.soft;
  return typeof limit === "number" ? limit : undefined;
}

/** Connections past the limit would fail here, and look like the server's errors. Gives how many there is room for. */
export function checkOpenFiles(connections: number, threads: number): number {
  const limit = openFileLimit();
  if (limit === undefined) return Number.POSITIVE_INFINITY;
  const others = readdirSync("/dev/fd").length + threads * FILES_A_THREAD + SPARE_FILES;
  const needed = Math.max(connections, threads) + others;
  if (needed > limit) throw new FileLimitError({ limit, needed });
  return limit - others;
}
