// A record of any layout with prompts, as a conversation.

import { asText, type Fields, isObject, tryParseJson } from "../../json.ts";
import { type Api, findApiOfRoute } from "../apis.ts";
import type { Conversation, Inputs, Message, Part, Turn } from "./conversation.ts";
import { type Field, isBlank, isText, lengthIn, NAMES, numberIn, plainName, RecordFields, UNIT_MS } from "./fields.ts";
import { listContents, placeImages, takeImages } from "./image-parts.ts";
import { hasSendableContent, parseMessages, readRequest, readTurns, toPrompt } from "./messages.ts";
import {
  findApiOfShape,
  findFittingApis,
  isDocumentList,
  REQUEST_COLUMNS,
  takeRequestFields,
} from "./request-fields.ts";
import { readShareGpt, SHAREGPT } from "./sharegpt.ts";
import type { SkipReason } from "./skips.ts";
import type { ReadingOptions } from "./source.ts";
import { TIME_UNITS } from "./times.ts";

type Reading = Conversation | SkipReason;

export interface LaidOut {
  layout: string;
  reading: Reading;
  /** The record's fields that shape no request. */
  unused?: Field[];
  /** Given where the record names no API: those besides chat that could take it unchanged. */
  fittingApis?: readonly Api[];
  /** The request lies inside the record, so the record's own fields are labels. */
  isWrapped?: boolean;
}

export interface LayoutOptions extends Omit<ReadingOptions, "imageDir"> {
  /** The file is ShareGPT's, whose rules for skipping a record then apply. */
  isShareGpt?: boolean;
}

export const REQUEST_LOG = "OpenAI batch";

/** The columns that can hold a prompt. The first that a table has is used. */
export const PROMPT_FIELDS = ["prompt", "instruction", ...NAMES.question].map(plainName);
/** The columns of a table that are read beside its prompts. */
export const OTHER_FIELDS = [
  "context",
  ...REQUEST_COLUMNS,
  ...(["system", "answer", "images", "otherMedia", "inputTokens", "outputTokens"] as const).flatMap((of) => NAMES[of]),
  ...(["session", "time", "delay", "delayAfter"] as const).flatMap((of) => NAMES[of]),
].map(plainName);

const LIST_FIELDS = [...NAMES.messages, ...NAMES.turns];

/** Those whose answer is a field beside the prompt. */
const TEXT_LAYOUTS = ["Prompts", "Questions with a context", "Alpaca"];
const API_LAYOUTS: Partial<Record<Api, string>> = {
  responses: "OpenAI Responses",
  messages: "Anthropic Messages",
  embeddings: "Embeddings",
  rerank: "Rerank",
};

const single = (prompt: Turn["prompt"]): Conversation => ({ history: [], turns: [{ prompt }] });

/** A prompt made of the pieces that are not blank, and of any images. */
function readText(pieces: unknown[], images: string[] = []): Reading {
  const given = pieces.filter((piece) => !isBlank(piece));
  if (given.length + images.length === 0) return "empty-prompt";
  if (!given.every(isText)) return "not-text";
  const content = given.join("\n\n");
  return single(images.length === 0 ? content : placeImages([{ role: "user", content }], images));
}

/** Messages that end with the assistant's are a conversation to replay. Others are one request, history and all. */
function readMessages(messages: Message[]): Reading {
  return messages.at(-1)?.role === "assistant" ? readTurns(messages) : readRequest(messages);
}

/** A list of parts is one user message. */
function readParts(content: unknown[], images: string[]): Reading {
  return readRequest(placeImages([{ role: "user", content: content as Part[] }], images));
}

function readInputs(input: unknown, query?: string): Reading {
  const isIds = (each: unknown) => Array.isArray(each) && each.length > 0 && each.every(Number.isInteger);
  const inputs = (isIds(input) ? [input] : [input].flat()) as Inputs["inputs"];
  if (inputs.length === 0 || inputs.every(isBlank)) return "empty-prompt";
  if (!inputs.every((each) => typeof each === "string" || isIds(each))) return "not-text";
  return single(query === undefined ? { inputs } : { inputs, query });
}

/** AIPerf's `texts` are the parts of one message, or by their names a query with its passages. */
function readTexts(texts: unknown[], images: string[]): Reading {
  const named = (name: RegExp) => listContents(texts.filter((each) => isObject(each) && name.test(asText(each.name))));
  const [[query], passages] = [named(/^quer(y|ies)$/), named(/^passages?$/)];
  if (isText(query) && passages.length > 0) {
    const reading = readInputs(passages, query);
    return typeof reading === "string" ? reading : { ...reading, api: "rerank" };
  }
  const contents = listContents(texts);
  if (contents.length < 2 || !contents.every(isText)) return readText(contents, images);
  const parts = contents.map((text) => ({ type: "text", text }));
  return readParts(parts, images);
}

/** Takes what a record, or one of its turns, says of lengths and times. Lengths hold for each of `turns`. */
function takeLengthsAndTimes(
  record: RecordFields,
  conversation: Conversation,
  { timeUnit }: LayoutOptions,
): SkipReason | undefined {
  const { turns } = conversation;
  const stated = record.takeFirst(NAMES.outputTokens, (value) => !isBlank(value));
  if (stated !== undefined && !lengthIn(stated)) return "bad-length";
  if (stated !== undefined) for (const turn of turns) turn.outputTokens ??= lengthIn(stated);
  const [first] = turns;
  if (typeof first.prompt === "string" && turns.length === 1 && conversation.history.length === 0) {
    const promptTokens = lengthIn(record.takeFirst(NAMES.inputTokens, (value) => Boolean(lengthIn(value))));
    if (promptTokens) first.promptTokens = promptTokens;
  }
  const field = record.find(NAMES.time);
  if (field) first.time = { field, value: record.take(field) };
  const [before, after] = [NAMES.delay, NAMES.delayAfter].map((names) => {
    const name = record.find(names, (value) => !isBlank(value));
    return name && numberIn(record.take(name)) * (timeUnit && name === "delay" ? TIME_UNITS[timeUnit] : UNIT_MS[name]);
  });
  if (![before, after].every((delayMs = 0) => delayMs >= 0 && delayMs < Infinity)) return "bad-delay";
  if (before !== undefined) first.delayMs = before;
  if (after !== undefined) conversation.delayAfterMs = after;
  return undefined;
}

/** AIPerf's `extra` is merged into the request, so it may hold the output's limit too. */
function takeExtra(record: RecordFields, conversation: Conversation): Fields {
  const extra = record.takeFirst(NAMES.extra, isObject);
  if (extra === undefined) return {};
  const fields = new RecordFields(extra);
  const limit = lengthIn(fields.takeFirst(NAMES.outputTokens, (value) => Boolean(lengthIn(value))));
  if (limit) for (const turn of conversation.turns) turn.outputTokens = limit;
  return Object.fromEntries(fields.rest().filter(([name]) => !isStreaming(name)));
}

const isStreaming = (name: string) => name === "stream" || name === "stream_options";
const isEmpty = (fields: Fields) => Object.keys(fields).length === 0;

function areTurnObjects(items: unknown): boolean {
  const isTurn = (turn: RecordFields) =>
    turn.find(["text", "texts", "prompt", ...NAMES.images]) && !turn.find(["from", "speaker"]);
  return Array.isArray(items) && items.length > 0 && items.every((item) => isTurn(new RecordFields(item)));
}

/** AIPerf's turns: each is a record of its own. One with another role than the user's goes before the next. */
function readTurnObjects(items: unknown[], options: LayoutOptions): LaidOut {
  const layout = "AIPerf turns";
  const [history, turns, unused]: [Message[], Turn[], Field[]] = [[], [], []];
  let waiting: Message[] = [];
  let delayMs: number | undefined;
  for (const item of items) {
    const { role = "user", ...record } = item as Fields;
    const found = readLayout(record, options);
    const reading = found?.reading ?? "no-prompt";
    if (typeof reading === "string") return { layout, reading };
    unused.push(...(found?.unused ?? []));
    const [turn] = reading.turns;
    const own = typeof turn.prompt === "string" ? [{ role: "user", content: turn.prompt }] : turn.prompt;
    if (!Array.isArray(own)) return { layout, reading: "not-text" };
    const last = turns.at(-1);
    if (role === "assistant" && last && typeof turn.prompt === "string") last.answer = turn.prompt;
    else if (role !== "user" && role !== null)
      waiting.push(...own.map((message) => ({ ...message, role: asText(role) })));
    else {
      if (!last) history.push(...waiting.splice(0), ...reading.history.splice(0));
      const prompt = toPrompt([...waiting, ...reading.history, ...own]);
      const { fields } = reading;
      turns.push({ ...(delayMs !== undefined && { delayMs }), ...turn, prompt, ...(fields && { fields }) });
      [waiting, delayMs] = [[], reading.delayAfterMs];
    }
  }
  return { layout, unused, reading: turns.length > 0 ? { history, turns: turns as [Turn] } : "empty-prompt" };
}

/** GuideLLM numbers a conversation's columns: `prompt_0`, `output_tokens_count_0`, `prompt_1` and so on. */
function takeNumberedTurns(record: RecordFields): Fields[] {
  if (!record.find(["prompt_0", "prompt_1", "text_0", "text_1"])) return [];
  const turns = new Map<number, Fields>();
  for (const [key, value] of record.rest()) {
    const [, name, number] = /^(.+)[_-](\d+)$/.exec(key) ?? [];
    if (name === undefined) continue;
    record.take(key);
    turns.set(Number(number), { ...turns.get(Number(number)), [name]: value });
  }
  return [...turns].sort(([a], [b]) => a - b).map(([, turn]) => turn);
}

/** The prompt in field `name`, whatever its type. */
function readField(record: RecordFields, name: string, context?: unknown): LaidOut {
  const value = record.take(name);
  const images = takeImages(record);
  if (!Array.isArray(value)) {
    const layout = context === undefined ? "Prompts" : "Questions with a context";
    return { layout, reading: readText([context, value], images) };
  }
  if (name === "texts") return { layout: "Prompts", reading: readTexts(value, images) };
  if (name === "content" && value.every((part) => isObject(part) && "type" in part)) {
    return { layout: "Prompts", reading: readParts(value, images) };
  }
  if (value.some(isObject)) {
    const messages = placeImages(parseMessages(value, name === "messages"), images);
    const isPrefill = record.peek("continue_final_message") === true;
    const layout = name === "messages" ? "OpenAI messages" : "Conversations";
    return { layout, reading: isPrefill ? readRequest(messages) : readMessages(messages) };
  }
  const [first, ...later] = value;
  const reading = readText([first], images);
  if (typeof reading !== "string") reading.turns.push(...later.map((prompt) => ({ prompt })));
  return { layout: "Turns", reading: typeof reading === "string" || later.every(isText) ? reading : "not-text" };
}

/** The prompt of a dataset's record, which can go to any API. */
function readPrompt(record: RecordFields, options: LayoutOptions): LaidOut | undefined {
  const { column, isShareGpt, maxTokens } = options;
  if (isShareGpt) {
    const items = record.take("conversations");
    if (!Array.isArray(items) || items.length === 0) return { layout: SHAREGPT, reading: "no-conversation" };
    const messages = placeImages(parseMessages(items), takeImages(record));
    return { layout: SHAREGPT, reading: readShareGpt(messages, maxTokens === undefined) };
  }
  if (column !== undefined) return record.find([column]) === undefined ? undefined : readField(record, column);
  const name = record.find(LIST_FIELDS, Array.isArray) ?? record.find(["prompt"]);
  if (name === "turns" && areTurnObjects(record.peek(name))) return readTurnObjects(record.take(name) as [], options);
  if (name !== undefined) return readField(record, name);
  if (record.find(["instruction"])) {
    const pieces = ["instruction", "context", "input"].map((piece) => record.take(piece));
    return { layout: "Alpaca", reading: readText(pieces, takeImages(record)) };
  }
  const question = record.find(NAMES.question);
  if (question !== undefined) return readField(record, question, record.takeFirst(["context"], isText));
  const numbered = takeNumberedTurns(record);
  if (numbered.length > 0) return { ...readTurnObjects(numbered, options), layout: "GuideLLM turns" };
  const images = takeImages(record);
  return images.length > 0 ? { layout: "Prompts", reading: readText([], images) } : undefined;
}

/** The prompt of a request to `api`, as written. */
function readBody(body: RecordFields, api: Api): Reading {
  if (api === "rerank") {
    const query = body.take("query");
    if (!isText(query)) return "empty-prompt";
    return readInputs(body.takeFirst(NAMES.documents, isDocumentList) ?? body.take("documents"), query);
  }
  const prompt = body.take({ completions: "prompt", chat: "messages", messages: "messages" }[api as string] ?? "input");
  if (prompt === undefined) return "no-prompt";
  if (api === "embeddings") return readInputs(prompt);
  if (api === "completions") return readText([Array.isArray(prompt) && prompt.length === 1 ? prompt[0] : prompt]);
  if (!Array.isArray(prompt)) return readText([prompt]);
  if (!prompt.every(isObject) || !prompt.every(hasSendableContent)) return "not-text";
  return readRequest(prompt);
}

/** A record that is a request or a dataset's row. In a request that is `isWrapped`, no field is a label. */
function readRecord(record: RecordFields, options: LayoutOptions, isWrapped: boolean, route?: Api) {
  const { column, isShareGpt } = options;
  const isShaped = column === undefined && !isShareGpt;
  let api = route ?? (isShaped ? findApiOfShape(record, isWrapped || isText(record.peek("model"))) : undefined);
  if (isWrapped && isShaped && Array.isArray(record.peek("messages"))) api ??= "chat";
  const found: LaidOut | undefined =
    api && column === undefined
      ? { layout: API_LAYOUTS[api] ?? "Requests", reading: readBody(record, api) }
      : readPrompt(record, options);
  if (!found || typeof found.reading === "string") return found;

  const { reading } = found;
  const [first] = reading.turns;
  if (api) reading.api = api;
  if (api === "messages") {
    // Anthropic's `system` is a request field, and may be a list of blocks.
    if (record.find(["system"])) reading.fields = { system: record.take("system") };
  } else if (!api && record.find(NAMES.system, isText)) {
    reading.history.unshift({ role: "system", content: record.takeFirst(NAMES.system, isText) as string });
  }
  if (TEXT_LAYOUTS.includes(found.layout)) {
    const answer = record.takeFirst(NAMES.answer, isText);
    if (answer !== undefined) first.answer = answer as string;
  }
  const fault = isShareGpt ? undefined : takeLengthsAndTimes(record, reading, options);
  if (fault) return { ...found, reading: fault };

  const extra = takeExtra(record, reading);
  // The harness chooses whether to stream, so only a record that asks not to is worth naming.
  record.take("stream_options");
  record.takeFirst(["stream"], (value) => value === true);
  // Beside a recorded answer, `model` says who wrote it.
  const takesModel = first.answer === undefined && found.layout !== "Conversations";
  const own = isWrapped
    ? Object.fromEntries(record.rest().flatMap(([name]) => (isStreaming(name) ? [] : [[name, record.take(name)]])))
    : takeRequestFields(record, reading.api, takesModel);
  const fields = { ...reading.fields, ...own, ...extra };
  if (!isEmpty(fields)) reading.fields = fields;
  if (!reading.api) found.fittingApis = findFittingApis(record, reading);
  return found;
}

function readList(list: unknown[]): LaidOut | undefined {
  if (list.length > 0 && list.every(isObject)) {
    return { layout: "OpenAI messages", reading: readMessages(parseMessages(list, true)) };
  }
  if (list.length !== 3) return undefined;
  const [prompt, input_length, output_length] = list;
  const found = readLayout({ prompt: Array.isArray(prompt) ? 0 : (prompt ?? ""), input_length, output_length });
  return { layout: "[prompt, prompt_len, output_len] triples", reading: (found as LaidOut).reading };
}

/** evalscope may write a request's body as JSON text. */
function parseBody(value: unknown): unknown {
  return typeof value === "string" && value.startsWith("{") ? tryParseJson(value) : value;
}

/** A line of a batch or of a log, with a whole request inside it. Undefined if `outer` has none. */
function readWrapped(outer: RecordFields, options: LayoutOptions): LaidOut | undefined {
  const wrapper = outer.find(NAMES.body, (value) => isObject(parseBody(value)));
  if (wrapper === undefined || options.isShareGpt) return undefined;
  const body = new RecordFields(parseBody(outer.peek(wrapper)));
  const layout = { body: REQUEST_LOG, params: "Anthropic batch", payload: "AIPerf payloads" }[wrapper];
  const url = outer.takeFirst(["url"], isText) as string | undefined;
  const route = url === undefined ? undefined : findApiOfRoute(url);
  if (url !== undefined && !route && outer.find(["custom_id", "method"])) return { layout, reading: "other-route" };
  const isAnthropicBatch = wrapper === "params" && outer.find(["custom_id"]) && body.find(["messages"]);
  const found = readRecord(body, options, true, isAnthropicBatch ? "messages" : route);
  if (!found) return undefined;
  outer.take(wrapper);
  outer.take("method");
  const fault = typeof found.reading === "string" ? undefined : takeLengthsAndTimes(outer, found.reading, options);
  return { ...found, layout, reading: fault ?? found.reading, unused: body.rest(), isWrapped: true };
}

/** Undefined if the record has no layout with prompts. */
export function readLayout(value: unknown, options: LayoutOptions = {}): LaidOut | undefined {
  if (!options.isShareGpt && typeof value === "string") return { layout: "Prompts", reading: readText([value]) };
  if (!options.isShareGpt && Array.isArray(value)) return readList(value);
  const record = new RecordFields(value);
  const found = readWrapped(record, options) ?? readRecord(record, options, false);
  if (!found || typeof found.reading === "string") return found;
  const session = record.takeFirst(NAMES.session, (id) => isText(id) || (typeof id === "number" && id >= 0));
  if (session !== undefined) {
    found.reading.session = `${session}`;
    // As in AIPerf: these add to the session's history, where a row of `text` or of `messages` is a whole prompt.
    if (record.find(["turns", "text_input"])) found.reading.continues = true;
  }
  record.takeFirst(["role"], (role) => role === "user");
  // AIPerf's name for the layout.
  record.takeFirst(["type"], (type) => /^(single_turn|multi_turn|mooncake_trace|random_pool)$/.test(asText(type)));
  found.unused = found.unused?.concat(record.rest()) ?? record.rest();
  return found;
}
