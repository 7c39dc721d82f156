import type { Worker } from "node:worker_threads";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { CudaProblem } from "../native/cuda/problem.ts";
import { startThread } from "../thread.ts";
import type { Command, Loaded, StartMessage, WorkerSetup } from "./messages.ts";

/** Starts the engine thread, and waits until it has loaded the model. */
export async function startWorker(
  setup: WorkerSetup,
  onProgress: ProgressListener | undefined,
): Promise<{ worker: Worker } & Loaded> {
  const worker = startThread("worker/main.js", setup);
  let listenerError: unknown;
  const { kernels, scheduling } = await new Promise<Loaded>((resolve, reject) => {
    worker.on("message", (message: StartMessage) => {
      try {
        if (message.kind === "progress") onProgress?.(message.progress);
        else if (message.kind === "ready") resolve(message);
        else if (message.cudaProblem) reject(new CudaProblem(message.cudaProblem, message.error));
        else reject(new InputError(message.error));
      } catch (error) {
        // The caller's listener threw. Terminating the thread would leak the model, so it closes once loaded.
        worker.removeAllListeners("message").postMessage([{ kind: "close" }] satisfies Command[]);
        listenerError = error;
      }
    });
    worker.once("error", reject);
    worker.once("exit", (code) =>
      reject(listenerError ?? new Error(`The engine's thread exited with code ${code} while loading.`)),
    );
  });
  worker.removeAllListeners("message");
  return { worker, kernels, scheduling };
}
