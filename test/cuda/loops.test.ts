import { expect, onTestFinished, test, vi } from "vitest";
import type { EngineStats, PipelineOptions, Prompt, Result } from "../../src/engine/types.ts";
import { type TinyEngine, tinyEngine, tinyPrompt } from "../engine/tiny-engine.ts";
import { shimLibrary } from "./support.ts";

vi.stubEnv("LLMBENCH_CUDA_LIBRARY", await shimLibrary());

const SEEDED = { temperature: 1.2, topP: 0.95, topK: 100, repetitionPenalty: 1.2, frequencyPenalty: 0.2 };

/** Greedy and seeded in turn. They end at different steps, so the batch passes through graphs of several sizes. */
const PROMPTS = [1, 15, 16, 33, 40, 70].map((length, index) => ({
  tokenIds: tinyPrompt(index % 2, length),
  maxTokens: 14 + 3 * index,
  ignoreEos: true,
  // It never occurs, but it hides the answer's length from the scheduler, which can then misjudge it.
  stop: "never in any answer",
  ...(index % 2 === 1 && { ...SEEDED, seed: index }),
})) satisfies Prompt[];

const outputs = (results: Result[]) =>
  results.map(({ text, tokenIds, finishReason }) => ({ text, tokenIds, finishReason }));

/** Runs `work` with the plain loop, and with overlap and graphs, and checks that both give the same. */
async function bothWays(options: PipelineOptions, work: (engine: TinyEngine) => Promise<Result[]>) {
  const runs: { results: Result[]; stats: EngineStats }[] = [];
  for (const eager of [true, false]) {
    const sizes = { maxBatchSize: 6, sessionLen: 128, cacheBlockSeqLen: 16, cacheBlocks: 64, prefixCacheTokens: 0 };
    const started = await tinyEngine({ backend: "cuda", threads: undefined, eager, ...sizes, ...options });
    onTestFinished(started.close);
    expect(started.engine.info).toMatchObject({ backend: "cuda", eager });
    runs.push({ results: await work(started), stats: await started.engine.stats() });
  }
  const [plain, fast] = runs;
  expect(outputs(fast.results)).toEqual(outputs(plain.results));
  expect(runs.map(({ stats }) => stats.heldBlocks)).toEqual([0, 0]);
  return {
    results: fast.results,
    least: (counter: keyof EngineStats) => Math.min(plain.stats[counter], fast.stats[counter]),
  };
}

test("the loops agree with prompts cut into chunks, and with prefix hits", async () => {
  const { results, least } = await bothWays(
    { numTokensPerIter: 29, prefixCacheTokens: undefined },
    async ({ pipe }) => [...(await pipe.generate(PROMPTS)), ...(await pipe.generate(PROMPTS.slice(4)))],
  );
  expect(results.map(({ outputTokens }) => outputTokens)).toEqual([14, 17, 20, 23, 26, 29, 26, 29]);
  expect(least("prefixHitTokens")).toBeGreaterThanOrEqual(32 + 64);
});

test("the loops agree under preemption", async () => {
  const { least } = await bothWays({ cacheBlocks: 9 }, async ({ pipe }) => {
    // Teaches the scheduler to expect one-token answers.
    await pipe.generate(Array(64).fill({ tokenIds: [1], maxTokens: 1 }));
    return pipe.generate(PROMPTS.map((prompt) => ({ ...prompt, maxTokens: 40 })));
  });
  expect(least("preemptions")).toBeGreaterThan(0);
});

test("the loops agree when answers stop, with the next step under way", async () => {
  const { results } = await bothWays({}, async ({ pipe }) => {
    const whole = await pipe.generate(PROMPTS);
    return pipe.generate(
      whole.map(({ text, tokenIds }, index) => ({
        ...PROMPTS[index],
        ...(index < 3 ? { stopTokenIds: [tokenIds[3 + index]] } : { stop: text.match(/\w+/g)[2] }),
      })),
    );
  });
  expect(results.map(({ finishReason }) => finishReason)).toEqual(PROMPTS.map(() => "stop"));
});

test.each([1, 2])("on %i GPUs, the loops agree under grammars, and the masks hold", async (tp) => {
  const patterns = ["[a-f]{3}-\\d{12}", "(yes|no)( (yes|no)){9}", undefined];
  const prompts = PROMPTS.map((prompt, index) => {
    const pattern = patterns[index % 3];
    return { ...prompt, maxTokens: 40, logprobs: 1, responseFormat: pattern && { type: "regex", pattern } };
  });
  const { results } = await bothWays({ tp, numTokensPerIter: 29 }, ({ pipe }) => pipe.generate(prompts));
  for (const [index, { text, finishReason }] of results.entries()) {
    const pattern = patterns[index % 3];
    expect(finishReason).toBe(pattern ? "stop" : "length");
    if (pattern) expect(text).toMatch(new RegExp(`^${pattern}$`));
  }
});

test("the loops agree when batch-mates are cancelled, and their blocks are used again", async () => {
  const { results } = await bothWays({ maxBatchSize: 4 }, async ({ pipe }) => {
    const cancelled = async (stream: number, updates: number) => {
      let seen = 0;
      for await (const _ of pipe.stream({ tokenIds: tinyPrompt(stream, 20), ignoreEos: true })) {
        if (++seen === updates) return;
      }
    };
    const [, , kept] = await Promise.all([cancelled(5, 1), cancelled(6, 4), pipe.generate(PROMPTS)]);
    return kept;
  });
  expect(results.map(({ finishReason }) => finishReason)).toEqual(PROMPTS.map(() => "length"));
});
