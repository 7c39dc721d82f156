import { describeValue } from "../../errors.ts";
import type { TensorHeader } from "../../protocols/triton/tensors.ts";
import type {
  ConfiguredTensor,
  ModelConfig,
  ModelEntry,
  ModelMetadata,
  ModelRef,
  ServerMetadata,
} from "../../protocols/triton/wire.ts";
import { VERSION } from "../../version.ts";
import { ApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { listUrlNames } from "../model-names.ts";
import type { Service } from "../service.ts";

export const MODEL_VERSION = "1";

/** The names that TensorRT-LLM's clients use for any model. */
const ALIASES = ["ensemble", "tensorrt_llm_bls"];

/** A datatype, and a shape without the batch dimension. */
type Declaration = readonly [datatype: string, ...dims: number[]];

/** The TensorRT-LLM ensemble's inputs, in old and new spellings, and then a few of vLLM's settings. */
export const INPUTS = {
  text_input: ["BYTES", 1],
  max_tokens: ["INT32", 1],
  stream: ["BOOL", 1],
  exclude_input_in_output: ["BOOL", 1],
  num_return_sequences: ["INT32", 1],
  min_tokens: ["INT32", 1],
  min_length: ["INT32", 1],
  stop_words: ["BYTES", -1],
  bad_words: ["BYTES", -1],
  end_id: ["INT32", 1],
  pad_id: ["INT32", 1],
  temperature: ["FP32", 1],
  top_k: ["INT32", 1],
  top_p: ["FP32", 1],
  seed: ["UINT64", 1],
  random_seed: ["UINT64", 1],
  repetition_penalty: ["FP32", 1],
  presence_penalty: ["FP32", 1],
  frequency_penalty: ["FP32", 1],
  embedding_bias_words: ["BYTES", -1],
  embedding_bias_weights: ["FP32", -1],
  beam_width: ["INT32", 1],
  // It only ranks beams, so it has no effect with one beam.
  length_penalty: ["FP32", 1],
  prompt_embedding_table: ["FP16", -1, -1],
  prompt_vocab_size: ["INT32", 1],
  return_log_probs: ["BOOL", 1],
  return_num_input_tokens: ["BOOL", 1],
  return_num_output_tokens: ["BOOL", 1],
  return_finish_reason: ["BOOL", 1],
  ignore_eos: ["BOOL", 1],
  stop_token_ids: ["INT32", -1],
  min_p: ["FP32", 1],
} as const satisfies Record<string, Declaration>;

export const OUTPUTS = {
  text_output: ["BYTES", -1],
  cum_log_probs: ["FP32", -1],
  output_log_probs: ["FP32", -1, -1],
  batch_index: ["INT32", 1],
  sequence_index: ["INT32", 1],
  num_input_tokens: ["INT32", 1],
  num_output_tokens: ["INT32", 1],
  finish_reason: ["BYTES", -1],
} as const satisfies Record<string, Declaration>;

export type InputName = keyof typeof INPUTS;
export type OutputName = keyof typeof OUTPUTS;

export const REQUIRED: readonly string[] = ["text_input", "max_tokens"] satisfies InputName[];

export function serves({ modelName }: Service, { name, version }: ModelRef): boolean {
  return [...listUrlNames(modelName), ...ALIASES].includes(name) && ["", MODEL_VERSION].includes(version);
}

export function checkModel(service: Service, model: ModelRef): void {
  if (serves(service, model)) return;
  const asked = `${describeValue(model.name)}${model.version && `, version ${describeValue(model.version)}`}`;
  const served = `${listUrlNames(service.modelName)[0]}, ${ALIASES.join(" or ")}, version ${MODEL_VERSION}`;
  throw new ApiError("not-found", `There is no model ${asked}. Use ${served}.`);
}

export const SERVER_METADATA: ServerMetadata = {
  name: "llmbench",
  version: VERSION,
  extensions: ["generate", "model_configuration", "binary_tensor_data", "parameters"],
};

/** Leaves out the aliases, so that a client that expects a single model finds exactly one. */
export function modelIndex({ modelName, notReadyReason }: Service): ModelEntry[] {
  return [
    {
      name: listUrlNames(modelName)[0] as string,
      version: MODEL_VERSION,
      state: notReadyReason ? "UNAVAILABLE" : "READY",
    },
  ];
}

export function modelMetadata(service: Service, model: ModelRef): ModelMetadata {
  checkModel(service, model);
  const headers = (tensors: Record<string, Declaration>): TensorHeader[] =>
    Object.entries(tensors).map(([name, [datatype, ...dims]]) => ({ name, datatype, shape: [-1, ...dims] }));
  return {
    name: model.name,
    versions: [MODEL_VERSION],
    platform: "llmbench",
    inputs: headers(INPUTS),
    outputs: headers(OUTPUTS),
  };
}

export function modelConfig(service: Service, model: ModelRef): ModelConfig {
  checkModel(service, model);
  const configured = (tensors: Record<string, Declaration>): ConfiguredTensor[] =>
    Object.entries(tensors).map(([name, [datatype, ...dims]]) => ({
      name,
      data_type: `TYPE_${datatype === "BYTES" ? "STRING" : datatype}`,
      dims,
    }));
  return {
    name: model.name,
    platform: "llmbench",
    backend: "llmbench",
    max_batch_size: LIMITS.sequences,
    input: configured(INPUTS).map((input) => ({ ...input, optional: !REQUIRED.includes(input.name) })),
    output: configured(OUTPUTS),
    model_transaction_policy: { decoupled: true },
  };
}
