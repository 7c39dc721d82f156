import { once } from "node:events";
import { Worker } from "node:worker_threads";
import { onTestFinished } from "vitest";
import { Engine } from "../../src/engine/engine.ts";
import { createHeartbeat } from "../../src/engine/worker/messages.ts";

export const VOCAB_SIZE = 1_000_000;

/** What the executor does when asked for the token after one of these. */
export const CUES = { noToken: 900_000, failStep: 910_000, exit: 920_000, hang: 930_000 };

/** The whole engine but the model: token n is followed by n + 1. It has no tokenizer, and closes with the test. */
export async function scriptedEngine({
  maxBatchSize = 8,
  watchdogTickMs = 1000,
  eosTokenIds = [] as number[],
  overlap = false,
  stepMs = 0,
} = {}) {
  const scheduling = { maxBatchSize, sessionLen: 500_000, blockSize: 16, blockCount: 1e6, prefixCacheTokens: 1024 };
  const heartbeat = createHeartbeat();
  const worker = new Worker(new URL("scripted-worker.mjs", import.meta.url), {
    workerData: {
      scheduling: { ...scheduling, backend: "cpu" },
      heartbeat,
      overlap,
      stepMs,
      cues: CUES,
      vocabSize: VOCAB_SIZE,
    },
    execArgv: [],
  });
  await once(worker, "message");
  const engine = new Engine({
    worker,
    heartbeat,
    watchdogTickMs,
    tokenizer: undefined,
    eosTokenIds,
    capacity: scheduling,
    info: {
      ...scheduling,
      model: "scripted",
      architecture: "scripted",
      backend: "cpu",
      kernels: "none",
      threads: 1,
      weightFormat: "f32",
      weightBytes: 0,
      cacheFormat: "f32",
      blockBytes: 0,
      hiddenSize: 1,
      vocabSize: VOCAB_SIZE,
    },
  });
  onTestFinished(() => engine.close());
  return { engine, worker, pipe: engine };
}

export async function collect<Item>(items: AsyncIterable<Item>): Promise<Item[]> {
  const collected: Item[] = [];
  for await (const item of items) collected.push(item);
  return collected;
}
