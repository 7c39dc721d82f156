// From a workload's request to the body that is sent. Flags win over a record's fields, and `--extra-body` over both.

import { randomUUID } from "node:crypto";
import { basename } from "node:path";
import { type Fields, withoutNulls } from "../../../json.ts";
import type { Api } from "../../apis.ts";
import { apiOf, ROUTE_OF } from "../../apis.ts";
import type { ImageSource } from "../../datasets/conversation.ts";
import { loadImage, partsIn, sourceOf, withImageUrls } from "../../workload/images.ts";
import type { BenchRequest } from "../../workload/types.ts";
import { generationFor } from "../greedy.ts";
import type { Expected, Generation, Sent, Server } from "../protocol.ts";
import { apiFor, type Routing } from "../routing.ts";
import { CHAT, COMPLETIONS } from "./chat.ts";
import { type ApiCodec, type Content, dropFields } from "./codec.ts";
import { EMBEDDINGS } from "./embeddings.ts";
import { MESSAGES } from "./messages.ts";
import { RERANK } from "./rerank.ts";
import { RESPONSES } from "./responses.ts";

export const CODECS: Record<Api, ApiCodec> = {
  chat: CHAT,
  completions: COMPLETIONS,
  responses: RESPONSES,
  messages: MESSAGES,
  embeddings: EMBEDDINGS,
  rerank: RERANK,
};

/** What all the requests of a run share. */
export interface BodySettings extends Routing {
  generation: Generation;
  /** The model of a record that names none. */
  model: string;
  /** `--model` was given, so it replaces each record's own. */
  isModelForced: boolean;
}

const IMAGE_PARTS = ["image_url", "input_image", "image"];
/** Stands for an image's base64 in the JSON, so that megabytes are never copied as strings. */
const IMAGE_MARK = randomUUID();
const IMAGE_MARKS = new RegExp(`${IMAGE_MARK}(\\d+)`);

/** Fields that end an answer before its limit. */
const ENDING_FIELDS = [
  ...["stop", "stop_sequences", "stop_token_ids"],
  ...["structured_outputs", "guided_regex", "guided_choice", "guided_grammar"], // vLLM
  ...["regex", "ebnf", "json_schema", "grammar"], // SGLang and llama.cpp
];

const isSet = (value: unknown) => Object.keys(Object(value)).length > 0;

/** Past its end, a tool call or a constrained answer would only be followed by noise. */
function hasOwnEnd(fields: Fields, { tools, answerSchema }: Expected): boolean {
  const isConstrained = Boolean(answerSchema) || (Object(fields.response_format).type ?? "text") !== "text";
  return isSet(tools) || isConstrained || ENDING_FIELDS.some((name) => isSet(fields[name]));
}

/** The fields that flags set. */
function flagFields({ temperature, topK, topP, stop, stopTokenIds }: Generation, api: Api): Fields {
  const { stopField } = CODECS[api];
  if (!stopField) return {};
  return withoutNulls({
    temperature,
    top_k: topK,
    top_p: topP,
    [stopField]: stop.length > 0 ? stop : undefined,
    stop_token_ids: stopTokenIds.length > 0 ? stopTokenIds : undefined,
  });
}

/** The fields that the harness adds to measure. One that the record or a flag sets is not among them. */
function addedFields(codec: ApiCodec, { stream, ignoreEos }: Generation, mayStop: boolean): Fields {
  return withoutNulls({
    stream_options: stream && codec.needsStreamOptions ? { include_usage: true } : undefined,
    ignore_eos: (ignoreEos && codec.takesIgnoreEos && !mayStop) || undefined,
  });
}

/** The names of the fields that the harness adds to this API's requests. */
export function listAddedFields(api: Api, generation: Generation): string[] {
  return Object.keys(addedFields(CODECS[api], generation, false)).filter((name) => !(name in generation.extraBody));
}

/** Requests go without the `ignore_eos` that the run wants: the server refused it, or `--extra-body` takes it out. */
export function dropsIgnoreEos({ server, generation }: { server: Server; generation: Generation }): boolean {
  return apiOf(server.protocol) !== undefined && generation.ignoreEos && generation.extraBody.ignore_eos === null;
}

function translate({ prompt, fields: own = {}, api: written }: BenchRequest, api: Api, lost: Set<string>): Content {
  // Several answers would share one stream and one count of tokens.
  const fields = dropFields(own, ["n"], (own.n ?? 1) !== 1 ? lost : new Set());
  const { fromChat } = CODECS[api];
  return fromChat && written !== api ? fromChat({ prompt, fields }, lost) : { prompt, fields };
}

function buildBody(request: BenchRequest, settings: BodySettings): { api: Api; body: Fields; sent: Sent } {
  const generation = generationFor(request, settings.generation);
  const { extraBody, stream } = generation;
  const api = apiFor(request.api, settings);
  const codec = CODECS[api];
  const lost = new Set<string>();
  const { prompt, fields } = translate(request, api, lost);
  const { model: ownModel, ...own } = fields;
  const recordModel = settings.isModelForced || typeof ownModel !== "string" ? undefined : ownModel;
  const asked = { ...codec.promptFields(prompt), ...own, ...flagFields(generation, api) };
  const expected = codec.expected({ ...asked, ...extraBody });
  const body: Fields = { model: (recordModel ?? settings.model) || undefined, ...asked };

  let mayStop = false;
  if (codec.limitField) {
    const hasEnd = hasOwnEnd({ ...own, ...extraBody }, expected);
    const added = addedFields(codec, generation, hasEnd);
    // Every dialect of chat reads `max_tokens`. Where it has been taken out, the newer name stands in.
    const isRenamed = codec.limitField === "max_tokens" && extraBody.max_tokens === null;
    Object.assign(body, {
      [isRenamed ? "max_completion_tokens" : codec.limitField]: request.outputTokens,
      stream,
      stream_options: stream
        ? added.stream_options && { ...Object(own.stream_options), include_usage: true }
        : undefined,
      ignore_eos: generation.ignoreEos ? (own.ignore_eos ?? added.ignore_eos) : undefined,
    });
    mayStop =
      (extraBody.ignore_eos ?? body.ignore_eos) !== true &&
      (hasEnd || own.ignore_eos === false || !codec.takesIgnoreEos);
  }
  for (const [name, value] of Object.entries(extraBody)) body[name] = value ?? undefined;

  const facts = {
    model: recordModel,
    inputs: Object(prompt).inputs?.length,
    images: partsIn(request.prompt).filter(({ type }) => IMAGE_PARTS.includes(type)).length || undefined,
    mayStop: mayStop || undefined,
    changed: lost.size > 0 ? `Sent to /${ROUTE_OF[api]} without ${[...lost].join(", ")}.` : undefined,
  };
  return { api, body, sent: { facts, expected } };
}

/** The bytes to send. Local images are read or drawn here, before the clock starts. */
export async function encodeRequest(request: BenchRequest, settings: BodySettings) {
  const sources = partsIn(request.prompt).flatMap((part) => sourceOf(part) ?? []);
  const images = await Promise.all(sources.map(loadImage));
  const urlOf = (source: ImageSource) => {
    const at = sources.indexOf(source);
    return `data:${images[at]?.mediaType};base64,${IMAGE_MARK}${at}`;
  };
  const prompt = images.length > 0 ? withImageUrls(request.prompt, urlOf) : request.prompt;
  const { api, body, sent } = buildBody({ ...request, prompt }, settings);
  const json = JSON.stringify(body);
  if (images.length === 0) return { api, sent, body: Buffer.from(json) };
  const pieces = json
    .split(IMAGE_MARKS)
    .map((piece, at) => (at % 2 === 0 ? Buffer.from(piece) : (images[Number(piece)]?.base64 as Buffer)));
  return { api, sent, body: pieces };
}

/** A request as `stress` sends it by default. A local image is named, in the place of its bytes. */
export function showRequest(request: BenchRequest, api: Api = request.api ?? "chat") {
  const generation = { stream: true, ignoreEos: true, stop: [], stopTokenIds: [], extraBody: {} };
  const describe = (source: ImageSource) =>
    source.kind === "file" ? basename(source.path) : `${source.width}x${source.height} pixels`;
  const prompt = withImageUrls(request.prompt, (source) => `data:image/...;base64,<${describe(source)}>`);
  const settings = { api, isNamed: true, generation, model: "", isModelForced: false };
  const built = buildBody({ ...request, prompt }, settings);
  const body: Fields = JSON.parse(JSON.stringify(built.body));
  return { route: `/v1/${ROUTE_OF[built.api]}`, body, changed: built.sent.facts.changed };
}
