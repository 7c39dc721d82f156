import { once } from "node:events";
import { Worker } from "node:worker_threads";
import { onTestFinished } from "vitest";
import { ReplyFormat } from "../../src/engine/chat/reply-format.ts";
import { Engine } from "../../src/engine/engine.ts";
import type { Tokenizer } from "../../src/engine/text/tokenizer.ts";
import { createHeartbeat } from "../../src/engine/worker/messages.ts";

export const VOCAB_SIZE = 1_000_000;

/** What the executor does when asked for the token after one of these. */
export const CUES = { noToken: 900_000, failStep: 910_000, exit: 920_000, hang: 930_000 };

/**
 * The whole engine but the model: token n is followed by n + 1. It closes with the test.
 * With a `tokenizer`, it recites what the prompt last has between two of the token `quoteId`, and then ends.
 */
export async function scriptedEngine({
  maxBatchSize = 8,
  watchdogTickMs = 1000,
  eosTokenIds = [] as number[],
  overlap = false,
  stepMs = 0,
  tokenizer = undefined as Tokenizer | undefined,
  quoteId = -1,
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
      vocabulary: tokenizer?.vocabulary,
      recital: tokenizer && { quoteId, endId: tokenizer.eosTokenId },
      vocabSize: VOCAB_SIZE,
    },
    execArgv: [],
  });
  await once(worker, "message");
  const engine = new Engine({
    worker,
    heartbeat,
    watchdogTickMs,
    tokenizer,
    replyFormat: tokenizer && new ReplyFormat(tokenizer),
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
