import type { Architecture } from "./architecture.ts";
import { checkHeadSize, readCount } from "./sizes.ts";

const TANH_GELU_NAMES = ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"];

export const gpt2: Architecture = {
  modelType: "gpt2",
  className: "GPT2LMHeadModel",
  shape(config) {
    if (!TANH_GELU_NAMES.includes(config.text("activation_function", "gelu_new"))) {
      throw config.refusal("activation_function", `only ${TANH_GELU_NAMES.join(", ")} are supported`);
    }
    config.require("scale_attn_weights", true);
    config.require("scale_attn_by_inverse_layer_idx", false);
    config.require("add_cross_attention", false);
    const hiddenSize = config.size("n_embd");
    const layerCount = readCount(config, "n_layer", "layers");
    const headCount = readCount(config, "n_head", "heads");
    const maxPositions = config.size("n_positions", 1024);
    return {
      maxPositions,
      spec: {
        vocabSize: config.size("vocab_size"),
        hiddenSize,
        intermediateSize: config.size("n_inner", 4 * hiddenSize),
        layerCount,
        headCount,
        kvHeadCount: headCount,
        headSize: checkHeadSize(config, "n_head", hiddenSize / headCount),
        norm: "layer",
        normEpsilon: config.positive("layer_norm_epsilon", 1e-5),
        activation: "gelu-tanh",
        gated: false,
        qkNorm: false,
        qkvBias: true,
        attentionOutBias: true,
        mlpBias: true,
        tiedHead: config.flag("tie_word_embeddings", true),
        positions: { kind: "learned", count: maxPositions },
        windows: Array(layerCount).fill(null),
      },
    };
  },
  tensors: {
    prefix: "transformer.",
    embedding: "wte",
    positionEmbedding: "wpe",
    finalNorm: "ln_f",
    head: "lm_head",
    layers: "h",
    attentionNorm: "ln_1",
    qkv: { fused: "attn.c_attn" },
    attentionOut: "attn.c_proj",
    mlpNorm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    transposed: true,
    ignored: /\.attn\.(masked_)?bias$/,
  },
};
