import type { Config } from "../config.ts";
import type { EncoderBuilder } from "../encoder-builder.ts";
import type { Activation } from "../graph.ts";
import type { Vision } from "../vision.ts";
import { LLAVA_PREFIXES, llavaProjector } from "./llava.ts";
import {
  buildTextModel,
  countTilePatches,
  listLayers,
  readFeatureLayers,
  readImageToken,
  readNormalization,
  readSide,
  readVitShape,
  type VisionArchitecture,
  type VitShape,
  vitMlp,
} from "./vision-architecture.ts";

const VIT_DEFAULTS = {
  hidden_size: 1024,
  intermediate_size: 4096,
  num_hidden_layers: 24,
  num_attention_heads: 16,
  image_size: 448,
  patch_size: 14,
  hidden_act: "gelu",
  layer_norm_eps: 1e-6,
};

function internVitAttention(e: EncoderBuilder, x: Activation, name: string, vit: Config, shape: VitShape): Activation {
  const modules = [`${name}.q_proj`, `${name}.k_proj`, `${name}.v_proj`];
  const options = { bias: vit.flag("attention_bias", false) };
  const qkNorm = { query: `${name}.q_norm`, key: `${name}.k_norm`, epsilon: 1e-6 };
  const attended = vit.flag("use_qk_norm", false)
    ? e.attention(e.wholeQkvLinear(x, modules, shape, options), { ...shape, qkNorm })
    : e.attention(e.qkvLinear(x, modules, shape, options), shape);
  return e.linear(attended, `${name}.projection_layer`, shape.hiddenSize, { bias: true });
}

function readNorm(vit: Config): "layerNorm" | "rmsNorm" {
  const type = vit.text("norm_type", "layer_norm");
  if (type !== "layer_norm" && type !== "rms_norm") throw vit.refusal("norm_type", "it must be layer_norm or rms_norm");
  return type === "rms_norm" ? "rmsNorm" : "layerNorm";
}

/** InternViT on each tile, with LayerScale on both branches, then pixel shuffle and an MLP. */
export const internvl: VisionArchitecture = {
  modelType: "internvl",
  className: "InternVLForConditionalGeneration",
  prefixes: LLAVA_PREFIXES,
  build(e, config, processor) {
    config.require("vision_feature_select_strategy", "default");
    const decoder = buildTextModel(config, "qwen2");
    const vit = config.sectionOrEmpty("vision_config").withDefaults(VIT_DEFAULTS);
    vit.require("use_absolute_position_embeddings", true);
    const shape = readVitShape(vit);
    const { hiddenSize, patchSize, epsilon } = shape;
    const layers = readFeatureLayers(config, shape.layers, -1);
    const norm = readNorm(vit);
    const hasFinalNorm = !vit.flag("use_mean_pooling", true);
    const vision: Vision = {
      family: "internvl",
      imageTokenId: readImageToken(config, decoder, 151_667),
      patchSize,
      mergeSize: 1 / config.positive("downsample_ratio", 0.5),
      tileSize: readSide(vit, "image_size"),
      classToken: "dropped",
    };
    if (!Number.isInteger(vision.mergeSize)) throw config.refusal("downsample_ratio", "it must be 1 over an integer");
    const side = countTilePatches(config, "downsample_ratio", vision);
    const maxRows = 1 + side ** 2;

    let x = e.embedPatches("vision_tower.embeddings.patch_embeddings.projection", {
      ...shape,
      normalization: readNormalization(processor),
      bias: true,
      classToken: { tensor: "vision_tower.embeddings.cls_token", shape: [1, 1, hiddenSize] },
      positions: { tensor: "vision_tower.embeddings.position_embeddings", shape: [1, maxRows, hiddenSize] },
    });
    for (let layer = 0; layer < layers; layer++) {
      const name = `vision_tower.encoder.layer.${layer}`;
      let h = e[norm](x, `${name}.layernorm_before`, epsilon);
      x = e.addScaled(x, internVitAttention(e, h, `${name}.attention`, vit, shape), `${name}.lambda_1`);
      h = e[norm](x, `${name}.layernorm_after`, epsilon);
      x = e.addScaled(x, vitMlp(e, h, [`${name}.mlp.fc1`, `${name}.mlp.fc2`], shape), `${name}.lambda_2`);
    }
    // transformers applies the final norm only if the last layer is named as -1.
    const isLast = config.withDefaults({ vision_feature_layer: -1 }).is("vision_feature_layer", -1);
    if (hasFinalNorm && isLast) x = e.layerNorm(x, "vision_tower.layernorm", epsilon);
    x = e.layerNorm(e.merge(x, vision.mergeSize), "multi_modal_projector.layer_norm", 1e-5);
    return {
      decoder,
      encoder: { ops: e.output(llavaProjector(e, x, config, decoder.hiddenSize)), maxRows },
      vision: { ...vision, positionTable: { side, lookup: "nearest" } },
      unusedTensors: [
        ...listLayers("vision_tower.encoder.layer", layers, shape.layers),
        ...(hasFinalNorm ? ["vision_tower.layernorm."] : []),
        "vision_tower.embeddings.mask_token",
      ],
    };
  },
};
