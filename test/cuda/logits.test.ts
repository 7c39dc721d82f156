import { expect, test } from "vitest";
import { changedModel } from "../engine/models/scratch.ts";
import { largestError, load } from "../support/logits.ts";
import { modelFixture, TINY_MODELS, type TinyModelName, tinyModel } from "../support/tiny-model.ts";
import { gpuLimitsFor, shimLibrary } from "./support.ts";

/** The most that a log-probability may be off. transformers ran in f32; here activations have the weights' 16 bits. */
const TOLERANCES = { f16: 0.07, bf16: 0.56 };
/**
 * These models magnify rounding. In 16 bits, transformers itself is off its f32 by 0.48, 0.59 (other experts are
 * chosen), 0.07, 0.09, 0.21 and 0.09, in this order.
 */
const ALLOWANCES = {
  llama3: 3,
  "qwen3-moe": 10,
  "llama-ranks": 1.5,
  phi3: 2,
  "phi3-longrope": 4,
  "phi3-longrope-short": 2,
};

const library = await shimLibrary();

/** The error, in tolerances. */
async function errorOf(name: TinyModelName, folder = tinyModel(name), widen = false): Promise<number> {
  const { layout } = await load(
    folder,
    { dtype: widen || modelFixture(name).tensors[0].dtype !== "BF16" ? "float16" : "auto" },
    true,
  );
  const error = await largestError(name, { library, layout, gpu: gpuLimitsFor(name) });
  return error / TOLERANCES[layout.dtype] / (ALLOWANCES[name] ?? 1);
}

test.each(TINY_MODELS)("%s predicts as transformers does", async (name) => {
  expect(await errorOf(name)).toBeLessThan(1);
});

// bf16's rounding could hide a small fault in what only these models have.
test.each<TinyModelName>(["llama3", "mistral", "qwen3", "phi3"])(
  "%s, converted to f16, meets the f16 tolerance",
  async (name) => {
    expect(await errorOf(name, tinyModel(name), true)).toBeLessThan(1);
  },
);

test("the check catches a rope base 1% off", async () => {
  const folder = changedModel("llama2", ({ config }) => Object.assign(config, { rope_theta: 10_100 }));
  expect(await errorOf("llama2", folder)).toBeGreaterThan(5);
});
