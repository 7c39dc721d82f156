import type { FastifyReply, FastifyRequest } from "fastify";
import { z } from "zod";
import { decodeRaw, elementCount, encodeElements, sizeMismatch, type Tensor } from "../../protocols/triton/tensors.ts";
import { ApiError, invalidParam } from "../api-error.ts";
import { parseJsonBody } from "../http/body.ts";
import { dataEvent, sendEvents } from "../http/event-stream.ts";
import { jsonPayload } from "../http/json-response.ts";
import { anyArray, parseBody, shortArray } from "../parse-body.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";
import { Inference } from "./inference.ts";
import { checkTensorParameters, flatten, type InputTensor, readRows } from "./inputs.ts";
import { MODEL_VERSION } from "./model.ts";

/** If a body has raw tensors, this header gives the length of the JSON before them. */
const JSON_LENGTH = "Inference-Header-Content-Length";

interface Body {
  json: unknown;
  /** The bytes after the JSON. */
  raw: Buffer;
}

export async function readBody({ body, headers }: FastifyRequest): Promise<Body> {
  const bytes = (body as Buffer | undefined) ?? Buffer.alloc(0);
  const length = Number(headers[JSON_LENGTH.toLowerCase()] ?? bytes.length);
  if (!Number.isInteger(length) || length < 0 || length > bytes.length) {
    throw new ApiError("invalid", `${JSON_LENGTH} must be a whole number within the body's ${bytes.length} bytes.`);
  }
  return { json: await parseJsonBody(bytes.subarray(0, length)), raw: bytes.subarray(length) };
}

interface HttpCall {
  service: Service;
  caller: Caller;
  /** The model's name as the client gave it. */
  model: string;
  body: Body;
  reply: FastifyReply;
}

export const errorBody = ({ message }: ApiError) => ({ error: message });

const ENVELOPE = { id: z.string().nullish(), parameters: z.looseObject({}).nullish() };
const GENERATE = z.looseObject(ENVELOPE);

const envelope = (model: string, id: string | null | undefined) => ({
  id: id ?? undefined,
  model_name: model,
  model_version: MODEL_VERSION,
});

/** In `generate` and `generate_stream`, inputs and outputs are plain fields. */
function parseGenerateCall({ service, caller, model, body }: HttpCall) {
  const { id, parameters, ...fields } = parseBody(GENERATE, body.json);
  const rows = readRows([], [...Object.entries(fields), ...Object.entries(parameters ?? {})]);
  return {
    inference: new Inference(service, caller, rows),
    json: (outputs: Tensor[]) => ({
      ...envelope(model, id),
      ...Object.fromEntries(outputs.map(({ name, data }) => [name, data.length === 1 ? data[0] : data])),
    }),
  };
}

async function generate(call: HttpCall): Promise<unknown> {
  const { inference, json } = parseGenerateCall(call);
  return jsonPayload(call.reply, json(await inference.complete()));
}

function generateStream(call: HttpCall): Promise<void> {
  const { inference, json } = parseGenerateCall(call);
  return sendEvents(call.reply, inference.responses(), {
    *events(responses) {
      for (const { outputs } of responses) yield* dataEvent(json(outputs));
    },
    failure: (apiError) => dataEvent(errorBody(apiError)),
  });
}

const MAX_AXES = 8;
const MAX_TENSORS = 1024;

const INPUT = z.object({
  name: z.string(),
  datatype: z.string(),
  shape: shortArray(z.int(), MAX_AXES, "sizes"),
  parameters: z.looseObject({ binary_data_size: z.int().min(0, "at least 0").optional() }).nullish(),
  data: anyArray("an array").optional(),
});
const OUTPUT = z.object({
  name: z.string(),
  parameters: z.looseObject({ binary_data: z.boolean().optional() }).nullish(),
});
const INFER = z.object({
  ...ENVELOPE,
  inputs: shortArray(INPUT, MAX_TENSORS, "tensors"),
  outputs: shortArray(OUTPUT, MAX_TENSORS, "tensors").nullish(),
});

/** An input has its elements in the JSON, or else in the next part of the raw bytes. */
function readInputTensors(inputs: z.output<typeof INPUT>[], raw: Buffer): InputTensor[] {
  let taken = 0;
  const tensors = inputs.map(({ parameters, data, ...header }) => {
    const size = parameters?.binary_data_size;
    if ((size === undefined) === (data === undefined)) {
      throw invalidParam(header.name.slice(0, 100), "needs data or the parameter binary_data_size, and not both");
    }
    const bytes = raw.subarray(taken, taken + (size ?? 0));
    taken += size ?? 0;
    const read = () => {
      if (!data) return decodeRaw(header, bytes);
      const elements = flatten(data, MAX_AXES);
      if (elements.length !== elementCount(header)) throw sizeMismatch(header, `${elements.length} in data`);
      return elements;
    };
    return { ...header, read };
  });
  if (taken === raw.length) return tensors;
  throw new ApiError(
    "invalid",
    `The inputs' binary_data_size comes to ${taken} bytes, but ${raw.length} follow the JSON.`,
  );
}

/** The KServe infer call, which `tritonclient.http` uses. */
async function infer({ service, caller, model, body, reply }: HttpCall): Promise<unknown> {
  const { id, parameters, inputs, outputs: wanted } = parseBody(INFER, body.json);
  checkTensorParameters([...inputs, ...(wanted ?? [])]);
  const rows = readRows(readInputTensors(inputs, body.raw), Object.entries(parameters ?? {}));
  const asksRaw = new Map(wanted?.map(({ name, parameters }) => [name, parameters?.binary_data]));
  const tensors = await new Inference(service, caller, rows, [...asksRaw.keys()]).complete();

  const raw: Buffer[] = [];
  const outputs = tensors.map((tensor) => {
    if (!(asksRaw.get(tensor.name) ?? parameters?.binary_data_output)) return tensor;
    const bytes = encodeElements(tensor);
    raw.push(bytes);
    return { ...tensor, data: undefined, parameters: { binary_data_size: bytes.length } };
  });
  const json = { ...envelope(model, id), outputs };
  if (raw.length === 0) return jsonPayload(reply, json);
  const head = Buffer.from(JSON.stringify(json));
  reply.header(JSON_LENGTH, head.length);
  return Buffer.concat([head, ...raw]);
}

/** The handlers, by the last component of the path. */
export const HTTP_CALLS = new Map<string | undefined, (call: HttpCall) => Promise<unknown>>([
  ["generate", generate],
  ["generate_stream", generateStream],
  ["infer", infer],
]);
