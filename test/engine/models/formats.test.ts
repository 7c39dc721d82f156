import { describe, expect, test } from "vitest";
import { describeFormats, layOutModel } from "../../../src/engine/models/layout.ts";
import { openModel } from "../../../src/engine/models/open.ts";
import { countWeightBytes } from "../../../src/engine/models/weight-formats.ts";
import { type Loaded, largestError, load, predict, TOLERANCES } from "../../support/logits.ts";
import { FORMAT_MODELS, modelFixture, tinyModel } from "../../support/tiny-model.ts";
import { changedModel, refusal } from "./scratch.ts";

/** The GEMMs round FP8's inputs to 16 bits, and the other formats' to 8, which these sharp little models magnify. */
const toleranceOf = (name) => (name.startsWith("fp8") ? 0.02 : 0.5);

/** With every matrix dequantized as it loads, any misreading stands out from f32's rounding. */
function widened({ layout }: Loaded): Loaded {
  const weightFormats = new Map([...layout.weightFormats.keys()].map((weight) => [weight, "f32" as const]));
  return { layout: { ...layout, weightFormats, packedFormats: new Map() } };
}

const editTensors = (name, pattern, edit) =>
  changedModel(name, ({ tensors }) => {
    const matching = tensors.filter((tensor) => pattern.test(tensor.name));
    expect(matching).not.toEqual([]);
    for (const tensor of matching) edit(tensor, tensors);
  });
const editBytes = (edit) => (tensor) => {
  tensor.base64 = Buffer.from(edit(Buffer.from(tensor.base64, "base64"))).toString("base64");
};
const swapNibbles = editBytes((bytes) => bytes.map((byte) => (byte << 4) | (byte >> 4)));
const rename = (from, to) => (tensor) => {
  tensor.name = tensor.name.replace(from, to);
};
const withSettings = (name, settings) =>
  changedModel(name, ({ config }) => Object.assign(config.quantization_config, settings));
const withWeights = (name, settings) =>
  changedModel(name, ({ config }) => Object.assign(config.quantization_config.config_groups.group_0.weights, settings));

describe("checkpoints that each format's own library quantized", () => {
  test.each(FORMAT_MODELS)("%s is read as that library reads it, and runs at its stored width", async (name) => {
    const loaded = await load(tinyModel(name));
    expect(await largestError(name, widened(loaded))).toBeLessThan(TOLERANCES.f32);
    expect(await largestError(name, loaded)).toBeLessThan(toleranceOf(name));
  });

  test.each([
    ["fp8-tensors", 4],
    ["fp8-blocks", 2],
    ["fp8-ue8m0", 2],
    ["compressed-8-bit", 2],
    ["compressed-4-bit", 2],
    ["gpt-oss-mxfp4", 2],
    ["modelopt-mixed", 2],
  ])("%s stays quantized on %i ranks", async (name, tp) => {
    const [split, whole] = await Promise.all([load(tinyModel(name), { tp }), load(tinyModel(name))]);
    expect([...split.layout.weightFormats.values()]).toEqual([...whole.layout.weightFormats.values()]);
    expect(await largestError(name, split)).toBeLessThan(toleranceOf(name));
  });

  test.each([
    ["the order of int4's nibbles", "compressed-4-bit", /0.mlp.down_proj.weight_packed/, swapNibbles],
    ["the order of MXFP4's nibbles", "gpt-oss-mxfp4", /down_proj_blocks/, swapNibbles],
    ["the order of zero points", "compressed-4-bit", /weight_zero_point/, swapNibbles],
    [
      "a scale that divides for one that multiplies",
      "modelopt-mixed",
      /down_proj.weight_scale_2/,
      rename("scale_2", "global_scale"),
    ],
    ["the order of blocks", "fp8-ue8m0", /gate_up_proj_scale_inv/, editBytes((bytes) => bytes.reverse())],
  ])("the check fails on a mistake in %s", async (_, name, pattern, edit) => {
    expect(await largestError(name, await load(editTensors(name, pattern, edit)))).toBeGreaterThan(
      2 * toleranceOf(name),
    );
  });

  test("FP8 experts may be stacked by their inputs, as Qwen3-VL's are", async () => {
    const transposed = editTensors("fp8-ue8m0", /experts\./, (tensor) => {
      const [experts, rows, columns] = tensor.shape;
      const source = (at) => at - (at % (rows * columns)) + (at % rows) * columns + (Math.floor(at / rows) % columns);
      editBytes((bytes) => bytes.map((_, at) => bytes[source(at)]))(tensor);
      tensor.shape = [experts, columns, rows];
    });
    expect(await predict("fp8-ue8m0", await load(transposed))).toEqual(
      await predict("fp8-ue8m0", await load(tinyModel("fp8-ue8m0"))),
    );
  });
});

describe("what the config says", () => {
  const describeAsDummy = async (folder, onGpu = false) =>
    layOutModel(await (await openModel(folder, { dummyWeights: true })).fetchCheckpoint(), {}, onGpu);

  test.each([
    // The matrix is MLA's kv_b_proj.
    ["fp8-blocks", "fp8 and f32, with activations and 1 matrix wider than the checkpoint's"],
    ["compressed-8-bit", "fp8, int8 and f32, with activations and 1 matrix wider than the checkpoint's"],
    ["compressed-4-bit", "int4, nvfp4, mxfp4 and f32"],
    ["gpt-oss-mxfp4", "mxfp4 and f32"],
    ["modelopt-mixed", "fp8, nvfp4 and f32, with activations and KV cache wider than the checkpoint's"],
  ])("%s is sized and described without its weights as it is with them", async (name, description) => {
    const [{ layout }, dummy] = await Promise.all([load(tinyModel(name)), describeAsDummy(tinyModel(name))]);
    expect([layout, dummy].map((each) => describeFormats(each).weightFormat)).toEqual([description, description]);
    expect(countWeightBytes(dummy)).toBe(countWeightBytes(layout));
    expect((await predict(name, { layout: dummy })).every(Number.isFinite)).toBe(true);
  });

  test.each([
    ["fp8-tensors", { fp8Gemms: false }, "fp8 and bf16, with activations wider than the checkpoint's"],
    ["fp8-tensors", { fp8Gemms: true }, "fp8 and bf16, with fp8 activations"],
    ["fp8-blocks", { fp8Gemms: true }, "fp8 and bf16, with activations and 1 matrix wider than the checkpoint's"],
    // Its first QKV matrix is FP8 for 16-bit activations, and must not count.
    [
      "compressed-8-bit",
      { fp8Gemms: true },
      "fp8, int8 and bf16, with fp8 activations for 2 matrices, and 1 matrix wider than the checkpoint's",
    ],
    [
      "modelopt-mixed",
      { fp8Gemms: true },
      "fp8, nvfp4 and bf16, with fp8 activations for 4 matrices, and KV cache and LM head wider than the checkpoint's",
    ],
  ])("on a GPU, %s with %o says what runs how wide", async (name, options, description) => {
    expect(describeFormats((await load(tinyModel(name), options, true)).layout).weightFormat).toBe(description);
  });

  test("a matrix whose outputs cuBLASLt would refuse keeps its activations in 16 bits", async () => {
    const folder = changedModel("fp8-tensors", ({ config }) => Object.assign(config, { hidden_size: 72 }));
    const checkpoint = await (await openModel(folder, { dummyWeights: true })).fetchCheckpoint();
    expect(describeFormats(layOutModel(checkpoint, { fp8Gemms: true }, true)).weightFormat).toMatch(
      /with fp8 activations for 2 matrices, and other activations wider/,
    );
  });

  test.each(["gpt-oss-mxfp4", "modelopt-mixed", "compressed-4-bit"])("%s takes what its files do", async (name) => {
    const { layout } = await load(tinyModel(name));
    const stored = modelFixture(name).tensors.reduce(
      (sum, { base64 = "" }) => sum + Buffer.byteLength(base64, "base64"),
      0,
    );
    const packed = [...layout.packedFormats.keys()];
    // Each row also has an f32 scale, which is an eighth of a row this short.
    expect(countWeightBytes(layout, packed) / stored).toBeGreaterThan(0.95);
    expect(countWeightBytes(layout, packed) / stored).toBeLessThan(1.15);
  });

  test("hf_quant_config.json is enough", async () => {
    const name = "modelopt-mixed";
    const moved = changedModel(name, (fixture) => {
      const { quant_method, ...quantization } = fixture.config.quantization_config;
      fixture.files = { "hf_quant_config.json": { producer: { name: quant_method }, quantization } };
      delete fixture.config.quantization_config;
    });
    expect(await predict(name, await load(moved))).toEqual(await predict(name, await load(tinyModel(name))));
  });

  test("an older ModelOpt config names no quant_method", async () => {
    const unnamed = await load(withSettings("modelopt-mixed", { quant_method: undefined }));
    expect(describeFormats(unnamed.layout).weightFormat).toMatch(/^fp8, nvfp4 and f32/);
  });

  test("GPTQ's dynamic may exclude layers, or name them and change nothing", async () => {
    const some = await describeAsDummy(withSettings("llama-gptq", { dynamic: { lm_head: {}, "-:.*attn.*": {} } }));
    expect([...some.packedFormats.keys()].map(({ tensors }) => tensors[0].split(".")[4])).toEqual([
      "gate_proj",
      "down_proj",
    ]);
    const wider = withSettings("llama-gptq", { dynamic: { ".*mlp.*": { bits: 8 } } });
    expect(await refusal(load(wider))).toContain("dynamic is set");
  });

  test("a matrix that the config would leave in floats is read as it is stored", async () => {
    const loose = withSettings("fp8-tensors", { modules_to_not_convert: ["mlp"] });
    expect(await largestError("fp8-tensors", await load(loose))).toBeLessThan(toleranceOf("fp8"));
  });
});

test.each([
  ["transform_config is set", () => withSettings("compressed-4-bit", { transform_config: { config_groups: {} } })],
  [
    'sparsity_config.format is "sparse-24-bitmask"',
    () => withSettings("compressed-8-bit", { sparsity_config: { format: "sparse-24-bitmask" } }),
  ],
  ["group_0.weights.num_bits is 3", () => withWeights("compressed-4-bit", { num_bits: 3 })],
  ["group_0.weights.symmetric is false", () => withWeights("compressed-8-bit", { symmetric: false })],
  ["group_0.weights.group_size is 24", () => withWeights("compressed-4-bit", { group_size: 24 })],
  ['"re:(" is not a regular expression', () => withSettings("compressed-4-bit", { ignore: ["re:("] })],
  ['quant_algo is "W4A8_AWQ"', () => withSettings("modelopt-mixed", { quant_algo: "W4A8_AWQ" })],
  ['fmt is "e5m2"', () => withSettings("fp8-blocks", { fmt: "e5m2" })],
  ["weight_scale_inv has the shape", () => withSettings("fp8-blocks", { weight_block_size: [16, 32] })],
  [
    "is F8_E4M3, which is not supported here. A quantized matrix needs",
    () => changedModel("fp8-tensors", ({ config }) => delete config.quantization_config),
  ],
  ["down_proj.weight_scale.", () => editTensors("fp8-tensors", /down_proj.weight_scale/, rename("scale_inv", "size"))],
  [
    "pre_quant_scale, which this",
    () => editTensors("modelopt-mixed", /o_proj.input_scale/, rename("input", "pre_quant")),
  ],
  [
    "up_proj.weight cannot be loaded: it holds NaN",
    () =>
      editTensors(
        "fp8-tensors",
        /up_proj.weight$/,
        editBytes((bytes) => bytes.fill(0xff, 9, 10)),
      ),
  ],
  [
    "its scales hold NaN",
    () =>
      editTensors(
        "gpt-oss-mxfp4",
        /down_proj_scales/,
        editBytes((bytes) => bytes.fill(0xff, 9, 10)),
      ),
  ],
  [
    "its scales hold NaN or infinity",
    () =>
      editTensors(
        "compressed-4-bit",
        /q_proj.weight_global_scale/,
        editBytes((bytes) => bytes.fill(0)),
      ),
  ],
])("a checkpoint that cannot be run as it is meant is refused: %s", async (words, make) => {
  const attempt = load(make()).then((loaded) => predict("fp8-tensors", loaded));
  expect(await refusal(attempt)).toContain(words);
});
