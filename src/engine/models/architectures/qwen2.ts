import type { Config } from "../config.ts";
import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape, readWindows } from "./architecture.ts";
import { buildLlama } from "./llama.ts";

export function readQwenWindows(config: Config, layers: number): (number | null)[] {
  if (!config.flag("use_sliding_window", false)) return [];
  return readWindows(config, layers, config.index("max_window_layers", 28));
}

export const qwen2: Architecture = {
  modelType: "qwen2",
  className: "Qwen2ForCausalLM",
  build(g, config) {
    const shape = readDecoderShape(config, { kvHeads: 32 });
    return buildLlama(g, config, shape, {
      qkvBias: true,
      rope: readRope(config, shape.headSize, { maxPositions: 32_768 }),
      windows: readQwenWindows(config, shape.layers),
    });
  },
};
