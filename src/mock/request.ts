import { hash } from "node:crypto";
import type { Api } from "../bench/apis.ts";
import { type Fields, isObject, objectsIn, tryParseJson } from "../json.ts";
import { DEFAULT_TOKENS, MAX_TOKENS, type MockSettings } from "./settings.ts";

export class ApiError extends Error {
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

export interface MockRequest {
  api: Api;
  model: string;
  stream: boolean;
  wantsUsage: boolean;
  /** The words or ids of the tools and the prompt, with spaces between. An image is one word. */
  prompt: string;
  tokens: number;
  /** The tool to call, where the answer is a call. */
  tool?: { name: string; schema: unknown } | undefined;
  /** Given where the answer is JSON. */
  answerSchema?: unknown;
  /** How many embeddings or scores to return. */
  results?: number;
  wantsBase64?: boolean;
}

const PROMPT_FIELD: Record<Api, string> = {
  chat: "messages",
  completions: "prompt",
  responses: "input",
  messages: "messages",
  embeddings: "input",
  rerank: "documents",
};
/** Where a message, a part or a tool call holds its text, in any of the APIs. */
const TEXT_KEYS = ["content", "text", "output", "tool_calls", "function", "arguments"];

const wordsOfJson = (value: unknown) => (value == null ? "" : JSON.stringify(value).replace(/[{}[\]":,]+/g, " "));

function flattenText(value: unknown): string {
  if (Array.isArray(value)) return value.map(flattenText).join(" ");
  if (!isObject(value)) return String(value ?? "");
  const image = value.image_url ?? value.source;
  if (image) return hash("sha1", JSON.stringify(image));
  let text = wordsOfJson(value.input);
  for (const key of TEXT_KEYS) if (value[key] != null) text += ` ${flattenText(value[key])}`;
  return text;
}

function endsInToolResult(prompt: unknown): boolean {
  const { role, type, content } = Object(objectsIn(prompt).at(-1));
  return role === "tool" || type === "function_call_output" || objectsIn(content).at(-1)?.type === "tool_result";
}

/** The mock calls a tool whenever it may, except in answer to a tool's result. */
function pickTool({ tools, tool_choice }: Fields, prompt: unknown): MockRequest["tool"] {
  const { type: mode = tool_choice ?? "auto", function: named = tool_choice } = Object(tool_choice);
  if (mode === "none" || (mode === "auto" && endsInToolResult(prompt))) return undefined;
  const declared = objectsIn(tools).map((tool) => Object(tool.function ?? tool));
  const tool = declared.find(({ name }) => name === Object(named).name) ?? declared[0];
  return tool && { name: String(tool.name), schema: tool.parameters ?? tool.input_schema };
}

function findAnswerSchema({ response_format, text, output_config }: Fields): unknown {
  const { type, schema, json_schema } = Object(response_format ?? Object(text).format ?? Object(output_config).format);
  return type === "json_schema" || type === "json_object" ? (json_schema?.schema ?? schema ?? {}) : undefined;
}

function parsePooling(api: Api, fields: Fields, given: unknown) {
  const inputs = Array.isArray(given) && typeof given[0] !== "number" ? given : [given];
  if (api === "embeddings")
    return { prompt: flattenText(inputs), results: inputs.length, wantsBase64: fields.encoding_format === "base64" };
  if (fields.query == null) throw new ApiError(400, "The request has no `query`.");
  // A reranker reads the query with each document.
  const prompt = flattenText(inputs.map((document) => [fields.query, document]));
  const most = Number.isInteger(fields.top_n) && Number(fields.top_n) > 0 ? Number(fields.top_n) : inputs.length;
  return { prompt, results: Math.min(inputs.length, most) };
}

export function parseRequest(body: string, api: Api, settings: MockSettings): MockRequest {
  const fields = tryParseJson(body);
  if (!isObject(fields)) throw new ApiError(400, "The body is not a JSON object.");
  const model = fields.model ?? settings.models[0];
  if (typeof model !== "string") throw new ApiError(400, "`model` must be a string.");
  if (!settings.models.includes(model)) throw new ApiError(404, `The model \`${model}\` does not exist.`);
  const prompt = fields[PROMPT_FIELD[api]];
  if (prompt == null) throw new ApiError(400, `The request has no \`${PROMPT_FIELD[api]}\`.`);
  if (api === "embeddings" || api === "rerank")
    return { api, model, stream: false, wantsUsage: true, tokens: 0, ...parsePooling(api, fields, prompt) };
  const limit = fields.max_output_tokens ?? fields.max_completion_tokens ?? fields.max_tokens ?? DEFAULT_TOKENS;
  if (typeof limit !== "number" || !Number.isInteger(limit) || limit < 1 || limit > MAX_TOKENS)
    throw new ApiError(400, `\`max_tokens\` must be a whole number from 1 to ${MAX_TOKENS}.`);
  return {
    api,
    model,
    stream: fields.stream === true,
    wantsUsage: (fields.stream_options as Fields | undefined)?.include_usage === true,
    prompt: flattenText([wordsOfJson(fields.tools), fields.system ?? fields.instructions, prompt]),
    tokens: settings.tokens ?? limit,
    tool: api === "completions" ? undefined : pickTool(fields, prompt),
    answerSchema: findAnswerSchema(fields),
  };
}

/** The mock has no tokenizer: a word is a token, and so is each Chinese or Japanese character. */
export function countWords(text: string): number {
  let words = 0;
  let inWord = false;
  for (let at = 0; at < text.length; at++) {
    const code = text.charCodeAt(at);
    const isSpace = code <= 0x20;
    if (!isSpace && (!inWord || (code >= 0x3040 && code <= 0x9fff))) words++;
    inWord = !isSpace;
  }
  return words;
}
