import { type Architecture, checkHeadSize, readCount } from "./architecture.ts";

const TANH_GELU_NAMES = ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"];
const CONV1D = { bias: true, layout: "transposed" } as const;

export const gpt2: Architecture = {
  modelType: "gpt2",
  className: "GPT2LMHeadModel",
  prefixes: { "transformer.": ["transformer.", ""] },
  ignoredTensors: /\.attn\.(masked_)?bias$/,
  build(g, config) {
    if (!TANH_GELU_NAMES.includes(config.text("activation_function", "gelu_new"))) {
      throw config.refusal("activation_function", `only ${TANH_GELU_NAMES.join(", ")} are supported`);
    }
    config.require("scale_attn_weights", true);
    config.require("scale_attn_by_inverse_layer_idx", false);
    config.require("add_cross_attention", false);
    const hiddenSize = config.size("n_embd");
    const layers = readCount(config, "n_layer", "layers");
    const heads = readCount(config, "n_head", "heads");
    const shape = { heads, kvHeads: heads, headSize: checkHeadSize(config, "n_head", hiddenSize / heads) };
    const epsilon = config.positive("layer_norm_epsilon", 1e-5);
    const gelu = { size: config.size("n_inner", 4 * hiddenSize), activation: "gelu-tanh", gated: false } as const;

    const positions = { module: "transformer.wpe", count: config.size("n_positions", 1024) };
    let x = g.embed("transformer.wte", { vocabSize: config.size("vocab_size"), hiddenSize, positions });
    for (let layer = 0; layer < layers; layer++) {
      const name = `transformer.h.${layer}`;
      let h = g.layerNorm(x, `${name}.ln_1`, epsilon);
      h = g.attention(g.qkvLinear(h, `${name}.attn.c_attn`, shape, CONV1D), {});
      x = g.add(x, g.linear(h, `${name}.attn.c_proj`, hiddenSize, CONV1D));
      h = g.layerNorm(x, `${name}.ln_2`, epsilon);
      h = g.upLinear(h, `${name}.mlp.c_fc`, { ...gelu, ...CONV1D });
      x = g.add(x, g.linear(h, `${name}.mlp.c_proj`, hiddenSize, CONV1D));
    }
    const tied = config.flag("tie_word_embeddings", true);
    return g.lmHead(g.layerNorm(x, "transformer.ln_f", epsilon), "lm_head", { tied });
  },
};
