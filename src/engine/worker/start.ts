import type { Worker } from "node:worker_threads";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { CudaProblem } from "../native/cuda/problem.ts";
import type { Vocabulary } from "../text/vocabulary.ts";
import { startThread } from "../threads.ts";
import type { Loaded, StartCommand, StartMessage, WorkerSetup } from "./messages.ts";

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
  pendingVocabulary: Promise<Vocabulary | undefined>,
  onProgress: ProgressListener | undefined,
): Promise<{ worker: Worker } & Loaded> {
  const worker = startThread("engine");
  worker.postMessage(setup);
  const send = (message: StartCommand) => worker.removeAllListeners("message").postMessage(message);
  const exited = new Promise<number>((resolve) => worker.once("exit", resolve));
  const lost = new Promise<never>((_, reject) => {
    worker.once("error", reject);
    void exited.then((code) => reject(new Error(`The engine's thread exited with code ${code} while loading.`)));
  });
  try {
    const ready = Promise.all([whenLoaded(worker, onProgress), pendingVocabulary]);
    const [{ kernels, scheduling }, vocabulary] = await Promise.race([ready, lost]);
    send({ kind: "run", vocabulary });
    return { worker, kernels, scheduling };
  } catch (error) {
    send({ kind: "close" });
    await exited;
    throw error;
  }
}
