import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { Config } from "../../../src/engine/models/config.ts";
import { describeModel } from "../../../src/engine/models/describe.ts";
import { openModel } from "../../../src/engine/models/open.ts";
import { planTensors } from "../../../src/engine/models/tensor-plan.ts";
import { packagePath } from "../../../src/paths.ts";
import { modelFixture, type TinyModelName } from "../../support/tiny-model.ts";
import { refusal } from "./scratch.ts";

function describeChanged(name: TinyModelName, changes: object) {
  return describeModel(new Config({ ...modelFixture(name).config, ...changes }, "config.json"));
}

test.each<[TinyModelName, object, string]>([
  ["llama3", { model_type: "falcon" }, 'model_type is "falcon"'],
  ["llama3", { model_type: undefined }, "model_type is missing"],
  ["llama3", { architectures: ["LlamaForSequenceClassification"] }, "LlamaForSequenceClassification"],
  ["llama3", { quantization_config: { quant_method: "bitsandbytes" } }, "bitsandbytes weights are not supported"],
  ["llama3", { mm_vision_tower: "clip" }, "vision models"],
  ["mistral", { num_local_experts: 8 }, "mixtures of experts"],
  ["llama3", { hidden_act: "relu" }, 'hidden_act is "relu"'],
  ["llama3", { is_causal: false }, "is_causal is false"],
  ["llama3", { partial_rotary_factor: 0.5 }, "partial_rotary_factor is 0.5"],
  ["qwen3", { rope_parameters: { partial_rotary_factor: 0.5 } }, "rope_parameters.partial_rotary_factor"],
  ["qwen3", { rope_parameters: { full_attention: { rope_theta: 5 } } }, "rope_parameters.full_attention"],
  ["llama3", { rope_scaling: { type: "longrope" } }, 'rope_scaling.type is "longrope"'],
  ["llama3", { rope_scaling: { type: "linear" } }, "rope_scaling.factor is missing"],
  ["llama3", { head_dim: 72 }, "head size of 72"],
  ["llama3", { head_dim: 512 }, "head size of 512"],
  ["llama3", { head_dim: null, hidden_size: 66 }, "head size of 16.5"],
  ["llama3", { num_key_value_heads: 3 }, "must divide the 4 attention heads"],
  ["llama3", { hidden_size: "64" }, 'hidden_size is "64", but it must be a positive integer'],
  ["llama3", { num_hidden_layers: 1e9 }, "at most 4096 layers"],
  ["qwen2", { layer_types: ["linear_attention"] }, "linear_attention"],
  ["qwen2", { layer_types: ["full_attention"] }, "all 3 layers"],
  ["gpt2", { activation_function: "gelu" }, 'activation_function is "gelu"'],
  ["gpt2", { scale_attn_by_inverse_layer_idx: true }, "scale_attn_by_inverse_layer_idx"],
])("%s with %j is refused by name", async (name, changes, words) => {
  expect(await refusal((async () => describeChanged(name, changes))())).toContain(words);
});

test.each<[TinyModelName, object, (number | null)[]]>([
  ["mistral", { sliding_window: undefined }, [4096, 4096]],
  ["mistral", { sliding_window: null }, [null, null]],
  ["qwen2", { layer_types: undefined }, [null, 300, 300]],
  ["qwen2", { layer_types: ["sliding_attention", "full_attention", "full_attention"] }, [300, null, null]],
  ["qwen2", { layer_types: undefined, use_sliding_window: false }, [null, null, null]],
  ["llama3", { sliding_window: 10 }, [null, null]],
])("%s with %o has the windows %j", (name, changes, windows) => {
  expect(describeChanged(name, changes).spec.windows).toEqual(windows);
});

test("absent keys take each family's own defaults", () => {
  expect(describeChanged("llama3", { num_key_value_heads: undefined }).spec.kvHeadCount).toBe(4);
  expect(describeChanged("llama3", { head_dim: undefined }).spec.headSize).toBe(16);
  expect(describeChanged("qwen3", { head_dim: undefined }).spec.headSize).toBe(128);
  expect(describeChanged("gpt2", { tie_word_embeddings: undefined }).spec.tiedHead).toBe(true);
  expect(describeChanged("llama3", { tie_word_embeddings: undefined }).spec.tiedHead).toBe(false);
});

test("YaRN and linear rope extend the positions, and dynamic rope starts where they end", () => {
  const scaling = { factor: 4, original_max_position_embeddings: 2048 };
  expect(describeChanged("qwen2", { rope_scaling: { type: "yarn", ...scaling } }).maxPositions).toBe(8192);
  expect(describeChanged("qwen2", { rope_scaling: { type: "linear", factor: 3 } }).maxPositions).toBe(6144);
  const { spec, maxPositions } = describeChanged("qwen2", { rope_scaling: { type: "dynamic", ...scaling } });
  expect([spec.positions.dynamic, maxPositions]).toEqual([{ factor: 4, from: 2048 }, 2048]);
});

const ropes: { config: object; frequencies: number[]; scale: number }[] = JSON.parse(
  readFileSync(packagePath("test/fixtures/ropes.json"), "utf8"),
);

test.each(ropes)("rope $config.rope_parameters.rope_type rounds as in transformers", (expected) => {
  const { positions } = describeChanged("llama-biases", expected.config).spec;
  if (positions.kind !== "rope") throw new Error("expected rope");
  expect(positions.scale).toBeCloseTo(expected.scale, 12);
  expect(positions.frequencies).toHaveLength(expected.frequencies.length);
  const errors = expected.frequencies.map((wanted, pair) => Math.abs((positions.frequencies[pair] ?? 0) / wanted - 1));
  // PyTorch's vectorised power function is itself off by a bit now and then.
  expect(Math.max(...errors)).toBeLessThan(2 ** -22);
  expect(errors.filter((error) => error > 0).length).toBeLessThanOrEqual(2);
});

const PUBLISHED = packagePath("../shared/data/model-configs");

/** Billions of parameters, or the words of the refusal. */
const OUTCOMES: Record<string, number | string> = {
  "HuggingFaceTB--SmolLM2-135M-Instruct": 0.135,
  "OpenGVLab--InternVL2-2B": "vision models",
  "Qwen--Qwen2-VL-2B-Instruct-AWQ": "vision models",
  "Qwen--Qwen2.5-0.5B": 0.49,
  "Qwen--Qwen2.5-7B": 7.61,
  "Qwen--Qwen2.5-VL-7B-Instruct": "vision models",
  "Qwen--Qwen3-0.6B": 0.6,
  "Qwen--Qwen3-30B-A3B": 30.5,
  "Qwen--Qwen3-32B-FP8": "fp8 weights",
  "Qwen--Qwen3-8B": 8.2,
  "deepseek-ai--DeepSeek-V3": "shared experts",
  "google--gemma-2-2b": "gemma2",
  "internlm--internlm2-7b": 7.74,
  "liuhaotian--llava-v1.5-7b": "vision models",
  "llava-hf--llava-1.5-7b-hf": "vision models",
  "meta-llama--Llama-2-70b-hf": 69,
  "meta-llama--Llama-2-7b-hf": 6.74,
  "meta-llama--Llama-3.1-70B": 70.6,
  "meta-llama--Llama-3.1-8B": 8.03,
  "meta-llama--Llama-3.2-1B-Instruct": 1.24,
  "mistralai--Mistral-7B-v0.1": 7.24,
  "mistralai--Mixtral-8x7B-v0.1": 46.7,
  "openai-community--gpt2": 0.124,
};

describe("published configs", () => {
  test("each is described at its known size, or refused by name", async ({ skip }) => {
    skip(!existsSync(PUBLISHED), `${PUBLISHED} is absent`);
    for (const file of readdirSync(PUBLISHED)) {
      const path = join(PUBLISHED, file);
      const outcome = OUTCOMES[file.replace(/\.json$/, "")];
      const opening = openModel(path, { dummyWeights: true });
      if (typeof outcome === "string") {
        expect(await refusal(opening), file).toContain(outcome);
        continue;
      }
      const plan = planTensors((await opening).spec, describeModel(await Config.read(path)).architecture.tensors);
      const parameters = plan.reduce((sum, { shape }) => sum + shape.reduce((product, size) => product * size), 0);
      expect(Math.abs(parameters / 1e9 / Number(outcome) - 1), file).toBeLessThan(0.01);
    }
  });
});
