import { credentials, Metadata, makeGenericClientConstructor } from "@grpc/grpc-js";
import { onTestFinished } from "vitest";
import { MII_SERVICE } from "../../src/protocols/mii/service.ts";
import { packKwargs } from "../../src/protocols/mii/wire.ts";
import { TRITON_SERVICE } from "../../src/protocols/triton/service.ts";
import { encodeElements, readTensors } from "../../src/protocols/triton/tensors.ts";
import { scriptedEngine } from "../engine/scripted-engine.ts";
import { startTestServer } from "./support.ts";

const Client = makeGenericClientConstructor({ ...TRITON_SERVICE, ...MII_SERVICE }, "both");

/** A client of both services, with a connection of its own, that closes with the test. */
export function grpcClient(server, headers = {}) {
  const client = new Client(new URL(server.urls[1]).host, credentials.createInsecure(), {
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
  });
  onTestFinished(() => client.close());
  const metadata = Metadata.fromHttp2Headers(headers);
  const quiet = (call) => call.on("error", () => {});
  return {
    close: () => client.close(),
    start: (method, request) => client[method](request, metadata, () => {}),
    ask: (method, request = {}) =>
      new Promise((resolve, reject) =>
        client[method](request, metadata, (error, reply) => (error ? reject(error) : resolve(reply))),
      ),
    tritonStream: () => quiet(client.ModelStreamInfer(metadata)),
    miiStream: (request) => quiet(client.GeneratorReplyStream(request, metadata)),
  };
}

/** Collects a call's remaining messages and its final status. */
export async function readToEnd(call) {
  const messages = [];
  call.on("data", (message) => messages.push(message));
  const [status] = await Promise.all(
    ["status", "end"].map((event) => new Promise((resolve) => call.once(event, resolve))),
  );
  return { messages, code: status.code, details: status.details };
}

const inferDatatype = (value) =>
  typeof value === "string"
    ? "BYTES"
    : typeof value === "boolean"
      ? "BOOL"
      : Number.isInteger(value)
        ? "INT32"
        : "FP32";

/** A value is one row, and an array of arrays is several. */
export function inferRequest(values, rest = {}) {
  const inputs = Object.entries(values).map(([name, value]) => {
    const rows = Array.isArray(value?.[0]) ? value : [[value].flat()];
    return { name, datatype: inferDatatype(rows[0][0]), shape: [rows.length, rows[0].length], data: rows.flat() };
  });
  return { model_name: "ensemble", inputs, raw_input_contents: inputs.map(encodeElements), ...rest };
}

export function readOutputs({ outputs, raw_output_contents }) {
  return Object.fromEntries(readTensors(outputs, raw_output_contents).map(({ name, read }) => [name, read()]));
}

export const isFinal = ({ infer_response }) => infer_response.parameters.triton_final_response.bool_param;

export const miiRequest = (prompts, kwargs = {}) => ({
  request: [prompts].flat().map((prompt) => Buffer.from(prompt)),
  query_kwargs: packKwargs(kwargs),
});

/** A server over the scripted engine, whose prompts are one token id, written as text. It closes with the test. */
export async function scriptedGrpcServer(options = {}, engineOptions = {}) {
  const { engine } = await scriptedEngine({ stepMs: 1, ...engineOptions });
  const processInput = engine.processInput.bind(engine);
  engine.processInput = (prompt, settings) => {
    const { text, ...own } = typeof prompt === "string" ? { text: prompt } : prompt;
    return processInput({ ...own, tokenIds: [Number(text) || 1] }, settings);
  };
  const server = await startTestServer(engine, { grpcPort: 0, ...options });
  onTestFinished(() => server.close());
  return server;
}
