import type { FastifyReply } from "fastify";
import { z } from "zod";
import { decodeRaw, elementCount, encodeElements, mismatch, type Tensor } from "../../protocols/triton/tensors.ts";
import { dataEvent, sendEvents } from "../http/event-stream.ts";
import { parseBody } from "../parse.ts";
import { invalid, Refusal } from "../refusal.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";
import { type Body, JSON_LENGTH } from "./http-body.ts";
import { Inference } from "./inference.ts";
import { checkTensorParameters, type Given, readRows } from "./inputs.ts";
import { VERSION } from "./model.ts";

interface HttpCall {
  service: Service;
  caller: Caller;
  /** As the client calls it. */
  model: string;
  body: Body;
  reply: FastifyReply;
}

export const errorBody = ({ message }: Refusal) => ({ error: message });

const ENVELOPE = { id: z.string().nullish(), parameters: z.looseObject({}).nullish() };
const GENERATE = z.looseObject(ENVELOPE);

const envelope = (model: string, id: string | null | undefined) => ({
  id: id ?? undefined,
  model_name: model,
  model_version: VERSION,
});

/** In `generate` and `generate_stream`, inputs and outputs are plain fields. */
function generation({ service, caller, model, body }: HttpCall) {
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

async function generate(call: HttpCall): Promise<object> {
  const { inference, json } = generation(call);
  return json(await inference.whole());
}

function generateStream(call: HttpCall): Promise<void> {
  const { inference, json } = generation(call);
  return sendEvents(call.reply, inference.responses(), {
    events: (responses) => responses.map(({ outputs }) => dataEvent(json(outputs))).join(""),
    failure: (refusal) => dataEvent(errorBody(refusal)),
  });
}

const MOST_AXES = 8;

const INPUT = z.object({
  name: z.string(),
  datatype: z.string(),
  shape: z.array(z.int()).max(MOST_AXES, `at most ${MOST_AXES} sizes`),
  parameters: z.looseObject({ binary_data_size: z.int().min(0, "at least 0").optional() }).nullish(),
  data: z.array(z.unknown()).optional(),
});
const OUTPUT = z.object({
  name: z.string(),
  parameters: z.looseObject({ binary_data: z.boolean().optional() }).nullish(),
});
const INFER = z.object({ ...ENVELOPE, inputs: z.array(INPUT), outputs: z.array(OUTPUT).nullish() });

/** Each input has its elements in the JSON, or else takes its turn of the raw bytes. */
function tensorsOf(inputs: z.output<typeof INPUT>[], raw: Buffer): Given[] {
  let taken = 0;
  const tensors = inputs.map(({ parameters, data, ...header }) => {
    const size = parameters?.binary_data_size;
    if ((size === undefined) === (data === undefined)) {
      throw invalid(header.name.slice(0, 100), "needs data or the parameter binary_data_size, and not both");
    }
    const bytes = raw.subarray(taken, taken + (size ?? 0));
    taken += size ?? 0;
    const read = () => {
      if (!data) return decodeRaw(header, bytes);
      const elements = data.flat(MOST_AXES);
      if (elements.length !== elementCount(header)) throw mismatch(header, `${elements.length} in data`);
      return elements;
    };
    return { ...header, read };
  });
  if (taken === raw.length) return tensors;
  throw new Refusal(
    "invalid",
    `The inputs' binary_data_size comes to ${taken} bytes, but ${raw.length} follow the JSON.`,
  );
}

/** What `tritonclient.http` calls. */
async function infer({ service, caller, model, body, reply }: HttpCall): Promise<object> {
  const { id, parameters, inputs, outputs: wanted } = parseBody(INFER, body.json);
  checkTensorParameters([...inputs, ...(wanted ?? [])]);
  const rows = readRows(tensorsOf(inputs, body.raw), Object.entries(parameters ?? {}));
  const asksRaw = new Map(wanted?.map(({ name, parameters }) => [name, parameters?.binary_data]));
  const tensors = await new Inference(service, caller, rows, [...asksRaw.keys()]).whole();

  const raw: Buffer[] = [];
  const outputs = tensors.map((tensor) => {
    if (!(asksRaw.get(tensor.name) ?? parameters?.binary_data_output)) return tensor;
    const bytes = encodeElements(tensor);
    raw.push(bytes);
    return { ...tensor, data: undefined, parameters: { binary_data_size: bytes.length } };
  });
  const json = { ...envelope(model, id), outputs };
  if (raw.length === 0) return json;
  const head = Buffer.from(JSON.stringify(json));
  reply.header(JSON_LENGTH, head.length);
  return Buffer.concat([head, ...raw]);
}

/** By the last part of the path. */
export const HTTP_CALLS = new Map<string | undefined, (call: HttpCall) => Promise<unknown>>([
  ["generate", generate],
  ["generate_stream", generateStream],
  ["infer", infer],
]);
