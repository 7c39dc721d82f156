import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape } from "./architecture.ts";
import { llamaAttention, llamaMlp, readAttentionBias } from "./llama.ts";

/** Granite 3: Llama with multipliers on the embedding, the attention scores, each residual branch and the logits. */
export const granite: Architecture = {
  modelType: "granite",
  className: "GraniteForCausalLM",
  build(g, config) {
    config.require("hidden_act", "silu");
    const shape = readDecoderShape(config);
    const attention = {
      ...readAttentionBias(config),
      rope: readRope(config, shape.headSize, { maxPositions: 2048 }),
      scale: config.positive("attention_multiplier", 1),
    };
    const mlpBias = config.flag("mlp_bias", false);
    const scale = config.positive("residual_multiplier", 1);

    let x = g.embed("model.embed_tokens", { ...shape, scale: config.positive("embedding_multiplier", 1) });
    for (let layer = 0; layer < shape.layers; layer++) {
      const name = `model.layers.${layer}`;
      let h = g.rmsNorm(x, `${name}.input_layernorm`, shape.epsilon);
      x = g.add(x, llamaAttention(g, h, `${name}.self_attn`, shape, attention), { scale });
      h = g.rmsNorm(x, `${name}.post_attention_layernorm`, shape.epsilon);
      x = g.add(x, llamaMlp(g, h, `${name}.mlp`, shape, mlpBias), { scale });
    }
    const logitScale = 1 / config.positive("logits_scaling", 1);
    return g.lmHead(g.rmsNorm(x, "model.norm", shape.epsilon), "lm_head", { tied: shape.tied, logitScale });
  },
};
