import type { Vision } from "../vision.ts";
import {
  buildTextModel,
  countTilePatches,
  readImageToken,
  readSide,
  readVitShape,
  siglip,
  type VisionArchitecture,
} from "./vision-architecture.ts";

const VIT_DEFAULTS = {
  hidden_size: 1152,
  intermediate_size: 3072,
  num_hidden_layers: 12,
  num_attention_heads: 16,
  image_size: 224,
  patch_size: 32,
  hidden_act: "gelu_pytorch_tanh",
  layer_norm_eps: 1e-6,
};

/** SigLIP on each tile, then pixel shuffle and one linear.  */
export const idefics3: VisionArchitecture = {
  modelType: "idefics3",
  className: "Idefics3ForConditionalGeneration",
  prefixes: {
    "model.": ["model.text_model."],
    "vision_model.": ["model.vision_model."],
    "connector.": ["model.connector."],
  },
  build(e, config, processor) {
    const decoder = buildTextModel(config, "llama");
    const vit = config.sectionOrEmpty("vision_config").withDefaults(VIT_DEFAULTS);
    const shape = readVitShape(vit);
    const imageSize = readSide(vit, "image_size");
    const side = Math.floor(imageSize / shape.patchSize);
    const vision: Vision = {
      family: "idefics3",
      imageTokenId: readImageToken(config, decoder, 128_257),
      patchSize: shape.patchSize,
      mergeSize: config.size("scale_factor", 2),
      tileSize: processor.sectionOrEmpty("max_image_size").size("longest_edge", imageSize),
      positionTable: { side, lookup: "nearest" },
    };
    const maxRows = countTilePatches(config, "scale_factor", vision) ** 2;

    const x = e.merge(siglip(e, "vision_model", shape, side, processor), vision.mergeSize);
    const ops = e.output(e.linear(x, "connector.modality_projection.proj", decoder.hiddenSize));
    return { decoder, encoder: { ops, maxRows }, vision };
  },
};

export const smolvlm: VisionArchitecture = {
  ...idefics3,
  modelType: "smolvlm",
  className: "SmolVLMForConditionalGeneration",
};
