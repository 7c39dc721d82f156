import type { Worker } from "node:worker_threads";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { CudaProblem } from "../native/cuda/problem.ts";
import type { Vocabulary } from "../text/vocabulary.ts";
import { startThread } from "../threads.ts";
import type { Loaded, StartMessage, StartOrder, WorkerSetup } from "./messages.ts";

function whenLoaded(worker: Worker, onProgress: ProgressListener | undefined): Promise<Loaded> {
  return new Promise((resolve, reject) => {
    worker.on("message", (message: StartMessage) => {
      if (message.kind === "booted") return;
      try {
        if (message.kind === "progress") onProgress?.(message.progress);
        else if (message.kind === "ready") resolve(message);
        else if (message.cudaProblem) reject(new CudaProblem(message.cudaProblem, message.error));
        else reject(new InputError(message.error));
      } catch (error) {
        reject(error);
      }
    });
  });
}

/** Starts the engine thread, and waits until it has loaded the model. If that fails, the thread has ended. */
export async function startWorker(
  setup: WorkerSetup,
  comingVocabulary: Promise<Vocabulary | undefined>,
  onProgress: ProgressListener | undefined,
): Promise<{ worker: Worker } & Loaded> {
  const worker = startThread("engine");
  worker.postMessage(setup);
  const order = (message: StartOrder) => worker.removeAllListeners("message").postMessage(message);
  const exited = new Promise<number>((resolve) => worker.once("exit", resolve));
  const lost = new Promise<never>((_, reject) => {
    worker.once("error", reject);
    void exited.then((code) => reject(new Error(`The engine's thread exited with code ${code} while loading.`)));
  });
  try {
    const ready = Promise.all([whenLoaded(worker, onProgress), comingVocabulary]);
    const [{ kernels, scheduling }, vocabulary] = await Promise.race([ready, lost]);
    order({ kind: "go-on", vocabulary });
    return { worker, kernels, scheduling };
  } catch (error) {
    order({ kind: "give-up" });
    await exited;
    throw error;
  }
}
