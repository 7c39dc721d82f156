import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { openModel } from "../../../src/engine/models/open.ts";
import type { DecoderSpec, Weights } from "../../../src/engine/models/types.ts";
import { ensureLibrary } from "../../../src/engine/native/build.ts";
import { createNativeExecutor } from "../../../src/engine/native/executor.ts";
import { packagePath } from "../../../src/paths.ts";
import { GREEDY } from "../../support/steps.ts";
import { modelFixture, TINY_MODELS, type TinyModelName, tinyModel } from "../../support/tiny-model.ts";
import { changedModel } from "./scratch.ts";

const BLOCK_SIZE = 32;

/** The most that a log-probability may be off. transformers ran in f32; 16-bit checkpoints have an f16 cache here. */
const TOLERANCES = { f32: 2e-4, f16: 5e-2, bf16: 5e-2 };

interface Loaded {
  spec: DecoderSpec;
  weights: Weights;
}

async function load(folder: string): Promise<Loaded> {
  const model = await openModel(folder);
  return { spec: model.spec, weights: await model.fetchWeights() };
}

/** The whole next-token distribution at each of the fixture's positions, row after row. */
async function predict(name: TinyModelName, { spec, weights }: Loaded): Promise<Float32Array> {
  const fixture = modelFixture(name);
  const tokens = Int32Array.from(fixture.tokens);
  const blockCount = Math.ceil(tokens.length / BLOCK_SIZE);
  const blocks = Array.from({ length: blockCount }, (_, place) => blockCount - 1 - place);
  const sample = { rule: { ...GREEDY, logprobs: spec.vocabSize }, uniform: 0, promptLength: 1, banned: [] };
  const logprobs = new Float32Array(fixture.positions.length * spec.vocabSize).fill(Number.NaN);
  const library = await ensureLibrary();
  const executor = createNativeExecutor({ library, spec, weights, threads: 1, blockSize: BLOCK_SIZE, blockCount });
  try {
    let start = 0;
    for (const [row, position] of fixture.positions.entries()) {
      executor.submit({ chunks: [{ tokens, start, length: position + 1 - start, blocks, sample }] });
      start = position + 1;
      const [result] = executor.collect();
      const top = result?.kind === "token" ? (result.logprobs?.top ?? []) : [];
      for (const { tokenId, logprob } of top) logprobs[row * spec.vocabSize + tokenId] = logprob;
    }
  } finally {
    executor.close();
  }
  return logprobs;
}

/** NaN if any value is, which fails every comparison. */
async function largestError(name: TinyModelName, loaded: Loaded): Promise<number> {
  const expected = readFileSync(packagePath("test/fixtures/models", `${name}.logprobs.f32`));
  const actual = await predict(name, loaded);
  expect(actual.byteLength).toBe(expected.length);
  return actual.reduce((worst, value, at) => Math.max(worst, Math.abs(value - expected.readFloatLE(4 * at))), 0);
}

test.each(TINY_MODELS)("%s predicts as transformers does", async (name) => {
  const loaded = await load(tinyModel(name));
  expect(await largestError(name, loaded)).toBeLessThan(TOLERANCES[loaded.weights.format]);
});

// Widening removes the cache's rounding, behind which a small fault could hide.
test.each(TINY_MODELS.filter((name) => modelFixture(name).tensors[0]?.dtype !== "F32"))(
  "%s, widened to f32, meets the f32 tolerance",
  async (name) => {
    const { spec, weights } = await load(tinyModel(name));
    expect(await largestError(name, { spec, weights: { ...weights, format: "f32" } })).toBeLessThan(TOLERANCES.f32);
  },
);

async function expectCaught(name: TinyModelName, folder: string): Promise<void> {
  const loaded = await load(folder);
  expect(await largestError(name, loaded)).toBeGreaterThan(5 * TOLERANCES[loaded.weights.format]);
}

test.each<[string, TinyModelName, object]>([
  ["a rope base 1% off", "llama2", { rope_theta: 10_100 }],
  ["llama3 scaling left out", "llama3", { rope_scaling: null }],
  [
    "YaRN's scale left out",
    "llama-yarn",
    { rope_scaling: { type: "yarn", factor: 8, attention_factor: 1 }, original_max_position_embeddings: 256 },
  ],
  ["a window one too wide", "mistral", { sliding_window: 101 }],
  ["a window one too narrow", "qwen2", { sliding_window: 299 }],
  ["windows in the wrong layers", "qwen2", { layer_types: null, max_window_layers: 2 }],
])("the check catches %s", (_, name, changes) =>
  expectCaught(
    name,
    changedModel(name, ({ config }) => Object.assign(config, changes)),
  ),
);

test.each<[TinyModelName, string]>([
  ["qwen2", "layers.2.self_attn.k_proj.bias"],
  ["llama-biases", "layers.1.mlp.gate_proj.bias"],
  ["internlm2", "layers.1.attention.wo.bias"],
  ["gpt2-prefixed", "h.1.ln_2.bias"],
])("the check catches %s without %s", (name, bias) =>
  expectCaught(
    name,
    changedModel(name, (fixture) => {
      fixture.tensors = fixture.tensors.map((tensor) =>
        tensor.name.endsWith(bias) ? { ...tensor, low: 0, high: 0 } : tensor,
      );
    }),
  ),
);
