import { expect, test } from "vitest";
import { largestError, load } from "../support/logits.ts";
import { tinyModel, VISION_MODELS } from "../support/tiny-model.ts";
import { gpuLimitsFor, shimLibrary } from "./support.ts";

/**
 * The most that a log-probability may be off. transformers ran in f32, and here activations are f16. The two Qwen models
 * with heads of 80 magnify rounding: in f16, transformers itself is off by 0.27 and 0.14. A swapped position costs over 2.
 */
const toleranceFor = (name) => (name === "qwen2-vl" || name === "qwen2.5-vl" ? 0.35 : 0.13);

const library = await shimLibrary();

test.each([
  ...VISION_MODELS.map((name) => [name, 1]),
  ...["smolvlm", "internvl-qk-norm", "qwen2.5-vl", "qwen3-vl"].map((name) => [name, 2]),
])("%s on %i GPUs predicts from pixels as transformers does", async (name, tp) => {
  const loaded = await load(tinyModel(name), { dtype: "float16", tp }, true);
  const error = await largestError(name, { ...loaded, library, gpu: gpuLimitsFor(name) });
  expect(error).toBeLessThan(toleranceFor(name));
});
