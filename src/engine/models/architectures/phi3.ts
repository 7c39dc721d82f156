import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape, readUniformWindows } from "./architecture.ts";

/** Phi-3, Phi-3.5 and Phi-4: Llama with fused QKV and gate-up tensors, LongRoPE and partial rotary. */
export const phi3: Architecture = {
  modelType: "phi3",
  className: "Phi3ForCausalLM",
  build(g, config) {
    config.require("hidden_act", "silu");
    const shape = readDecoderShape(config, { epsilon: 1e-5 });
    const { hiddenSize, epsilon } = shape;
    const rope = readRope(config, shape.headSize, {
      maxPositions: 4096,
      originalPositions: 4096,
      partialRotary: true,
      // The first Phi-3 configs gave LongRoPE these names.
      aliases: { su: "longrope", yarn: "longrope" },
    });
    const windows = config.has("sliding_window") ? readUniformWindows(config, shape.layers) : [];
    const swiglu = { size: shape.intermediateSize, activation: "silu", gated: true } as const;

    let x = g.embed("model.embed_tokens", shape);
    for (let layer = 0; layer < shape.layers; layer++) {
      const name = `model.layers.${layer}`;
      let h = g.rmsNorm(x, `${name}.input_layernorm`, epsilon);
      h = g.qkvLinear(h, `${name}.self_attn.qkv_proj`, shape);
      h = g.attention(h, { rope, window: windows[layer] });
      x = g.add(x, g.linear(h, `${name}.self_attn.o_proj`, hiddenSize));
      h = g.rmsNorm(x, `${name}.post_attention_layernorm`, epsilon);
      h = g.upLinear(h, `${name}.mlp.gate_up_proj`, swiglu);
      x = g.add(x, g.linear(h, `${name}.mlp.down_proj`, hiddenSize));
    }
    return g.lmHead(g.rmsNorm(x, "model.norm", epsilon), "lm_head", shape);
  },
};
