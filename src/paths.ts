import { join } from "node:path";
import { Worker } from "node:worker_threads";

/** The path of a file in this package. It works from `src/` and `dist/`, since both are directly under the root. */
export function packagePath(...parts: string[]): string {
  return join(import.meta.dirname, "..", ...parts);
}

/** Starts a worker thread. `file` is a compiled file, relative to `dist/engine`. */
export function startThread(file: string, workerData: unknown, heapMb?: number): Worker {
  return new Worker(packagePath("dist/engine", file), {
    workerData,
    // The host program's Node flags, such as --input-type or a loader, could stop the file from loading.
    execArgv: [],
    // These threads make only short-lived garbage, so the default young generation would waste 48 MB.
    resourceLimits: { maxYoungGenerationSizeMb: 6, maxOldGenerationSizeMb: heapMb },
  });
}
