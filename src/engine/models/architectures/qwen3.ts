import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape } from "./architecture.ts";
import { buildLlama, readAttentionBias } from "./llama.ts";
import { readQwenWindows } from "./qwen2.ts";

export const qwen3: Architecture = {
  modelType: "qwen3",
  className: "Qwen3ForCausalLM",
  build(g, config) {
    const shape = readDecoderShape(config, { kvHeads: 32, headSize: 128 });
    return buildLlama(g, config, shape, {
      ...readAttentionBias(config),
      qkNorm: true,
      rope: readRope(config, shape.headSize, { maxPositions: 32_768 }),
      windows: readQwenWindows(config, shape.layers),
    });
  },
};
