// The entry point of the engine's thread: loads the model, then runs the step loop.
import { type MessagePort, parentPort, receiveMessageOnPort } from "node:worker_threads";
import { InputError } from "../../errors.ts";
import type { Progress } from "../../progress.ts";
import type { DraftPlan } from "../cache/draft-memory.ts";
import { gpuOutOfMemory } from "../cache/pool-sizes.ts";
import { resizeGpuCache } from "../cache/sizing.ts";
import { BadArgument, NativeError, OutOfMemory } from "../native/abi.ts";
import { CudaProblem } from "../native/cuda/problem.ts";
import { createNativeExecutor } from "../native/executor.ts";
import { optionName } from "../options.ts";
import { describeEncoder } from "./encoder-model.ts";
import type { StartCommand, StartMessage, WorkerSetup } from "./messages.ts";
import { type Speculation, StepLoop } from "./step-loop.ts";

const port = parentPort as MessagePort;
const send = (message: StartMessage) => port.postMessage(message);

const REPORT_INTERVAL_MS = 50;
let nextReportMs = 0;

function explainGpuError(error: unknown): unknown {
  if (error instanceof OutOfMemory) return gpuOutOfMemory(error.message);
  if (error instanceof BadArgument)
    return new CudaProblem("the GPU cannot run this model", `The model did not load: ${error.message}.`);
  if (!(error instanceof NativeError)) return error;
  const message = `The model did not load on the GPU: ${error.message}. Please report this, with the output of \`llmbench doctor\`.`;
  return new CudaProblem("the model did not load on the GPU", message);
}

function explainCpuError(error: unknown): unknown {
  if (!(error instanceof OutOfMemory)) return error;
  const fix = `Lower ${optionName("cacheMaxEntryCount")}, free some memory, or raise \`ulimit -v\` if it is set.`;
  return new InputError(`The model and its KV cache did not fit in memory: ${error.message}. ${fix}`);
}

function onProgress(progress: Progress): void {
  // Throwing frees what has been loaded, as ending the thread from outside would not.
  if (receiveMessageOnPort(port)) throw new Error("Loading was cancelled.");
  // Each report wakes the main thread, which takes a core from the loading.
  if (!progress.finished && performance.now() < nextReportMs) return;
  nextReportMs = performance.now() + REPORT_INTERVAL_MS;
  send({ kind: "progress", progress });
}

function loadDraftModel(
  setup: WorkerSetup,
  { layout, config, stateSlots, limits }: DraftPlan,
): Speculation["draftModel"] {
  const { library, threads, heartbeat, gpu } = setup;
  const pools = { ...config, stateSlots, encoderSlots: layout.checkpoint.graph.encoder && 1 };
  const executor = createNativeExecutor({
    library,
    layout,
    threads,
    ...pools,
    gpu: gpu && limits,
    heartbeat,
    onProgress,
  });
  return { executor, config };
}

function load(setup: WorkerSetup): void {
  const { gpu, vision } = setup;
  let draftModel: Speculation["draftModel"];
  try {
    let { scheduling } = setup;
    // It comes first, so that a GPU's KV cache can take whatever is left.
    draftModel = setup.draft && loadDraftModel(setup, setup.draft);
    const executor = createNativeExecutor({
      library: setup.library,
      layout: setup.layout,
      dynamicRope: setup.dynamicRope,
      threads: setup.threads,
      blockSize: scheduling.blockSize,
      blockCount: gpu
        ? (freeBytes) => {
            scheduling = resizeGpuCache(setup, gpu.cache, freeBytes);
            return scheduling;
          }
        : scheduling.blockCount,
      stateSlots: scheduling.stateSlots,
      encoderSlots: scheduling.encoderSlots,
      gpu: gpu?.limits,
      heartbeat: setup.heartbeat,
      onProgress,
    });
    const { graph } = setup.layout.checkpoint;
    const encoder = vision && describeEncoder(graph, vision);
    const maxTokens = setup.maxDraftTokens;
    const speculation = maxTokens ? { maxTokens, vocabSize: graph.vocabSize, draftModel } : undefined;
    port.once("message", (command: StartCommand) => {
      if (command.kind === "run") {
        const { vocabulary } = command;
        new StepLoop(port, executor, { ...setup, scheduling, vocabulary }, encoder, speculation).listen();
      } else {
        executor.close();
        draftModel?.executor.close();
      }
    });
    send({ kind: "ready", kernels: executor.kernels, scheduling });
  } catch (error) {
    draftModel?.executor.close();
    // An error's class does not survive the trip to another thread.
    const refusal = gpu ? explainGpuError(error) : explainCpuError(error);
    if (!(refusal instanceof InputError)) throw error;
    send({
      kind: "refused",
      error: refusal.message,
      cudaProblem: refusal instanceof CudaProblem ? refusal.summary : undefined,
    });
  }
}

port.once("message", load);
send({ kind: "booted" });
