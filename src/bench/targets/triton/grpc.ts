import { InputError } from "../../../errors.ts";
import { TRITON_SERVICE } from "../../../protocols/triton/service.ts";
import { type Element, encodeElements, readTensors, type Tensor } from "../../../protocols/triton/tensors.ts";
import {
  EMPTY_FINAL_RESPONSE,
  FINAL_RESPONSE,
  type InferRequest,
  type ModelConfig,
  type Parameter,
} from "../../../protocols/triton/wire.ts";
import { ask } from "../grpc/channel.ts";
import { grpcTransport } from "../grpc/transport.ts";
import type { Endpoint, Generation, Transport } from "../protocol.ts";
import type { Catalog } from "./catalog.ts";
import { requestFields } from "./inputs.ts";
import { responseReader } from "./outputs.ts";

/** Undefined unless the server is Triton's kind. */
export async function grpcCatalog(endpoint: Endpoint): Promise<Catalog | undefined> {
  const about = await ask(endpoint, TRITON_SERVICE.ServerMetadata, {});
  if (!about) return undefined;
  return {
    server: about.name,
    version: about.version,
    list: async () => (await ask(endpoint, TRITON_SERVICE.RepositoryIndex, {}))?.models ?? [],
    config: async (model) => (await ask(endpoint, TRITON_SERVICE.ModelConfig, model))?.config,
  };
}

/** Unstreamed requests use the streaming call too, since a decoupled model answers no other. */
export function openGrpc(config: ModelConfig, version: string, endpoint: Endpoint, generation: Generation): Transport {
  const fieldsOf = requestFields(config, generation);
  return grpcTransport(endpoint, TRITON_SERVICE.ModelStreamInfer, (request, listener) => {
    const fields = fieldsOf(request);
    const readOutputs = responseReader(fields, listener);
    let marksFinal = false;
    return {
      request: { ...inferRequest(config, fields), model_version: version },
      read({ error_message, infer_response }) {
        if (error_message) {
          listener.fail("server", error_message);
          return true;
        }
        if (!infer_response) throw new Error("A response has neither an error nor a result.");
        const tensors = readTensors(infer_response.outputs, infer_response.raw_output_contents);
        readOutputs((wanted) => tensors.find(({ name }) => name === wanted)?.read()[0]);
        const final = infer_response.parameters[FINAL_RESPONSE]?.bool_param;
        marksFinal ||= final !== undefined;
        if (final) listener.finish();
        return final === true;
      },
      closed() {
        // Early versions of Triton mark no response as the last.
        if (!marksFinal) listener.finish();
      },
    };
  });
}

/** As Triton does with the body of `generate`: a field is the input of that name, or else a parameter. */
export function inferRequest(config: ModelConfig, fields: Record<string, unknown>): Partial<InferRequest> {
  const inputs: Tensor[] = [];
  const parameters: Record<string, Parameter> = { [EMPTY_FINAL_RESPONSE]: { bool_param: true } };
  for (const [name, value] of Object.entries(fields)) {
    const input = config.input.find((input) => input.name === name);
    if (!input) {
      parameters[name] = parameter(name, value);
      continue;
    }
    const data = [value].flat() as Element[];
    const rank = input.dims.length + (config.max_batch_size > 0 ? 1 : 0);
    const shape = Array.from({ length: rank }, (_, axis) => (axis === rank - 1 ? data.length : 1));
    inputs.push({ name, datatype: input.data_type.replace("TYPE_", "").replace("STRING", "BYTES"), shape, data });
  }
  return { model_name: config.name, parameters, inputs, raw_input_contents: inputs.map(encodeElements) };
}

function parameter(name: string, value: unknown): Parameter {
  if (typeof value === "string") return { string_param: Buffer.from(value) };
  if (typeof value === "boolean") return { bool_param: value };
  if (typeof value === "number") return Number.isInteger(value) ? { int64_param: value } : { double_param: value };
  throw new InputError(`${name} is no input of the model, and a parameter is a string, a number or a boolean.`);
}
