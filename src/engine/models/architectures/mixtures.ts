import type { Config } from "../config.ts";
import type { Experts } from "../types.ts";
import type { Architecture, Shape } from "./architecture.ts";
import { attentionBiases, LLAMA_TENSORS, llamaShape, qwen3 } from "./llama-family.ts";
import { readCount } from "./sizes.ts";

const MOST_CHOSEN = 32;

type Routing = Pick<Experts, "size" | "renormalize"> & {
  count: number;
  perToken: number;
  isSparse(layer: number): boolean;
};

/** `count` and `perToken` are what transformers assumes for absent keys. */
function withExperts(config: Config, shape: Shape, { isSparse, ...routing }: Routing): Shape {
  const countKey = config.has("num_experts") ? "num_experts" : "num_local_experts";
  const count = readCount(config, countKey, "experts", routing.count);
  const perToken = config.size("num_experts_per_tok", routing.perToken);
  const most = Math.min(count, MOST_CHOSEN);
  if (perToken > most) throw config.refusal("num_experts_per_tok", `it must be at most ${most}`);
  const layers = Array.from({ length: shape.spec.layerCount }, (_, layer) => isSparse(layer));
  if (!layers.includes(true)) return shape;
  return { ...shape, spec: { ...shape.spec, experts: { ...routing, count, perToken, layers } } };
}

export const mixtral: Architecture = {
  modelType: "mixtral",
  className: "MixtralForCausalLM",
  shape(config) {
    const shape = llamaShape(config, {
      defaults: { maxPositions: 131_072, kvHeadCount: 8, normEpsilon: 1e-5, ropeTheta: 1e6 },
      firstSlidingLayer: config.has("sliding_window") ? 0 : undefined,
    });
    const size = shape.spec.intermediateSize;
    return withExperts(config, shape, { count: 8, perToken: 2, size, renormalize: true, isSparse: () => true });
  },
  tensors: {
    ...LLAMA_TENSORS,
    experts: { router: "block_sparse_moe.gate", list: "block_sparse_moe.experts", gate: "w1", up: "w3", down: "w2" },
  },
};

export const qwen3Moe: Architecture = {
  modelType: "qwen3_moe",
  className: "Qwen3MoeForCausalLM",
  shape(config) {
    const shape = llamaShape(config, {
      defaults: { maxPositions: 32_768, kvHeadCount: 4 },
      features: { qkNorm: true, ...attentionBiases(config.flag("attention_bias", false)) },
      firstSlidingLayer: config.flag("use_sliding_window", false) ? 0 : undefined,
    });
    const denseLayers = config.indices("mlp_only_layers");
    const step = config.size("decoder_sparse_step", 1);
    return withExperts(config, shape, {
      count: 128,
      perToken: 8,
      size: config.size("moe_intermediate_size", 768),
      renormalize: config.flag("norm_topk_prob", false),
      isSparse: (layer) => !denseLayers.includes(layer) && (layer + 1) % step === 0,
    });
  },
  tensors: {
    ...qwen3.tensors,
    experts: { router: "mlp.gate", list: "mlp.experts", gate: "gate_proj", up: "up_proj", down: "down_proj" },
  },
};
