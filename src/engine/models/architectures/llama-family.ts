import type { Config } from "../config.ts";
import { describeRope } from "../rope.ts";
import type { DecoderSpec } from "../types.ts";
import type { Architecture, Shape, TensorNames } from "./architecture.ts";
import { checkHeadSize, readCount } from "./sizes.ts";

/** How a family differs from Llama 2. */
interface Variant {
  /** What transformers assumes for absent keys. */
  defaults: { maxPositions: number; kvHeadCount?: number; headSize?: number; normEpsilon?: number; ropeTheta?: number };
  features?: Partial<Pick<DecoderSpec, "qkNorm" | "qkvBias" | "attentionOutBias" | "mlpBias">>;
  /** The first layer to use `sliding_window`, unless `layer_types` names each. Undefined when none may. */
  firstSlidingLayer?: number | undefined;
}

function readWindows(config: Config, layerCount: number, firstSlidingLayer: number | undefined): (number | null)[] {
  if (firstSlidingLayer === undefined || config.isNull("sliding_window")) return Array(layerCount).fill(null);
  const window = config.size("sliding_window", 4096);
  if (!config.has("layer_types")) {
    return Array.from({ length: layerCount }, (_, layer) => (layer >= firstSlidingLayer ? window : null));
  }
  const types = config.texts("layer_types");
  if (types.length !== layerCount) throw config.refusal("layer_types", `it must name all ${layerCount} layers`);
  return types.map((type) => (type === "sliding_attention" ? window : null));
}

export function llamaShape(config: Config, { defaults, features, firstSlidingLayer }: Variant): Shape {
  config.require("hidden_act", "silu");
  if (config.texts("layer_types").some((type) => type !== "full_attention" && type !== "sliding_attention")) {
    throw config.refusal("layer_types", "only full_attention and sliding_attention are supported");
  }
  const hiddenSize = config.size("hidden_size");
  const layerCount = readCount(config, "num_hidden_layers", "layers");
  const headCount = readCount(config, "num_attention_heads", "heads");
  const kvKey = "num_key_value_heads";
  const kvHeadCount = config.isNull(kvKey) ? headCount : config.size(kvKey, defaults.kvHeadCount ?? headCount);
  if (headCount % kvHeadCount !== 0) throw config.refusal(kvKey, `it must divide the ${headCount} attention heads`);
  const headSize = config.has("head_dim")
    ? checkHeadSize(config, "head_dim", config.size("head_dim"))
    : checkHeadSize(config, "num_attention_heads", defaults.headSize ?? hiddenSize / headCount);
  const rope = describeRope(
    config,
    headSize,
    config.size("max_position_embeddings", defaults.maxPositions),
    defaults.ropeTheta,
  );
  return {
    maxPositions: rope.maxPositions,
    spec: {
      vocabSize: config.size("vocab_size"),
      hiddenSize,
      intermediateSize: config.size("intermediate_size"),
      layerCount,
      headCount,
      kvHeadCount,
      headSize,
      norm: "rms",
      normEpsilon: config.positive("rms_norm_eps", defaults.normEpsilon ?? 1e-6),
      activation: "silu",
      gated: true,
      qkNorm: false,
      qkvBias: false,
      attentionOutBias: false,
      mlpBias: false,
      ...features,
      tiedHead: config.flag("tie_word_embeddings", false),
      positions: rope.positions,
      windows: readWindows(config, layerCount, firstSlidingLayer),
    },
  };
}

export const attentionBiases = (present: boolean) => ({ qkvBias: present, attentionOutBias: present });

const qwenSlidingLayer = (config: Config) =>
  config.flag("use_sliding_window", false) ? config.index("max_window_layers", 28) : undefined;

export const LLAMA_TENSORS: TensorNames = {
  prefix: "model.",
  embedding: "embed_tokens",
  finalNorm: "norm",
  head: "lm_head",
  layers: "layers",
  attentionNorm: "input_layernorm",
  qkv: { query: "self_attn.q_proj", key: "self_attn.k_proj", value: "self_attn.v_proj" },
  attentionOut: "self_attn.o_proj",
  mlpNorm: "post_attention_layernorm",
  gate: "mlp.gate_proj",
  up: "mlp.up_proj",
  down: "mlp.down_proj",
  transposed: false,
  ignored: /\.rotary_emb\.inv_freq$/,
};

export const llama: Architecture = {
  modelType: "llama",
  className: "LlamaForCausalLM",
  shape: (config) =>
    llamaShape(config, {
      defaults: { maxPositions: 2048 },
      features: { ...attentionBiases(config.flag("attention_bias", false)), mlpBias: config.flag("mlp_bias", false) },
    }),
  tensors: LLAMA_TENSORS,
};

export const mistral: Architecture = {
  modelType: "mistral",
  className: "MistralForCausalLM",
  shape: (config) => llamaShape(config, { defaults: { maxPositions: 131_072, kvHeadCount: 8 }, firstSlidingLayer: 0 }),
  tensors: LLAMA_TENSORS,
};

export const qwen2: Architecture = {
  modelType: "qwen2",
  className: "Qwen2ForCausalLM",
  shape: (config) =>
    llamaShape(config, {
      defaults: { maxPositions: 32_768, kvHeadCount: 32 },
      features: { qkvBias: true },
      firstSlidingLayer: qwenSlidingLayer(config),
    }),
  tensors: LLAMA_TENSORS,
};

export const qwen3: Architecture = {
  modelType: "qwen3",
  className: "Qwen3ForCausalLM",
  shape: (config) =>
    llamaShape(config, {
      defaults: { maxPositions: 32_768, kvHeadCount: 32, headSize: 128 },
      features: { qkNorm: true, ...attentionBiases(config.flag("attention_bias", false)) },
      firstSlidingLayer: qwenSlidingLayer(config),
    }),
  tensors: { ...LLAMA_TENSORS, queryNorm: "self_attn.q_norm", keyNorm: "self_attn.k_norm" },
};

export const internlm2: Architecture = {
  modelType: "internlm2",
  className: "InternLM2ForCausalLM",
  shape: (config) =>
    llamaShape(config, { defaults: { maxPositions: 2048 }, features: attentionBiases(config.flag("bias", true)) }),
  tensors: {
    ...LLAMA_TENSORS,
    embedding: "tok_embeddings",
    head: "output",
    attentionNorm: "attention_norm",
    qkv: { grouped: "attention.wqkv" },
    attentionOut: "attention.wo",
    mlpNorm: "ffn_norm",
    gate: "feed_forward.w1",
    up: "feed_forward.w3",
    down: "feed_forward.w2",
  },
};
