import type { TensorHeader, WireTensor } from "./tensors.ts";

/** The parameter that marks a request's last response on a stream. */
export const FINAL_RESPONSE = "triton_final_response";
/** Asks the server to send the final flag even if that takes an extra response with no outputs. */
export const EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response";

export interface ServerMetadata {
  name: string;
  version: string;
  extensions: string[];
}

export interface ModelRef {
  name: string;
  /** Empty to let the server choose. */
  version: string;
}

export interface ModelEntry {
  name: string;
  version?: string;
  /** `READY`, for a model that is loaded. */
  state?: string;
}

/** Shapes include the batch dimension, if there is one. -1 is any size. */
export interface ModelMetadata {
  name: string;
  versions: string[];
  platform: string;
  inputs: TensorHeader[];
  outputs: TensorHeader[];
}

/** `dims` leave out the batch dimension. */
export interface ConfiguredTensor {
  name: string;
  data_type: string;
  dims: number[];
  optional?: boolean;
}

export interface ModelConfig {
  name: string;
  platform: string;
  backend: string;
  /** 0 for a model with no batch dimension. */
  max_batch_size: number;
  input: ConfiguredTensor[];
  output: ConfiguredTensor[];
  ensemble_scheduling?: { step: { model_name: string }[] } | null;
  /** Only a decoupled model can send several responses to one request. */
  model_transaction_policy?: { decoupled: boolean } | null;
}

/** Exactly one field is set. */
export interface Parameter {
  bool_param?: boolean;
  int64_param?: number;
  string_param?: Buffer;
  double_param?: number;
  uint64_param?: number;
}

interface Parameterised {
  parameters?: Record<string, Parameter>;
}

interface Envelope {
  model_name: string;
  model_version: string;
  id: string;
  parameters: Record<string, Parameter>;
}

export interface InferRequest extends Envelope {
  inputs: (WireTensor & Parameterised)[];
  /** An empty list asks for all outputs. */
  outputs: ({ name: string } & Parameterised)[];
  raw_input_contents: Buffer[];
}

export interface InferResponse extends Envelope {
  outputs: WireTensor[];
  raw_output_contents: Buffer[];
}

export interface StreamResponse {
  /** Empty on success. */
  error_message: string;
  infer_response: InferResponse | null;
}
