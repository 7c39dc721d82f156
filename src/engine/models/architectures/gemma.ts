// Gemma 2 and Gemma 3, and what Gemma 4 shares with them.
import type { Config } from "../config.ts";
import type { Activation, ActivationFunction, Graph, Rope } from "../graph.ts";
import type { AttentionOptions, GraphBuilder } from "../graph-builder.ts";
import type { LayerBuilder } from "../layer-builder.ts";
import { type RopeOptions, readRope } from "../rope.ts";
import {
  type Architecture,
  type DecoderShape,
  readActivation,
  readDecoderShape,
  readLayerTypes,
} from "./architecture.ts";

export const [LOCAL, GLOBAL] = ["sliding_attention", "full_attention"] as const;
export type LayerType = typeof LOCAL | typeof GLOBAL;

/** What transformers assumes in all three families. The published vision models leave many of these out. */
export const GEMMA_DEFAULTS = {
  hidden_size: 2304,
  intermediate_size: 9216,
  num_hidden_layers: 26,
  num_attention_heads: 8,
  num_key_value_heads: 4,
  head_dim: 256,
  tie_word_embeddings: true,
};

export interface GemmaShape extends DecoderShape {
  layerTypes: LayerType[];
  window: number;
  activation: ActivationFunction;
  bias: boolean;
  logitCap: number | undefined;
}

const readCap = (config: Config, key: string) => (config.has(key) ? config.positive(key) : undefined);

/** Unless the config lists the layers' types, one in every `period` is global. */
export function readGemmaShape(config: Config, defaults: { period: number; window: number }): GemmaShape {
  const shape = readDecoderShape(config);
  const layerTypes =
    (readLayerTypes(config, "layer_types", shape.layers, [LOCAL, GLOBAL]) as LayerType[] | undefined) ??
    Array.from({ length: shape.layers }, (_, layer) => ((layer + 1) % defaults.period === 0 ? GLOBAL : LOCAL));
  if (config.isNull("sliding_window") && layerTypes.includes(LOCAL)) {
    throw config.refusal("sliding_window", "the sliding_attention layers need one");
  }
  return {
    ...shape,
    layerTypes,
    window: config.size("sliding_window", defaults.window),
    activation: readActivation(config, "hidden_activation", "gelu_pytorch_tanh"),
    bias: config.flag("attention_bias", false),
    logitCap: readCap(config, "final_logit_softcapping"),
  };
}

/** The part of `rope_parameters` for one type of layer. */
export function readRopeSection(config: Config, type: LayerType): Config {
  const sections = config.sectionOrEmpty("rope_parameters");
  const other = sections.keys().find((key) => key !== LOCAL && key !== GLOBAL);
  if (other) throw sections.refusal(other, `each type of layer has its own settings, under ${LOCAL} or ${GLOBAL}`);
  return sections.sectionOrEmpty(type);
}

export function readLayerRope(config: Config, parameters: Config, headSize: number, theta: number): Rope {
  const options: RopeOptions = { maxPositions: 131_072, parameters: parameters.withDefaults({ rope_theta: theta }) };
  const rope = readRope(config, headSize, options);
  if (!rope.dynamic && !rope.long) return rope;
  throw parameters.refusal(parameters.has("rope_type") ? "rope_type" : "type", "one type of layer cannot be scaled so");
}

export function gemmaMlp(
  g: LayerBuilder,
  x: Activation,
  name: string,
  { intermediateSize, hiddenSize, activation }: Pick<GemmaShape, "intermediateSize" | "hiddenSize" | "activation">,
): Activation {
  const gated = { size: intermediateSize, activation, gated: true };
  return g.linear(g.upLinear(x, [`${name}.gate_proj`, `${name}.up_proj`], gated), `${name}.down_proj`, hiddenSize);
}

export const embedGemma = (g: GraphBuilder, { vocabSize, hiddenSize }: GemmaShape): Activation =>
  g.embed("model.embed_tokens", { vocabSize, hiddenSize, tokenScale: Math.sqrt(hiddenSize) });

export const endGemma = (g: GraphBuilder, x: Activation, { tied, logitCap }: GemmaShape): Graph => ({
  ...g.lmHead(x, "lm_head", { tied, softcap: logitCap }),
  overflowsF16: true,
});

/** Each branch has a norm before it and one after it, and norms multiply by 1 + weight. */
function buildGemma(
  g: GraphBuilder,
  config: Config,
  shape: GemmaShape,
  describeAttention: (name: string, type: LayerType) => AttentionOptions,
): Graph {
  config.require("use_bidirectional_attention", false);
  const { hiddenSize, bias } = shape;
  const scale = config.positive("query_pre_attn_scalar", 256) ** -0.5;
  const norm = (x: Activation, module: string) => g.rmsNorm(x, module, shape.epsilon, { offset: 1 });
  let x = embedGemma(g, shape);
  for (const [layer, type] of shape.layerTypes.entries()) {
    const name = `model.layers.${layer}`;
    const attention = `${name}.self_attn`;
    let h = norm(x, `${name}.input_layernorm`);
    h = g.qkvLinear(h, [`${attention}.q_proj`, `${attention}.k_proj`, `${attention}.v_proj`], shape, { bias });
    h = g.attention(h, { scale, window: type === LOCAL ? shape.window : null, ...describeAttention(attention, type) });
    h = g.linear(h, `${attention}.o_proj`, hiddenSize, { bias });
    x = g.add(x, norm(h, `${name}.post_attention_layernorm`));
    h = gemmaMlp(g, norm(x, `${name}.pre_feedforward_layernorm`), `${name}.mlp`, shape);
    x = g.add(x, norm(h, `${name}.post_feedforward_layernorm`));
  }
  return endGemma(g, norm(x, "model.norm"), shape);
}

export const gemma2: Architecture = {
  modelType: "gemma2",
  className: "Gemma2ForCausalLM",
  build(g, given) {
    const caps = { attn_logit_softcapping: 50, final_logit_softcapping: 30 };
    const config = given.withDefaults({ ...GEMMA_DEFAULTS, ...caps, vocab_size: 256_000 });
    const shape = readGemmaShape(config, { period: 2, window: 4096 });
    const rope = readRope(config, shape.headSize, { maxPositions: 8192 });
    const softcap = readCap(config, "attn_logit_softcapping");
    return buildGemma(g, config, shape, () => ({ rope, softcap }));
  },
};

/** `bidirectional` lets an image's tokens see one another. */
export function buildGemma3(g: GraphBuilder, given: Config, bidirectional = false): Graph {
  const config = given.withDefaults({ ...GEMMA_DEFAULTS, vocab_size: 262_208 });
  const capKey = "attn_logit_softcapping";
  // transformers ignores it and vLLM applies it, so it is unknown which of them matches the training.
  if (config.has(capKey)) throw config.refusal(capKey, "Gemma 3 has no cap on attention scores");
  const shape = readGemmaShape(config, { period: config.size("sliding_window_pattern", 6), window: 4096 });
  const { headSize, epsilon } = shape;
  const global = readRopeSection(config, GLOBAL);
  const scaled = config.section("rope_scaling")?.withDefaults(global) ?? global;
  const localTheta = config.positive("rope_local_base_freq", 1e4);
  const ropes = {
    [GLOBAL]: readLayerRope(config, scaled, headSize, config.positive("rope_theta", 1e6)),
    [LOCAL]: readLayerRope(config, readRopeSection(config, LOCAL), headSize, localTheta),
  };
  return buildGemma(g, config, shape, (name, type) => ({
    rope: ropes[type],
    qkNorm: { query: `${name}.q_norm`, key: `${name}.k_norm`, epsilon, offset: 1 },
    bidirectional,
  }));
}

export const gemma3: Architecture = {
  modelType: "gemma3_text",
  className: "Gemma3ForCausalLM",
  build: (g, config) => buildGemma3(g, config),
};
