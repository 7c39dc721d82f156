import type { Architecture } from "./architectures/architecture.ts";
import { gpt2 } from "./architectures/gpt2.ts";
import { granite } from "./architectures/granite.ts";
import { internlm2 } from "./architectures/internlm2.ts";
import { llama } from "./architectures/llama.ts";
import { mistral } from "./architectures/mistral.ts";
import { mixtral } from "./architectures/mixtral.ts";
import { phi3 } from "./architectures/phi3.ts";
import { qwen2 } from "./architectures/qwen2.ts";
import { qwen3 } from "./architectures/qwen3.ts";
import { qwen3Moe } from "./architectures/qwen3-moe.ts";
import type { Config } from "./config.ts";
import type { Graph } from "./graph.ts";
import { GraphBuilder } from "./graph-builder.ts";

const ARCHITECTURES = [llama, mistral, mixtral, qwen2, qwen3, qwen3Moe, internlm2, gpt2, phi3, granite];
const SUPPORTED = `The supported model types are ${ARCHITECTURES.map(({ modelType }) => modelType).join(", ")}`;

/** Keys that switch on something that no architecture here computes. */
const UNSUPPORTED_FEATURES = [
  { feature: "vision models", keys: ["vision_config", "mm_vision_tower"] },
  { feature: "MoE models with shared experts", keys: ["n_shared_experts", "shared_expert_intermediate_size"] },
  { feature: "models whose layers differ in shape", keys: ["per_layer_config"] },
];

/** Builds the graph for a config.json, or refuses it with the name of what is unsupported. */
export function buildGraph(config: Config): { architecture: Architecture; graph: Graph } {
  const modelType = config.text("model_type");
  for (const { feature, keys } of UNSUPPORTED_FEATURES) {
    const key = keys.find((candidate) => config.isEnabled(candidate));
    if (key) throw config.refusal(key, `${feature}, such as this ${modelType}, are not supported. ${SUPPORTED}`);
  }
  const architecture = ARCHITECTURES.find((candidate) => candidate.modelType === modelType);
  if (!architecture) throw config.refusal("model_type", `that architecture is not supported. ${SUPPORTED}`);
  const classNames = config.texts("architectures").map((name) => name.toLowerCase());
  if (classNames.length > 0 && !classNames.includes(architecture.className.toLowerCase())) {
    throw config.refusal("architectures", `only ${architecture.className} is supported for this model type`);
  }
  config.require("is_causal", true);

  const expertsKey = ["num_local_experts", "num_experts", "n_routed_experts"].find((key) => config.isEnabled(key));
  if (expertsKey && !architecture.hasExperts) {
    throw config.refusal(expertsKey, `${modelType} is dense, and mixtures of experts have model types of their own`);
  }
  return { architecture, graph: architecture.build(new GraphBuilder(), config) };
}
