import { expect, test } from "vitest";
import type { PipelineOptions, Prompt } from "../../../src/index.ts";
import { drawPng } from "../../support/images.ts";
import { modelFixture, tinyModel } from "../../support/tiny-model.ts";
import { tinyPrompt } from "../tiny-engine.ts";
import { expectSameOutput, FEW_TOKENS, listOutputs, listPrompts, type ModelName, startEngine } from "./support.ts";

test.each<[string, ModelName, PipelineOptions]>([
  ["full attention", "llama3", {}],
  ["learned positions", "gpt2", {}],
  ["sliding windows and shared KV", "gemma4-e", {}],
  ["sinks and MoE", "gpt-oss", {}],
  ["MLA", "deepseek-v3", {}],
  ["two ranks", "llama-ranks", { tp: 2 }],
  ["recurrent state on two ranks", "qwen3-next", { tp: 2 }],
  ["an 8-bit cache and int8 weights", "llama3", { quantPolicy: 8, quantize: "int8" }],
  ["a 4-bit cache", "llama3", { quantPolicy: 4 }],
  ["a small token budget", "llama3", { numTokensPerIter: 13 }],
])("the output is the same bit for bit with %s", (_, model, options) =>
  expectSameOutput(model, listPrompts(70), options),
);

test("it is the same across the switch to LongRoPE's long factors", async () => {
  const longRopeAfter = modelFixture("phi3-longrope").config.original_max_position_embeddings as number;
  const prompts = [1, 9, 30].map((before) => ({ tokenIds: tinyPrompt(before, longRopeAfter - before) }));
  const settings = { ...FEW_TOKENS, maxTokens: 60, logprobs: 1, temperature: 1, seed: 1 };
  await expectSameOutput(
    "phi3-longrope",
    prompts.map((prompt) => ({ ...prompt, ...settings })),
  );
});

test.each(["qwen3-vl", "smolvlm"] as const)("it is the same after an image, on %s", async (model) => {
  const content = [
    { type: "image", image: await drawPng(90, 50) },
    { type: "text", text: "What is this?" },
  ];
  const ask = (seed: number) =>
    ({
      messages: [{ role: "user", content }],
      ...FEW_TOKENS,
      maxTokens: 60,
      logprobs: 1,
      temperature: 1,
      seed,
    }) as Prompt;
  await expectSameOutput(model, [ask(1), ask(2)]);
});

test("it is the same after prompt embeddings, whose ids are never drafted", async () => {
  const { vocabSize, hiddenSize } = (await startEngine("llama3")).info;
  const promptEmbeddingTable = [Array(hiddenSize).fill(0.5)];
  const tokenIds = [70, vocabSize, 71, vocabSize, 72, vocabSize];
  const settings = { ...FEW_TOKENS, maxTokens: 60, logprobs: 1, temperature: 1, promptEmbeddingTable };
  await expectSameOutput(
    "llama3",
    [1, 2].map((seed) => ({ tokenIds, seed, ...settings })),
  );
});

test.each(["llama3", "qwen3.5"] as const)(
  "on %s, it is the same after preemption and from prefix hits",
  async (model) => {
    const prompts = listPrompts(70);
    const plain = await startEngine(model, { prefixCacheTokens: 0 });
    const first = await plain.generate(prompts);
    const nextTurn = {
      ...FEW_TOKENS,
      tokenIds: [...tinyPrompt(0, 9), ...first[0].tokenIds, 5],
      maxTokens: 9,
      logprobs: 1,
    };
    const expected = listOutputs([...first, ...(await plain.generate([prompts[0], nextTurn]))]);
    for (const drafts of [{ specMethod: "ngram" }, { specModel: tinyModel(model) }] as const) {
      const engine = await startEngine(model, { ...drafts, cacheBlocks: 16 });
      // Teaches the scheduler to expect one-token answers.
      await engine.generate(Array(64).fill({ tokenIds: [1], maxTokens: 1 }));
      const results = await engine.generate(prompts);
      for (const prompt of [prompts[0], nextTurn]) results.push(...(await engine.generate([prompt])));
      expect(listOutputs(results)).toEqual(expected);
      expect(results.at(-1).cachedTokens).toBeGreaterThanOrEqual(64);
      expect((await engine.stats()).preemptions).toBeGreaterThan(0);
    }
  },
);

test("a stop string ends the output inside an accepted draft", async () => {
  const prompt = { tokenIds: tinyPrompt(1, 9), maxTokens: 40, ignoreEos: true };
  const plain = await startEngine("llama3");
  const [{ text }] = await plain.generate([prompt]);
  const prompts = text.match(/\w{2,}/g).map((stop) => ({ ...prompt, stop }));
  const engine = await startEngine("llama3", { specModel: tinyModel("llama3") });
  expect(listOutputs(await engine.generate(prompts))).toEqual(listOutputs(await plain.generate(prompts)));
  expect((await engine.stats()).speculation.acceptedTokens).toBeGreaterThan(prompts.length);
});

test.each(["mistral", "qwen3.5"] as const)(
  "on %s, it is the same with the longest drafts, up to the context's end, and after abandoned streams",
  async (model) => {
    const loop = { tokenIds: tinyPrompt(2, 30), ignoreEos: true, maxTokens: 200, logprobs: 1 };
    const prompts: Prompt[] = [
      { ...loop, logitBias: { 70: 100 } },
      { ...loop, temperature: 1, seed: 1, responseFormat: { type: "regex", pattern: "(ab){200}" } },
    ];
    const expected = listOutputs(await (await startEngine(model, { sessionLen: 128 })).generate(prompts));
    const engine = await startEngine(model, { sessionLen: 128, specMethod: "ngram", specTokens: 64 });
    let updates = 0;
    for await (const _ of engine.stream(prompts)) if (++updates > 3) break;
    expect(listOutputs(await engine.generate(prompts))).toEqual(expected);
    const { speculation, heldBlocks, heldStateSlots = 0 } = await engine.stats();
    expect(speculation.acceptedByPosition[63]).toBeGreaterThan(0);
    expect([heldBlocks, heldStateSlots]).toEqual([0, 0]);
  },
);
