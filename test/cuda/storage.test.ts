import { expect, test } from "vitest";
import { storageOf } from "../../src/engine/storage.ts";
import { largestError, largestGap, load, predict } from "../support/logits.ts";
import { modelFixture, PACKED_MODELS, tinyModel } from "../support/tiny-model.ts";
import { shimLibrary } from "./support.ts";

/** A little more than for one card in f16, since each rank's part of a sum is rounded. */
const TOLERANCE = 0.1;

const library = await shimLibrary();

async function onShim(name, options) {
  const { spec, weights } = await load(tinyModel(name));
  const { length } = modelFixture(name).tokens;
  const gpu = { maxStepTokens: length, maxSequences: 1, maxPositions: length, graphs: true };
  return { library, spec, weights: { ...weights, format: "f16" }, gpu, storage: storageOf(spec, options, true) };
}

test.each([
  ...PACKED_MODELS.map((name) => [name, 1]),
  ["llama-ranks", 2],
  ["llama-ranks", 8],
  ["qwen2-awq", 4],
  ["qwen3-moe-gptq", 2],
])("%s on %i cards predicts as transformers does", async (name, tp) => {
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
