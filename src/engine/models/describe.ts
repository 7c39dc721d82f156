import type { Architecture, Shape } from "./architectures/architecture.ts";
import { gpt2 } from "./architectures/gpt2.ts";
import { internlm2, llama, mistral, qwen2, qwen3 } from "./architectures/llama-family.ts";
import { mixtral, qwen3Moe } from "./architectures/mixtures.ts";
import type { Config } from "./config.ts";
import { describePacking } from "./packing.ts";
import type { FloatFormat } from "./types.ts";

const ARCHITECTURES = [llama, mistral, mixtral, qwen2, qwen3, qwen3Moe, internlm2, gpt2];
const SUPPORTED = `The supported model types are ${ARCHITECTURES.map(({ modelType }) => modelType).join(", ")}`;

/** Keys whose presence marks a kind of model that the decoder cannot run. */
const UNSUPPORTED_KINDS = [
  { kind: "vision models", keys: ["vision_config", "mm_vision_tower"] },
  { kind: "mixtures with shared experts", keys: ["n_shared_experts", "shared_expert_intermediate_size"] },
  { kind: "models whose layers differ in shape", keys: ["per_layer_config"] },
];

const FORMAT_OF_DTYPE = new Map<string, FloatFormat>([
  ["float32", "f32"],
  ["float16", "f16"],
  ["bfloat16", "bf16"],
]);

export interface Description extends Shape {
  architecture: Architecture;
}

/** Maps a `config.json` onto the decoder, or refuses it with the name of what is unsupported. */
export function describeModel(config: Config): Description {
  const modelType = config.text("model_type");
  for (const { kind, keys } of UNSUPPORTED_KINDS) {
    const key = keys.find((candidate) => config.has(candidate));
    if (key) throw config.refusal(key, `${kind}, such as this ${modelType}, are not supported. ${SUPPORTED}`);
  }
  const architecture = ARCHITECTURES.find((candidate) => candidate.modelType === modelType);
  if (!architecture) throw config.refusal("model_type", `that architecture is not supported. ${SUPPORTED}`);

  const expertsKey = ["num_local_experts", "num_experts", "n_routed_experts"].find((key) => config.has(key));
  if (expertsKey && !architecture.tensors.experts) {
    throw config.refusal(expertsKey, "mixtures of experts are supported only as mixtral and qwen3_moe");
  }
  const classNames = config.texts("architectures").map((name) => name.toLowerCase());
  if (classNames.length > 0 && !classNames.includes(architecture.className.toLowerCase())) {
    throw config.refusal("architectures", `only ${architecture.className} is supported for this model type`);
  }
  config.require("is_causal", true);
  const { spec, ...limits } = architecture.shape(config);
  const packing = describePacking(config, spec);
  return { architecture, ...limits, spec: { ...spec, ...(packing && { packing }) } };
}

/** The width that the config declares. Dummy weights take it; real ones have their own. */
export function declaredFormat(config: Config): FloatFormat {
  const key = config.has("dtype") ? "dtype" : "torch_dtype";
  const format = FORMAT_OF_DTYPE.get(config.text(key, "float32"));
  if (!format) throw config.refusal(key, `only ${[...FORMAT_OF_DTYPE.keys()].join(", ")} are supported`);
  return format;
}
