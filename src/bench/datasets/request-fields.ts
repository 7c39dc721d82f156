// Which of a record's fields belong in its request, and which API it was written for.
import { asText, type Fields, isObject, objectsIn, tryParseJson } from "../../json.ts";
import type { Api } from "../apis.ts";
import type { Conversation, Message } from "./conversation.ts";
import { isText, NAMES, plainName, type RecordFields } from "./fields.ts";

type Kind = "number" | "boolean" | "object" | "string" | "any";

const ofKind = (kind: Kind, names: string) => names.split(/\s+/).map((name) => [name, kind] as const);

/** The request fields that a record may have beside its prompt. Its other fields are labels. */
const REQUEST_FIELDS = new Map([
  ...ofKind(
    "number",
    `temperature top_p top_k min_p typical_p presence_penalty frequency_penalty repetition_penalty length_penalty
    min_tokens top_logprobs prompt_logprobs best_of truncate_prompt_tokens max_tool_calls top_n dimensions
    thinking_token_budget thinking_budget stream_interval repeat_penalty`,
  ),
  ...ofKind(
    "boolean",
    `ignore_eos parallel_tool_calls skip_special_tokens add_special_tokens add_generation_prompt
    continue_final_message include_stop_str_in_output include_reasoning return_documents enable_thinking
    separate_reasoning use_beam_search spaces_between_special_tokens return_token_ids cache_prompt`,
  ),
  ...ofKind(
    "object",
    `tools functions response_format structured_outputs guided_json guided_choice chat_template_kwargs
    mm_processor_kwargs logit_bias stop_token_ids stop_sequences bad_words prediction output_config
    allowed_token_ids media_io_kwargs kv_transfer_params vllm_xargs web_search_options`,
  ),
  ...ofKind(
    "string",
    `guided_regex guided_grammar reasoning_effort encoding_format cache_salt prompt_cache_key prompt_cache_retention
    truncation_side previous_response_id safety_identifier`,
  ),
  ...ofKind("any", "tool_choice stop"),
]);
/** These are common words, so they count only in a record that is plainly a request. */
const COMMON_WORDS: Partial<Record<string, string[]>> = {
  number: ["n", "seed", "priority", "logprobs"],
  boolean: ["store", "echo", "logprobs"],
  object: ["text", "reasoning", "thinking", "include"],
  string: ["instructions", "suffix", "truncation", "verbosity", "service_tier", "input_type"],
};
/** Datasets have labels of these names even beside `messages`, so they count only beside a model. */
const BESIDE_MODEL = new Map([...ofKind("string", "user"), ...ofKind("object", "metadata")]);

/** The columns of a table that may be request fields. */
export const REQUEST_COLUMNS = ["model", ...REQUEST_FIELDS.keys()];
const SPELLINGS = new Map(REQUEST_COLUMNS.map((name) => [plainName(name), name]));

export const isRequestField = (name: string) => SPELLINGS.has(plainName(name));

const ANTHROPIC_PARTS = ["tool_use", "tool_result", "thinking", "redacted_thinking"];

const partsIn = (messages: unknown) => objectsIn(messages).flatMap(({ content }) => objectsIn(content));

function isAnthropic(record: RecordFields, isBody: boolean): boolean {
  return (
    (isBody && record.peek("system") !== undefined) ||
    Array.isArray(record.peek("system")) ||
    record.find(["stop_sequences", "anthropic_version"]) !== undefined ||
    objectsIn(record.peek("tools")).some((tool) => "input_schema" in tool) ||
    partsIn(record.peek("messages")).some(
      (part) => ANTHROPIC_PARTS.includes(asText(part.type)) || isObject(part.source),
    )
  );
}

/** Chat has none of these, and its `logprobs` is a boolean. */
function isCompletion(record: RecordFields): boolean {
  return record.find(["suffix", "echo", "best_of"]) !== undefined || typeof record.peek("logprobs") === "number";
}

function findApiOfInput(record: RecordFields, isBody: boolean): Api | undefined {
  const input = record.peek("input");
  const items = objectsIn(input);
  if (Array.isArray(input) && items.length === 0) return "embeddings";
  const hasOwnItems =
    items.some(({ type }) => /^(message|reasoning|\w+_call(_output)?)$/.test(asText(type))) ||
    partsIn(input).some(({ type }) => /^(input_(text|image|file)|output_text)$/.test(asText(type)));
  if (hasOwnItems || (isBody && items.length > 0)) return "responses";
  if (!isBody) return undefined;
  if (record.find(["encoding_format", "dimensions"])) return "embeddings";
  return record.find(["instructions", "max_output_tokens", "tools", "text", "reasoning"]) && "responses";
}

/** The API that only a record of this shape can be for. `isBody` says that it is known to be a request. */
export function findApiOfShape(record: RecordFields, isBody: boolean): Api | undefined {
  if (Array.isArray(record.peek("messages"))) return isAnthropic(record, isBody) ? "messages" : undefined;
  if (isBody && record.find(["prompt"], isText) && isCompletion(record)) return "completions";
  if (record.find(["prompt", "instruction"])) return undefined;
  if (isText(record.peek("query")) && record.find(NAMES.documents, isDocumentList)) return "rerank";
  return record.peek("input") === undefined ? undefined : findApiOfInput(record, isBody);
}

const IN_BOTH_CHATS = ["model", "temperature", "top_p", "top_k", "metadata", "thinking"];
const FITTING = { input: ["embeddings", "responses"], prompt: ["completions"], chat: ["messages"], none: [] } as const;

const isPlainChat = ({ role, content }: Message) =>
  (role === "user" || role === "assistant") && objectsIn(content).every(({ type }) => type === "text");

/** The APIs besides OpenAI's chat that could take the record unchanged, though its shape names none. */
export function findFittingApis(record: RecordFields, { history, turns, fields }: Conversation): readonly Api[] {
  const [{ prompt }] = turns;
  if (turns.length > 1) return FITTING.none;
  if (record.peek("messages") !== undefined) {
    const isPlain = history.every(isPlainChat) && (!Array.isArray(prompt) || prompt.every(isPlainChat));
    return isPlain && Object.keys(fields ?? {}).every((name) => IN_BOTH_CHATS.includes(name))
      ? FITTING.chat
      : FITTING.none;
  }
  if (history.length > 0) return FITTING.none;
  return prompt === record.peek("prompt")
    ? FITTING.prompt
    : prompt === record.peek("input")
      ? FITTING.input
      : FITTING.none;
}

export function isDocumentList(value: unknown): value is string[] {
  return Array.isArray(value) && value.length > 0 && value.every((document) => typeof document === "string");
}

/** A table's cell, like ShareGPT's `tools`, has JSON as text. Undefined if the value is not of the kind. */
function parseAs(kind: Kind, value: unknown): unknown {
  if (kind === "any") return value;
  const isJson = typeof value === "string" && kind !== "string";
  const parsed = isJson ? tryParseJson(kind === "boolean" ? value.toLowerCase() : value) : value;
  return typeof parsed === kind ? (parsed ?? undefined) : undefined;
}

/** Datasets often list only each tool's function. */
function wrapTool(tool: unknown): unknown {
  return isObject(tool) && isText(tool.name) && tool.type === undefined ? { type: "function", function: tool } : tool;
}

/** The request fields of a record that may also have labels. */
export function takeRequestFields(record: RecordFields, api: Api | undefined, takesModel: boolean): Fields {
  const model = takesModel ? record.takeFirst(["model"], isText) : undefined;
  const fields: Fields = model === undefined ? {} : { model };
  const isRequest = model !== undefined || api !== undefined || record.peek("messages") !== undefined;
  for (const [key, value] of record.rest()) {
    const name = SPELLINGS.get(plainName(key)) ?? key;
    const kind =
      REQUEST_FIELDS.get(name) ??
      (isRequest && COMMON_WORDS[typeof value]?.includes(name) ? "any" : undefined) ??
      (model === undefined ? undefined : BESIDE_MODEL.get(name));
    const parsed = kind && parseAs(kind, value);
    if (parsed === undefined && value !== "") continue;
    record.take(key);
    if (value !== "" && !(Array.isArray(parsed) && parsed.length === 0)) fields[name] = parsed;
  }
  if (Array.isArray(fields.tools) && (api ?? "chat") === "chat") fields.tools = fields.tools.map(wrapTool);
  return fields;
}
