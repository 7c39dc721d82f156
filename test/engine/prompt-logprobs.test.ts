import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { modelFixture, tinyModel } from "../support/tiny-model.ts";
import { engineOn, fixtureModel, fixturePrompt, fixtureTable, misleadForecast } from "./generation-fixtures.ts";

const SCORE = { promptLogprobs: 3, maxTokens: 0 };

test.each(["llama-biases", "qwen2"])("%s scores a prompt as transformers does, across chunks", async (name) => {
  const { tokens, positions, config } = modelFixture(name);
  const bytes = readFileSync(packagePath("test/fixtures/models", `${name}.logprobs.f32`));
  const expected = new Float32Array(Uint8Array.from(bytes).buffer);
  const { engine } = await engineOn(tinyModel(name), { numTokensPerIter: 37, dtype: "float32" });
  const [result] = await engine.generate({ tokenIds: [...tokens, 5] }, SCORE);
  expect(result).toMatchObject({ finishReason: "length", tokenIds: [], text: "" });
  expect(result.promptLogprobs.map(({ tokenId }) => tokenId)).toEqual([...tokens.slice(1), 5]);
  for (const [row, position] of positions.entries()) {
    const all = expected.subarray(row * config.vocab_size, (row + 1) * config.vocab_size);
    const step = result.promptLogprobs[position];
    expect(step.top[0].tokenId).toBe(all.indexOf(Math.max(...all)));
    for (const { tokenId, logprob } of [step, ...step.top]) expect(Math.abs(logprob - all[tokenId])).toBeLessThan(2e-4);
  }
});

test("scoring an answer gives the bits that generating it gave, whatever the sampling params and the prefix cache", async () => {
  const { engine } = await engineOn(fixtureModel());
  const tokenIds = fixturePrompt(0, 70);
  const [answer] = await engine.generate(
    { tokenIds },
    { maxTokens: 30, temperature: 1, seed: 1, ignoreEos: true, logprobs: 3 },
  );
  const whole = { tokenIds: [...tokenIds, ...answer.tokenIds] };
  const [scored] = await engine.generate(whole, {
    ...SCORE,
    temperature: 2,
    repetitionPenalty: 3,
    logitBias: { 4: 9 },
  });
  expect(scored.cachedTokens).toBe(0);
  expect(scored.promptLogprobs.slice(69)).toEqual(answer.logprobs);
});

test("preemption, choices and beams change no score and no token", async () => {
  const extras = [{}, { n: 2, temperature: 1, seed: 3 }, { beamWidth: 2 }, {}];
  const prompts = extras.map((extra, stream) => ({ tokenIds: fixturePrompt(stream, 40 + 17 * stream), ...extra }));
  const settings = { maxTokens: 60, ignoreEos: true, stop: "never in any answer" };
  const roomy = await engineOn(fixtureModel());
  const small = await engineOn(fixtureModel(), { cacheBlocks: 22, numTokensPerIter: 23 });
  await misleadForecast(small.engine);
  const actual = await small.engine.generate(prompts, { ...settings, promptLogprobs: 3 });
  expect((await small.engine.stats()).preemptions).toBeGreaterThan(0);
  const answers = await roomy.engine.generate(prompts, settings);
  const scores = await roomy.engine.generate(
    prompts.map(({ tokenIds }) => ({ tokenIds })),
    SCORE,
  );
  expect(actual.map(({ tokenIds }) => tokenIds)).toEqual(answers.map(({ tokenIds }) => tokenIds));
  expect(actual.map(({ promptLogprobs }) => promptLogprobs)).toEqual(
    scores.map(({ promptLogprobs }) => promptLogprobs),
  );
});

test("a prompt that is only scored may fill the context, and one token has no scores", async () => {
  const { engine } = await engineOn(fixtureModel(), { sessionLen: 64 });
  const results = await engine.generate(
    [1, 64, 65].map((length) => ({ tokenIds: fixturePrompt(0, length) })),
    SCORE,
  );
  expect(results.map(({ promptLogprobs, error }) => error ?? promptLogprobs.length)).toEqual([
    0,
    63,
    expect.stringContaining("context length of 64"),
  ]);
});

test.each([
  [{ maxTokens: 0 }, "at least 1, not 0"],
  [{ ...SCORE, beamWidth: 2 }, "in a beam search"],
  [{ ...SCORE, promptEmbeddingTable: fixtureTable(1) }, "promptEmbeddingTable has none"],
  [{ promptLogprobs: 21 }, "promptLogprobs must be"],
])("bad settings %# are refused", async (settings, words) => {
  const { engine } = await engineOn(fixtureModel());
  expect((await engine.generate({ tokenIds: [1, 2], ...settings }))[0].error).toContain(words);
});
