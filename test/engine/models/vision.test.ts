import { describe, expect, test } from "vitest";
import { Config } from "../../../src/engine/models/config.ts";
import { listWeights } from "../../../src/engine/models/graph.ts";
import { openModel } from "../../../src/engine/models/open.ts";
import { applyOptions } from "../../../src/engine/models/overrides.ts";
import { buildGraph } from "../../../src/engine/models/registry.ts";
import { listMropePositions } from "../../../src/engine/models/vision.ts";
import { largestError, load } from "../../support/logits.ts";
import { modelFixture, tinyModel, VISION_MODELS, type VisionModelName } from "../../support/tiny-model.ts";
import { VISION_MISTAKES } from "../../support/vision-mistakes.ts";
import { changedModel, refusal } from "./scratch.ts";

/** The most that a log-probability may be off. transformers ran in f32. */
const TOLERANCES = { f32: 4e-4, f16: 7e-2 };
/** Quantized GEMMs round their inputs to 8 bits, and the fixtures have the most that cost in 40 runs of transformers. */
const quantizedTolerance = (name: VisionModelName) => 1.2 * modelFixture(name).roundingErrors.quantized;
const F32 = { dtype: "float32" } as const;

describe("from the processor's pixels", () => {
  test.each(VISION_MODELS)("%s predicts as transformers does", async (name) => {
    const tolerance = name.endsWith("awq") ? quantizedTolerance(name) : TOLERANCES.f32;
    expect(await largestError(name, await load(tinyModel(name), F32))).toBeLessThan(tolerance);
  });

  test.each<VisionModelName>(["smolvlm", "llava", "internvl-qk-norm", "qwen2-vl-awq", "qwen2.5-vl", "qwen3-vl-moe"])(
    "%s does in 16 bits on two ranks",
    async (name) => {
      const loaded = await load(tinyModel(name), { dtype: "float16", tp: 2 });
      expect(await largestError(name, loaded)).toBeLessThan(
        name.endsWith("awq") ? quantizedTolerance(name) : TOLERANCES.f16,
      );
    },
  );

  test("int8 leaves the encoder in floats, and stays near", async () => {
    const loaded = await load(tinyModel("idefics3"), { quantize: "int8" });
    const formats = (isEncoder) =>
      new Set(
        [...loaded.layout.weightFormats]
          .filter(([{ tensors, columns }]) => /vision|connector/.test(tensors[0]) === isEncoder && columns.size > 1)
          .map(([, format]) => format),
      );
    expect([formats(true), formats(false)]).toEqual([new Set(["bf16"]), new Set(["int8"])]);
    expect(await largestError("idefics3", loaded)).toBeLessThan(quantizedTolerance("idefics3"));
  });

  test.each(VISION_MISTAKES)("the check catches %s, in %s", async (_, name, damage) => {
    const loaded = { ...(await load(tinyModel(name), F32)), damage };
    // Well over the tolerance of the quantized models.
    expect(await largestError(name, loaded)).toBeGreaterThan(1.5);
  });
});

test("M-RoPE's positions are the same wherever a chunk starts", () => {
  const images = [
    { start: 1, rows: 2, columns: 3 },
    { start: 7, rows: 2, columns: 1 },
  ];
  const whole = listMropePositions(images, 0, 10);
  expect(whole.join("")).toBe("000 111 112 113 121 122 123 444 454 666".replaceAll(" ", ""));
  for (let start = 1; start < 10; start++) {
    expect(listMropePositions(images, start, 10 - start)).toEqual(whole.subarray(3 * start));
  }
});

function buildChanged(name: VisionModelName, section: string, changes: object) {
  const { config } = modelFixture(name);
  Object.assign(section ? config[section] : config, changes);
  return buildGraph(new Config(config, "config.json"));
}

test.each<[VisionModelName, string, object, string]>([
  ["idefics3", "vision_config", { hidden_act: "relu" }, 'vision_config.hidden_act is "relu"'],
  ["idefics3", "vision_config", { num_channels: 1 }, "vision_config.num_channels is 1"],
  ["idefics3", "vision_config", { hidden_size: 36 }, "head size of 18"],
  ["idefics3", "vision_config", { patch_size: [4, 8] }, "vision_config.patch_size is [4,8]"],
  ["idefics3", "", { scale_factor: 3 }, "scale_factor is 3"],
  ["idefics3", "", { image_token_id: 9999 }, "image_token_id is 9999"],
  ["idefics3", "text_config", { model_type: "gemma2" }, 'text_config.model_type is "gemma2"'],
  ["idefics3", "text_config", { hidden_act: "relu" }, 'text_config.hidden_act is "relu"'],
  ["llava", "vision_config", { model_type: "siglip_vision_model" }, "vision_config.model_type"],
  ["llava", "", { vision_feature_layer: [-2, -1] }, "vision_feature_layer is [-2,-1]"],
  ["llava", "", { vision_feature_layer: -9 }, "vision_feature_layer is -9"],
  ["llava", "", { vision_feature_select_strategy: "cls" }, "vision_feature_select_strategy"],
  ["llava", "", { architectures: ["LlavaNextForConditionalGeneration"] }, "only LlavaForConditionalGeneration"],
  ["internvl", "", { downsample_ratio: 0.3 }, "downsample_ratio is 0.3"],
  ["internvl", "vision_config", { norm_type: "batch_norm" }, "vision_config.norm_type"],
  ["internvl", "vision_config", { use_absolute_position_embeddings: false }, "use_absolute_position_embeddings"],
  ["qwen2-vl", "", { rope_scaling: { type: "mrope", mrope_section: [4, 6, 5] } }, "mrope_section is [4,6,5]"],
  ["qwen2-vl", "", { rope_scaling: { type: "dynamic", factor: 2 } }, 'rope_scaling.type is "dynamic"'],
  ["qwen2.5-vl", "vision_config", { window_size: 4 }, "vision_config.window_size is 4"],
  ["qwen3-vl", "text_config", { rope_parameters: { mrope_interleaved: false } }, "mrope_interleaved is false"],
  ["qwen3-vl", "vision_config", { deepstack_visual_indexes: [2, 0] }, "deepstack_visual_indexes is [2,0]"],
  ["qwen3-vl-moe", "text_config", { shared_expert_intermediate_size: 64 }, "shared experts"],
])("%s with %s %j is refused by name", async (name, section, changes, words) => {
  expect(await refusal((async () => buildChanged(name, section, changes))())).toContain(words);
});

test("a model without its image processor's config is refused, unless its weights are dummies", async () => {
  const folder = changedModel("idefics3", ({ files }) => delete files["preprocessor_config.json"]);
  expect(await refusal(openModel(folder))).toContain("has no preprocessor_config.json");
  expect((await openModel(folder, { dummyWeights: true })).vision.tileSize).toBe(16);
});

test("LLaVA leaves its encoder's last layer on disk, but refuses a layer that the config lacks", async () => {
  const { graph } = await openModel(tinyModel("llava"));
  expect(listWeights(graph).filter(({ tensors }) => /encoder\.layers\.2|post_layernorm/.test(tensors[0]))).toEqual([]);
  const folder = changedModel("llava", ({ config }) => Object.assign(config.vision_config, { num_hidden_layers: 2 }));
  expect(await refusal(openModel(folder))).toMatch(/holds vision_tower.vision_model.encoder.layers.2/);
});

test("the context bounds the largest image that Qwen's encoder plans for", async () => {
  const { model } = applyOptions(await openModel(tinyModel("qwen2.5-vl")), { sessionLen: 50 });
  expect([model.graph, (await model.fetchCheckpoint()).graph].map(({ encoder }) => encoder.maxRows)).toEqual([
    200, 200,
  ]);
});

test("M-RoPE cannot be scaled by an option either", async () => {
  const model = await openModel(tinyModel("qwen2-vl"));
  expect(() => applyOptions(model, { ropeScalingFactor: 2 })).toThrow(/rope-scaling-factor.*M-RoPE/);
});
