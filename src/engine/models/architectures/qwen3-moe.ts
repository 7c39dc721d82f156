import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape, readRouting, readUniformWindows } from "./architecture.ts";
import { buildLlama, llamaMlp, readAttentionBias } from "./llama.ts";

export const qwen3Moe: Architecture = {
  modelType: "qwen3_moe",
  className: "Qwen3MoeForCausalLM",
  hasExperts: true,
  build(g, config) {
    const shape = readDecoderShape(config, { kvHeads: 4 });
    const routing = readRouting(config, { experts: 128, topK: 8 });
    const size = config.size("moe_intermediate_size", 768);
    const renormalize = config.flag("norm_topk_prob", false);
    const denseLayers = config.indices("mlp_only_layers");
    const sparseStep = config.size("decoder_sparse_step", 1);
    return buildLlama(g, config, shape, {
      ...readAttentionBias(config),
      qkNorm: true,
      rope: readRope(config, shape.headSize, { maxPositions: 32_768 }),
      windows: config.flag("use_sliding_window", false) ? readUniformWindows(config, shape.layers) : [],
      mlp(x, name, layer) {
        if (denseLayers.includes(layer) || (layer + 1) % sparseStep !== 0) return llamaMlp(g, x, `${name}.mlp`, shape);
        const expert = `${name}.mlp.experts.*`;
        return g.moe(x, {
          ...routing,
          router: `${name}.mlp.gate`,
          gateUp: [`${expert}.gate_proj`, `${expert}.up_proj`],
          down: `${expert}.down_proj`,
          size,
          activation: "silu",
          renormalize,
        });
      },
    });
  },
};
