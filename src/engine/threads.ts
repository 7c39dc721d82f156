import { Worker } from "node:worker_threads";
import { packagePath } from "../paths.ts";
import { checkAddressSpace } from "../system-memory.ts";

/** Each is an entry in `scripts/bundle.js`. */
type ThreadName = "engine" | "tokenizer" | "compiler" | "image";

/** The threads that every model needs. They are told of it later, so they can start before the model is known. */
const startedEarly = new Map<ThreadName, Worker>();

export function startThread(name: ThreadName, workerData?: unknown, heapMb?: number): Worker {
  const early = startedEarly.get(name);
  if (early) {
    startedEarly.delete(name);
    early.ref();
    return early;
  }
  return new Worker(packagePath(`dist/bundle/${name}-worker.cjs`), {
    workerData,
    // The host program's Node flags, such as --input-type or a loader, could stop the file from loading.
    execArgv: [],
    // These threads make only short-lived garbage, so the default young generation would waste 48 MB.
    resourceLimits: { maxYoungGenerationSizeMb: 6, maxOldGenerationSizeMb: heapMb },
  });
}

/** For a command that is about to load a model. The threads boot on other cores while it loads its own code. */
export function startThreadsEarly(): void {
  checkAddressSpace();
  for (const name of ["engine", "tokenizer"] as const) {
    const worker = startThread(name);
    startedEarly.set(name, worker);
    const isUnused = () => startedEarly.get(name) === worker;
    // One that fails is replaced, and the replacement's failure is reported.
    const forget = () => isUnused() && startedEarly.delete(name);
    worker.on("error", forget).on("exit", forget);
    // Node aborts if it exits while a thread is loading koffi, so it waits for the engine's `booted` message.
    if (name === "engine") worker.once("message", () => isUnused() && worker.unref());
    else worker.unref();
  }
}
