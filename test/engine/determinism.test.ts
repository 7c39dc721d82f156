import { beforeAll, expect, onTestFinished, test } from "vitest";
import type { PipelineOptions, Prompt, Result } from "../../src/index.ts";
import { tinyEngine, tinyPrompt } from "./tiny-engine.ts";

/** Greedy and seeded in turn, at lengths on both sides of block, tile and attention segment edges. */
const PROMPTS: Prompt[] = [1, 15, 16, 33, 70, 127, 250, 530].map((length, index) => ({
  tokenIds: tinyPrompt(index % 3, length),
  maxTokens: 70,
  logprobs: 3,
  ignoreEos: true,
  // It never occurs, but it hides the answer's length from the scheduler, which can then misjudge it.
  stop: "never in any answer",
  ...(index % 2 === 1 && { temperature: 1.5, topP: 0.95, repetitionPenalty: 1.2, seed: index }),
}));

const outputs = (results: Result[]) => results.map(({ text, tokenIds, logprobs }) => ({ text, tokenIds, logprobs }));

async function start(options: PipelineOptions) {
  const started = await tinyEngine({ prefixCacheTokens: 0, ...options });
  onTestFinished(started.close);
  return started;
}

let alone: ReturnType<typeof outputs>;

beforeAll(async () => {
  const { pipe, close } = await tinyEngine({ maxBatchSize: 1, prefixCacheTokens: 0, maxPrefillIters: 1 });
  alone = outputs(await pipe.generate(PROMPTS));
  await close();
  expect(alone.map(({ logprobs }) => logprobs?.length)).toEqual(PROMPTS.map(() => 70));
});

test.each<[string, PipelineOptions]>([
  ["batched", {}],
  ["in chunks of 13 tokens", { numTokensPerIter: 13 }],
  ["on two threads", { threads: 2 }],
  ["in larger blocks", { cacheBlockSeqLen: 48 }],
])("tokens and log-probabilities are the same bit for bit %s", async (_, options) => {
  const { pipe } = await start(options);
  expect(outputs(await pipe.generate(PROMPTS))).toEqual(alone);
});

test("they are the same after preemption", async () => {
  const { pipe, engine } = await start({ cacheBlockSeqLen: 16, cacheBlocks: 40 });
  // Teaches the scheduler to expect one-token answers.
  await pipe.generate(Array(64).fill({ tokenIds: [1], maxTokens: 1 }));
  expect(outputs(await pipe.generate(PROMPTS))).toEqual(alone);
  const { preemptions, recomputedTokens } = await engine.stats();
  expect(Math.min(preemptions, recomputedTokens)).toBeGreaterThan(0);
});

test("they are the same from the prefix cache, filled by batch-mates or by an earlier call", async () => {
  const { pipe } = await start({ prefixCacheTokens: 8192 });
  const [first, second] = [await pipe.generate(PROMPTS), await pipe.generate(PROMPTS)];
  expect(first.map(({ cachedTokens }) => cachedTokens)).toEqual([0, 0, 0, 0, 0, 0, 32, 64]);
  expect(second.map(({ cachedTokens }) => cachedTokens)).toEqual([0, 0, 0, 32, 64, 96, 224, 512]);
  expect(outputs(first)).toEqual(alone);
  expect(outputs(second)).toEqual(alone);
});
