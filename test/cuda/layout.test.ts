import { expect, test } from "vitest";
import { largestError, largestGap, load, predict } from "../support/logits.ts";
import { PACKED_MODELS, tinyModel } from "../support/tiny-model.ts";
import { gpuLimitsFor, shimLibrary } from "./support.ts";

/** A little more than for one GPU in f16, since each rank's part of a sum is rounded. */
const TOLERANCE = 0.1;

const library = await shimLibrary();

async function onShim(name, options) {
  return { ...(await load(tinyModel(name), { dtype: "float16", ...options }, true)), library, gpu: gpuLimitsFor(name) };
}

test.each([
  ...PACKED_MODELS.map((name) => [name, 1]),
  ["llama-ranks", 2],
  ["llama-ranks", 8],
  ["qwen2-awq", 4],
  ["qwen3-moe-gptq", 2],
])("%s on %i GPUs predicts as transformers does", async (name, tp) => {
  expect(await largestError(name, await onShim(name, { tp }))).toBeLessThan(TOLERANCE);
});

test.each([
  [{ quantize: "int8" }, 0.6],
  [{ quantPolicy: 8, tp: 2 }, 0.4],
])("%o stays near the plain model", async (options, most) => {
  const gap = largestGap(
    await predict("llama-ranks", await onShim("llama-ranks", options)),
    await predict("llama-ranks", await load(tinyModel("llama-ranks"))),
  );
  expect(gap).toBeGreaterThan(0.035);
  expect(gap).toBeLessThan(most);
});
