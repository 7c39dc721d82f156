import { expect, test } from "vitest";
import { largestError, load } from "../../support/logits.ts";
import { modelFixture, TINY_MODELS, type TinyModelName, tinyModel } from "../../support/tiny-model.ts";
import { changedModel } from "./scratch.ts";

/** The most that a log-probability may be off. transformers ran in f32; 16-bit checkpoints have an f16 cache here. */
const TOLERANCES = { f32: 2e-4, f16: 5e-2, bf16: 5e-2 };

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
