import { expect, test, vi } from "vitest";
import {
  EXPECTED,
  engineOn,
  expectAnswers,
  fixtureModel,
  fixturePrompt,
  misleadForecast,
  promptOfCase,
} from "../engine/generation-fixtures.ts";
import { shimLibrary } from "./support.ts";

vi.stubEnv("LLMBENCH_CUDA_LIBRARY", await shimLibrary());

const ON_GPU = {
  backend: "cuda",
  dtype: "float16",
  threads: undefined,
  maxBatchSize: 8,
  sessionLen: 384,
  onNotice() {},
};
/** The fixtures' model is f32. Rounded to f16 it chooses the same tokens, which in bf16 it would not. */
const TOLERANCE = 0.05;

test.each([true, false])("with eager %s, controls give transformers' answers, through preemption", async (eager) => {
  const { engine, pipe } = await engineOn(fixtureModel(), { ...ON_GPU, eager, cacheBlocks: 18, maxBatchSize: 12 });
  // Older than the case, and far longer than the forecast. The stop string hides the answers' lengths.
  const crowd = { tokenIds: fixturePrompt(9, 12), n: 5, maxTokens: 40, ignoreEos: true };
  for (const expected of EXPECTED.controls) {
    if (!/^(greedy|2 beams|4 beams), (everything|supplied)/.test(expected.name)) continue;
    await misleadForecast(pipe);
    const [, result] = await pipe.generate([crowd, promptOfCase(expected)], { stop: "never in any answer" });
    expectAnswers(result, expected, TOLERANCE);
  }
  const { preemptions, heldBlocks } = await engine.stats();
  expect(preemptions).toBeGreaterThan(0);
  expect(heldBlocks).toBe(0);
});

test.each(EXPECTED.ropes)("past the original length, $name rope generates as in transformers", async (expected) => {
  const { pipe } = await engineOn(fixtureModel(expected), { ...ON_GPU, cacheBlocks: 32 });
  const results = await pipe.generate(expected.runs.map(promptOfCase));
  for (const [at, run] of expected.runs.entries()) expectAnswers(results[at], run, TOLERANCE);
});

test.each([1, undefined])(
  "with steps of %s tokens, prompts are scored as on the CPU, beside a running request",
  async (numTokensPerIter) => {
    // The longer prompt has more rows than one batch of logits.
    const scored = { tokenIds: fixturePrompt(1, numTokensPerIter ? 20 : 300), promptLogprobs: 2, maxTokens: 3 };
    const prompts = [{ tokenIds: fixturePrompt(0, 5), maxTokens: 6 }, scored];
    const [gpu, cpu] = [
      await engineOn(fixtureModel(), { ...ON_GPU, numTokensPerIter }),
      await engineOn(fixtureModel(), { backend: "cpu" }),
    ];
    const [actual, expected] = await Promise.all(
      [gpu, cpu].map(({ engine }) => engine.generate(prompts, { ignoreEos: true })),
    );
    expect(actual.map(({ tokenIds }) => tokenIds)).toEqual(expected.map(({ tokenIds }) => tokenIds));
    expect(actual[1].promptLogprobs).toHaveLength(scored.tokenIds.length - 1);
    for (const [at, { tokenId, logprob }] of expected[1].promptLogprobs.entries()) {
      expect(actual[1].promptLogprobs[at].tokenId).toBe(tokenId);
      expect(Math.abs(actual[1].promptLogprobs[at].logprob - logprob)).toBeLessThan(2 * TOLERANCE);
    }
  },
);
