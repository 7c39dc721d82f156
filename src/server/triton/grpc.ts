import { randomUUID } from "node:crypto";
import { type ServerDuplexStream, status } from "@grpc/grpc-js";
import { onAbort } from "../../engine/on-abort.ts";
import { decodeText } from "../../protocols/text.ts";
import { TRITON_SERVICE } from "../../protocols/triton/service.ts";
import { encodeElements, readTensors, type Tensor } from "../../protocols/triton/tensors.ts";
import {
  FINAL_RESPONSE,
  type InferRequest,
  type InferResponse,
  type ModelRef,
  type StreamResponse,
} from "../../protocols/triton/wire.ts";
import { createSender, type GrpcProtocol, identifyCaller, toGrpcStatus, unary } from "../grpc/call.ts";
import { LIMITS } from "../limits.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";
import { Inference } from "./inference.ts";
import { checkTensorParameters, readRows } from "./inputs.ts";
import { checkModel, MODEL_VERSION, modelConfig, modelIndex, modelMetadata, SERVER_METADATA, serves } from "./model.ts";

const NAME = "triton-grpc";

function createInference(service: Service, caller: Caller, request: InferRequest): Inference {
  checkModel(service, { name: request.model_name, version: request.model_version });
  checkTensorParameters([...request.inputs, ...request.outputs]);
  const rows = readRows(
    readTensors(request.inputs, request.raw_input_contents),
    Object.entries(request.parameters).map(([name, { string_param, ...other }]) => [
      name,
      string_param ? decodeText(name, string_param) : (Object.values(other)[0] ?? null),
    ]),
  );
  const wanted = request.outputs.map(({ name }) => name);
  return new Inference(service, caller, rows, wanted);
}

function buildResponse({ model_name, id }: InferRequest, outputs: Tensor[], final: boolean): InferResponse {
  const parameters = { [FINAL_RESPONSE]: { bool_param: final } };
  return {
    model_name,
    model_version: MODEL_VERSION,
    id,
    parameters,
    outputs,
    raw_output_contents: outputs.map(encodeElements),
  };
}

/** Requests on a stream run concurrently. A failed request gets an error message, and the others continue. */
function streamInfer(
  service: Service,
  closing: AbortSignal,
  call: ServerDuplexStream<InferRequest, StreamResponse>,
): void {
  const connection = identifyCaller(call, NAME);
  const errorEndsStream = call.metadata.get("triton_grpc_error")[0] === "true";
  const send = createSender<StreamResponse>(call, connection.signal);
  let open = 0;

  function updateStream(): void {
    if (call.writableEnded) return;
    // Finished requests leave the server's queue before they are read. Only this pause limits a client that sends and
    // never reads.
    if (open >= LIMITS.sequences && call.writableNeedDrain) call.pause();
    else call.resume();
    if (open > 0) return;
    if (call.readableEnded) call.end();
    else if (closing.aborted) call.emit("error", { code: status.UNAVAILABLE, details: service.notReadyReason });
  }

  async function handleRequest(request: InferRequest): Promise<void> {
    const caller = { ...connection, id: randomUUID() };
    try {
      for await (const responses of createInference(service, caller, request).responses()) {
        for (const { outputs, final } of responses) {
          await send({ error_message: "", infer_response: buildResponse(request, outputs, final) });
        }
      }
    } catch (error) {
      const failure = toGrpcStatus(service, caller, error);
      if (!errorEndsStream)
        await send({ error_message: failure.details, infer_response: buildResponse(request, [], true) });
      else if (!call.writableEnded) call.emit("error", failure);
    }
  }

  call.on("data", async (request: InferRequest) => {
    open++;
    updateStream();
    await handleRequest(request);
    open--;
    updateStream();
  });
  call.on("end", updateStream).on("drain", updateStream).once("close", onAbort(closing, updateStream));
}

export const tritonGrpc: GrpcProtocol = {
  name: NAME,
  definition: TRITON_SERVICE,
  noAuth: ["ServerLive", "ServerReady", "ModelReady"],
  textFieldNumber: 7,
  handlers: (service, closing) => ({
    ServerLive: unary(service, NAME, () => ({ live: service.live })),
    ServerReady: unary(service, NAME, () => ({ ready: !service.notReadyReason })),
    ServerMetadata: unary(service, NAME, () => SERVER_METADATA),
    RepositoryIndex: unary(service, NAME, () => ({ models: modelIndex(service) })),
    ModelReady: unary(service, NAME, (model: ModelRef) => ({
      ready: !service.notReadyReason && serves(service, model),
    })),
    ModelMetadata: unary(service, NAME, (model: ModelRef) => modelMetadata(service, model)),
    ModelConfig: unary(service, NAME, (model: ModelRef) => ({ config: modelConfig(service, model) })),
    ModelInfer: unary(service, NAME, async (request: InferRequest, caller) =>
      buildResponse(request, await createInference(service, caller, request).complete(), true),
    ),
    ModelStreamInfer: (call: ServerDuplexStream<InferRequest, StreamResponse>) => streamInfer(service, closing, call),
  }),
};
