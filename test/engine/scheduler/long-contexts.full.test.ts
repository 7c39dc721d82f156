import { expect, test } from "vitest";
import type { Executor, Sample } from "../../../src/engine/executor.ts";
import { Scheduler } from "../../../src/engine/scheduler/scheduler.ts";
import { seededRandom } from "../../../src/random.ts";
import { GREEDY } from "../../support/steps.ts";
import { LOOPS } from "./simulation.ts";

const REQUESTS = 256;
const PROMPT_TOKENS = 156_000;
const BLOCK_SIZE = 64;

// The simulated executor reads each context at each step, which at this length would take hours.
test.each(LOOPS)("%s: 256 requests of up to 160k tokens pass through a cache that holds three", (_, loop) => {
  const random = seededRandom(5);
  const corpus = Int32Array.from({ length: PROMPT_TOKENS + REQUESTS }, () => random() * 50_000);
  // Unknown to the scheduler. Three outputs of the mean length just fit, so its forecast is often wrong.
  const lengths = Array.from({ length: REQUESTS }, () => Math.min(4000, Math.ceil(-600 * Math.log(1 - random()))));
  const blockCount = Math.ceil((3 * (PROMPT_TOKENS + 600)) / BLOCK_SIZE);
  const produced = Array(REQUESTS).fill(0);
  const endings = [];
  const scheduler = new Scheduler(
    {
      backend: "cuda",
      sessionLen: 160_000,
      maxBatchSize: 256,
      blockSize: BLOCK_SIZE,
      blockCount,
      prefixCacheTokens: Infinity,
    },
    { onToken: (id) => ++produced[id] === lengths[id], onEnd: (_, { reason }) => endings.push(reason) },
  );
  const uncollected: Sample[][] = [];
  let computed = 0;
  const executor: Executor = {
    busyMs: 0,
    submit({ chunks }) {
      for (const { length } of chunks) computed += length;
      uncollected.push(chunks.filter(({ sample }) => sample).map(() => ({ kind: "token", tokenId: 1 })));
    },
    collect: () => uncollected.shift(),
    close() {},
  };
  for (let id = 0; id < REQUESTS; id++) {
    const ending = { maxTokens: Infinity, minTokens: 0, stopTokenIds: [], hasStopStrings: true };
    const prompt = corpus.subarray(id, id + PROMPT_TOKENS);
    scheduler.add({ id, prompt, params: GREEDY, seed: id, prefixSalt: 0, ...ending });
  }
  while (!scheduler.drained) loop(scheduler, executor);

  const { preemptions, recomputedTokens, heldBlocks } = scheduler.stats();
  console.log(`${preemptions} preemptions; ${((100 * recomputedTokens) / computed).toFixed(3)}% of tokens recomputed`);
  expect(endings).toEqual(Array(REQUESTS).fill("stop"));
  expect(produced).toEqual(lengths);
  expect(preemptions).toBeGreaterThan(0);
  expect(recomputedTokens / computed).toBeLessThan(0.05);
  expect(heldBlocks).toBe(0);
});
