import { readRope } from "../rope.ts";
import { type Architecture, readDecoderShape, readWindows } from "./architecture.ts";
import { buildLlama } from "./llama.ts";

export const mistral: Architecture = {
  modelType: "mistral",
  className: "MistralForCausalLM",
  build(g, config) {
    const shape = readDecoderShape(config, { kvHeads: 8 });
    return buildLlama(g, config, shape, {
      rope: readRope(config, shape.headSize, { maxPositions: 131_072 }),
      windows: readWindows(config, shape.layers),
    });
  },
};
