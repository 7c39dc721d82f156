import { Worker } from "node:worker_threads";
import { packagePath } from "../paths.ts";

/** Starts a thread on a compiled file of the engine. */
export function startThread(file: string, workerData: unknown): Worker {
  return new Worker(packagePath("dist/engine", file), {
    workerData,
    // The host's flags, such as --input-type or a loader, would stop the file from loading.
    execArgv: [],
    // These threads' garbage is short-lived, and the default young generation would grow to 48 MB for nothing.
    resourceLimits: { maxYoungGenerationSizeMb: 6 },
  });
}
