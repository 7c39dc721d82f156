import type { Config } from "../config.ts";
import type { EncoderBuilder } from "../encoder-builder.ts";
import type { Activation, Graph } from "../graph.ts";
import { GraphBuilder } from "../graph-builder.ts";
import { readRope } from "../rope.ts";
import { type DecoderShape, readDecoderShape } from "./architecture.ts";
import { buildLlama, readAttentionBias } from "./llama.ts";
import { QWEN_VL_PREFIXES, qwenVitAttention, readQwenVit } from "./qwen2-vl.ts";
import { qwen3MoeMlp } from "./qwen3-moe.ts";
import {
  defaultSizes,
  plainMlp,
  readTextConfig,
  type VisionArchitecture,
  type VisionModel,
  vitMlp,
} from "./vision-architecture.ts";

const VIT_DEFAULTS = {
  depth: 27,
  hidden_size: 1152,
  intermediate_size: 4304,
  patch_size: 16,
  hidden_act: "gelu_pytorch_tanh",
  deepstack_visual_indexes: [8, 16, 24],
};

/** The encoder's layers whose output is added to the decoder's first layers, one to each. */
function readDeepStack(vit: Config): number[] {
  const key = "deepstack_visual_indexes";
  const layers = vit.indices(key);
  if (layers.every((layer, at) => layer > (layers[at - 1] ?? -1) && layer < vit.size("depth"))) return layers;
  throw vit.refusal(key, `it must list some of the ${vit.size("depth")} layers, in rising order`);
}

/** How the decoder differs from Llama: as Qwen3 does, and by interleaved M-RoPE and the deep stack. */
function readVariant(config: Config, text: Config, { headSize }: DecoderShape) {
  const mrope = { sections: [24, 20, 20], interleaved: true };
  return {
    ...readAttentionBias(text),
    qkNorm: true,
    rope: readRope(text, headSize, { maxPositions: 128_000, theta: 500_000, mrope }),
    deepStack: readDeepStack(config.sectionOrEmpty("vision_config").withDefaults(VIT_DEFAULTS)).length,
  };
}

/** Qwen2-VL's encoder, with learned positions beside RoPE, and a merger for each layer of the deep stack. */
export function addQwen3Encoder(
  e: EncoderBuilder,
  config: Config,
  processor: Config,
  decoder: Graph,
  given = config.sectionOrEmpty("vision_config"),
): VisionModel {
  const vit = given.withDefaults(VIT_DEFAULTS);
  const { shape, maxRows, rope, patches, vision, merger } = readQwenVit(config, processor, decoder, vit);
  const { hiddenSize, epsilon } = shape;
  const deepStack = readDeepStack(vit);
  const positionCount = vit.size("num_position_embeddings", 2304);
  const project = (x: Activation, name: string) => plainMlp(e, x, [`${name}.linear_fc1`, `${name}.linear_fc2`], merger);

  const positions = { tensor: "visual.pos_embed.weight", shape: [positionCount, hiddenSize] };
  let x = e.embedPatches("visual.patch_embed.proj", { ...patches, bias: true, positions });
  for (let layer = 0; layer < shape.layers; layer++) {
    const name = `visual.blocks.${layer}`;
    let h = e.layerNorm(x, `${name}.norm1`, epsilon);
    x = e.add(x, qwenVitAttention(e, h, `${name}.attn`, { ...shape, rope }));
    h = e.layerNorm(x, `${name}.norm2`, epsilon);
    x = e.add(x, vitMlp(e, h, [`${name}.mlp.linear_fc1`, `${name}.mlp.linear_fc2`], shape));
    const index = deepStack.indexOf(layer);
    if (index >= 0) {
      const deepMerger = `visual.deepstack_merger_list.${index}`;
      h = e.layerNorm(e.merge(x, vision.mergeSize), `${deepMerger}.norm`, epsilon);
      e.storeDeepStack(project(h, deepMerger), index + 1);
    }
  }
  x = e.merge(e.layerNorm(x, "visual.merger.norm", epsilon), vision.mergeSize);
  const positionTable = { side: Math.floor(Math.sqrt(positionCount)), lookup: "bilinear" } as const;
  return {
    decoder,
    encoder: { ops: e.output(project(x, "visual.merger")), maxRows },
    vision: { ...vision, family: "qwen3_vl", positionTable },
  };
}

export const qwen3Vl: VisionArchitecture = {
  modelType: "qwen3_vl",
  className: "Qwen3VLForConditionalGeneration",
  prefixes: QWEN_VL_PREFIXES,
  build(e, config, processor) {
    const text = readTextConfig(config).withDefaults(defaultSizes(151_936, 4096, 22_016, 32, 32));
    const shape = readDecoderShape(text, { kvHeads: 32, headSize: 128 });
    return addQwen3Encoder(
      e,
      config,
      processor,
      buildLlama(new GraphBuilder(), text, shape, readVariant(config, text, shape)),
    );
  },
};

export const qwen3VlMoe: VisionArchitecture = {
  modelType: "qwen3_vl_moe",
  className: "Qwen3VLMoeForConditionalGeneration",
  prefixes: QWEN_VL_PREFIXES,
  build(e, config, processor) {
    const text = readTextConfig(config).withDefaults({
      ...defaultSizes(151_936, 2048, 5632, 24, 16),
      norm_topk_prob: true,
    });
    text.require("norm_topk_prob", true);
    const shape = readDecoderShape(text, { kvHeads: 16 });
    const g = new GraphBuilder();
    const mlp = qwen3MoeMlp(g, text, shape, { experts: 60, topK: 4, size: 1408 });
    return addQwen3Encoder(
      e,
      config,
      processor,
      buildLlama(g, text, shape, { ...readVariant(config, text, shape), mlp }),
    );
  },
};
