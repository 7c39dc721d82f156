// Each family through the library, from image files, against transformers' processor and model.
import { readFileSync } from "node:fs";
import { expect, onTestFinished, test } from "vitest";
import { type PipelineOptions, pipeline } from "../../src/index.ts";
import { expectedLogprobs } from "../support/logits.ts";
import { modelFixture, tinyModel, VISION_IMAGES, VISION_MODELS, type VisionModelName } from "../support/tiny-model.ts";

/** The most that a log-probability may be off, in f32. */
const TOLERANCE = 3e-4;
const FAMILIES: VisionModelName[] = ["smolvlm", "llava", "internvl", "qwen2-vl", "qwen2.5-vl", "qwen3-vl"];
const FILES = VISION_IMAGES.map((path) => readFileSync(path));

async function open(name: VisionModelName, options: PipelineOptions = {}) {
  const engine = await pipeline(tinyModel(name), { threads: 1, ...options });
  onTestFinished(() => engine.close());
  return engine;
}

function ask(name: VisionModelName, files = FILES) {
  const parts = modelFixture(name).texts.flatMap((text, at) => [
    { type: "text", text } as const,
    ...(files[at] ? [{ type: "image", image: files[at] } as const] : []),
  ]);
  return { messages: [{ role: "user", content: parts }] };
}

/** The fixtures' answers leave out the placeholder, which is their first added token. */
const SAMPLING = { maxTokens: 4, ignoreEos: true, logprobs: 0, logitBias: { 500: -100 } };

async function expectFixtureAnswer(name: VisionModelName, options: PipelineOptions): Promise<void> {
  const { tokens, promptLength, positions } = modelFixture(name);
  const engine = await open(name, { dtype: "float32", ...options });
  const [result] = await engine.generate([ask(name)], SAMPLING);
  expect(result.error).toBeUndefined();
  expect(result).toMatchObject({ promptTokens: promptLength, tokenIds: tokens.slice(promptLength) });
  const expected = expectedLogprobs(name);
  const errors = result.logprobs.map(({ tokenId, logprob }, at) => {
    const row = positions.indexOf(promptLength - 1 + at);
    return Math.abs(logprob - expected[(row * expected.length) / positions.length + tokenId]);
  });
  expect(Math.max(...errors)).toBeLessThan(TOLERANCE);
}

test.each(VISION_MODELS.filter((name) => !name.endsWith("awq")))("%s answers as transformers does", (name) =>
  expectFixtureAnswer(name, {}),
);

test.each(FAMILIES)("%s does on two ranks, in small steps", (name) =>
  expectFixtureAnswer(name, { tp: 2, threads: 2, numTokensPerIter: 7, maxBatchSize: 2 }),
);

test.each<[VisionModelName, PipelineOptions]>([
  ...FAMILIES.map((name): [VisionModelName, PipelineOptions] => [name, { dtype: "bfloat16" }]),
  ["qwen2-vl-awq", {}],
  ["qwen3-vl-moe", { quantize: "int8" }],
  ["qwen3-vl", { dummyWeights: true }],
])("%s with %j gives the same bits alone, in a batch and from the prefix cache", async (name, options) => {
  const prompts = [ask(name), ask(name, FILES.toReversed()), ask(name, []), ask(name, FILES.slice(0, 1))];
  const answer = async (engine, some) =>
    (await engine.generate(some, SAMPLING)).map(({ error, logprobs }) => error ?? logprobs);
  const single = await open(name, { ...options, prefixCacheTokens: 0 });
  const alone = [];
  for (const prompt of prompts) alone.push(...(await answer(single, [prompt])));
  expect(alone.map((logprobs) => logprobs.length)).toEqual([4, 4, 4, 4]);
  expect(alone[1]).not.toEqual(alone[0]);
  const batched = await open(name, {
    ...options,
    threads: 2,
    numTokensPerIter: 13,
    maxBatchSize: 4,
    cacheBlockSeqLen: 16,
  });
  expect(await answer(batched, prompts)).toEqual(alone);
  expect(await answer(batched, prompts)).toEqual(alone);
});
