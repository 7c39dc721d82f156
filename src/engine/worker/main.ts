import assert from "node:assert";
import { parentPort, workerData } from "node:worker_threads";
import { InputError } from "../../errors.ts";
import { createNativeExecutor } from "../native/executor.ts";
import type { StartMessage, WorkerSetup } from "./messages.ts";
import { StepLoop } from "./step-loop.ts";

assert(parentPort, "this file is a worker's entry point");
const port = parentPort;
const setup: WorkerSetup = workerData;
const send = (message: StartMessage) => port.postMessage(message);

try {
  const executor = createNativeExecutor({
    library: setup.library,
    spec: setup.spec,
    weights: setup.weights,
    threads: setup.threads,
    blockSize: setup.scheduling.blockSize,
    blockCount: setup.scheduling.blockCount,
    heartbeat: setup.heartbeat,
    onProgress: (progress) => send({ kind: "progress", progress }),
  });
  new StepLoop(port, executor, setup).listen();
  send({ kind: "ready", kernels: executor.kernels });
} catch (error) {
  // An error's class does not survive the trip to another thread.
  if (!(error instanceof InputError)) throw error;
  send({ kind: "refused", error: error.message });
}
