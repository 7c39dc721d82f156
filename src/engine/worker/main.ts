import assert from "node:assert";
import { parentPort, receiveMessageOnPort, workerData } from "node:worker_threads";
import { InputError } from "../../errors.ts";
import { gpuFull, planGpuBlockCount } from "../memory-plan.ts";
import { BadArgument, NativeError, OutOfMemory } from "../native/abi.ts";
import { CudaProblem } from "../native/cuda/problem.ts";
import { createNativeExecutor } from "../native/executor.ts";
import type { SchedulerConfig } from "../scheduler/scheduler.ts";
import type { StartMessage, StartOrder, WorkerSetup } from "./messages.ts";
import { StepLoop } from "./step-loop.ts";

assert(parentPort, "this file is a worker's entry point");
const port = parentPort;
const setup: WorkerSetup = workerData;
const send = (message: StartMessage) => port.postMessage(message);
const { gpu } = setup;

/** A GPU's pool is sized here, by what the card has left. */
function allocated(planned: SchedulerConfig, blockCount: number): SchedulerConfig {
  if (!gpu) return planned;
  const prefixCacheTokens = Math.min(planned.prefixCacheTokens, blockCount * planned.blockSize);
  return { ...planned, blockCount, prefixCacheTokens };
}

function asGpuRefusal(error: unknown): unknown {
  if (error instanceof OutOfMemory) return gpuFull(error.message);
  if (error instanceof BadArgument)
    return new CudaProblem("the GPU cannot run this model", `The model did not load: ${error.message}.`);
  if (!(error instanceof NativeError)) return error;
  const message = `The model did not load on the GPU: ${error.message}. Please report this, with the output of \`llmbench doctor\`.`;
  return new CudaProblem("the model did not load on the GPU", message);
}

try {
  const executor = createNativeExecutor({
    library: setup.library,
    spec: setup.spec,
    weights: setup.weights,
    storage: setup.storage,
    threads: setup.threads,
    blockSize: setup.scheduling.blockSize,
    blockCount: gpu ? (freeBytes) => planGpuBlockCount(gpu.cache, freeBytes) : setup.scheduling.blockCount,
    gpu: gpu?.limits,
    heartbeat: setup.heartbeat,
    onProgress(progress) {
      // Throwing frees what has been loaded, as ending the thread from outside would not.
      if (receiveMessageOnPort(port)) throw new Error("Loading was given up.");
      send({ kind: "progress", progress });
    },
  });
  const scheduling = allocated(setup.scheduling, executor.blockCount);
  port.once("message", (order: StartOrder) => {
    if (order.kind === "give-up") executor.close();
    else new StepLoop(port, executor, { ...setup, scheduling, vocabulary: order.vocabulary }).listen();
  });
  send({ kind: "ready", kernels: executor.kernels, scheduling });
} catch (error) {
  // An error's class does not survive the trip to another thread.
  const refusal = gpu ? asGpuRefusal(error) : error;
  if (!(refusal instanceof InputError)) throw error;
  send({
    kind: "refused",
    error: refusal.message,
    cudaProblem: refusal instanceof CudaProblem ? refusal.summary : undefined,
  });
}
