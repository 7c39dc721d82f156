import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape, readRouting, readUniformWindows } from "./architecture.ts";
import { buildLlama } from "./llama.ts";

export const mixtral: Architecture = {
  modelType: "mixtral",
  className: "MixtralForCausalLM",
  hasExperts: true,
  build(g, config) {
    const shape = readDecoderShape(config, { kvHeads: 8, epsilon: 1e-5 });
    const routing = readRouting(config, { experts: 8, topK: 2 });
    return buildLlama(g, config, shape, {
      rope: readRope(config, shape.headSize, { maxPositions: 131_072, theta: 1e6 }),
      windows: config.has("sliding_window") ? readUniformWindows(config, shape.layers) : [],
      mlp(x, name) {
        const expert = `${name}.block_sparse_moe.experts.*`;
        return g.moe(x, {
          ...routing,
          router: `${name}.block_sparse_moe.gate`,
          gateUp: [`${expert}.w1`, `${expert}.w3`],
          down: `${expert}.w2`,
          size: shape.intermediateSize,
          activation: "silu",
          renormalize: true,
        });
      },
    });
  },
};
