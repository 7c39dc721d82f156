// Anthropic's Messages API.
import { asText, type Fields, isObject, objectsIn, tryParseJson } from "../../../json.ts";
import type { Message, Part } from "../../datasets/conversation.ts";
import { toMessages } from "../../datasets/messages.ts";
import type { ResponseListener, TextDelta } from "../protocol.ts";
import { type ApiCodec, CHAT_ONLY_FIELDS, type Content, dropFields, loseKeys, schemaOfFormat } from "./codec.ts";

const OPENAI_ONLY_FIELDS = ["store", "metadata", "verbosity", "service_tier", "prompt_cache_key", "safety_identifier"];
const DATA_URL = /^data:([^;,]+);base64,/;
/** Records spell finish reasons as OpenAI's chat does. */
const FINISH_REASONS = new Map([
  ["max_tokens", "length"],
  ["model_context_window_exceeded", "length"],
  ["end_turn", "stop"],
  ["stop_sequence", "stop"],
  ["tool_use", "tool_calls"],
]);

function blockFromChat(part: Part, lost: Set<string>): Fields {
  if (part.type !== "image_url") return part;
  const { url = part.image_url, detail = "auto" } = Object(part.image_url);
  if (detail !== "auto") lost.add("an image's detail");
  const [head, media_type] = DATA_URL.exec(url) ?? [];
  const source = head ? { type: "base64", media_type, data: url.slice(head.length) } : { type: "url", url };
  return { type: "image", source };
}

function blocksFromChat(content: Message["content"], lost: Set<string>): Fields[] {
  if (Array.isArray(content)) return content.map((part) => blockFromChat(part, lost));
  return content ? [{ type: "text", text: content }] : [];
}

function toolUseFromChat({ id, function: called }: Fields, lost: Set<string>): Fields {
  const { name, arguments: given } = Object(called);
  const input = typeof given === "string" ? tryParseJson(given || "{}") : (given ?? {});
  if (!isObject(input)) lost.add("tool call arguments that are not a JSON object");
  return { type: "tool_use", id, name, input: isObject(input) ? input : {} };
}

function messagesFromChat(chat: Message[], lost: Set<string>) {
  const system: Fields[] = [];
  const messages: Fields[] = [];
  /** The results of parallel calls go in one user message. */
  let results: Fields[] | undefined;
  for (const { role, content, tool_calls, tool_call_id, ...rest } of chat) {
    const blocks = blocksFromChat(content, lost);
    const written = typeof content === "string" ? content : blocks;
    if (role === "tool") {
      if (!results) {
        results = [];
        messages.push({ role: "user", content: results });
      }
      results.push({ type: "tool_result", tool_use_id: tool_call_id, content: written });
      continue;
    }
    results = undefined;
    loseKeys(rest, "a message", lost);
    const calls = objectsIn(tool_calls).map((call) => toolUseFromChat(call, lost));
    if (role === "system" || role === "developer") {
      if (messages.length > 0) lost.add("the position of a later system message");
      system.push(...blocks);
    } else messages.push({ role, content: calls.length > 0 ? [...blocks, ...calls] : written });
  }
  return { system: system.length > 0 ? system : undefined, messages };
}

function toolFromChat(tool: Fields): Fields {
  if (!isObject(tool.function)) return tool;
  const { parameters = { type: "object" }, ...rest } = tool.function;
  return { ...rest, input_schema: parameters };
}

function toolChoiceFromChat({ tools, tool_choice: choice, parallel_tool_calls }: Fields): Fields | undefined {
  const isSerial = tools != null && parallel_tool_calls === false && choice !== "none";
  if (choice == null && !isSerial) return undefined;
  const name = Object(choice).function?.name;
  const type = name ? "tool" : choice === "required" ? "any" : (choice ?? "auto");
  return { type, name, disable_parallel_tool_use: isSerial || undefined };
}

function fromChat({ prompt, fields }: Content, lost: Set<string>): Content {
  const kept = dropFields(fields, [...CHAT_ONLY_FIELDS, ...OPENAI_ONLY_FIELDS, "ignore_eos"], lost);
  const {
    tools,
    tool_choice: _,
    parallel_tool_calls: __,
    response_format,
    reasoning_effort: effort,
    stop,
    user,
    ...rest
  } = kept;
  const { system, messages } = messagesFromChat(toMessages(prompt), lost);
  const schema = schemaOfFormat(response_format);
  if (schema === true) lost.add("a response_format with no schema");
  const format = isObject(schema) ? { type: "json_schema", schema } : undefined;
  return {
    prompt: messages,
    fields: {
      system,
      tools: tools && objectsIn(tools).map(toolFromChat),
      tool_choice: toolChoiceFromChat(kept),
      output_config: (format ?? effort) && { format, effort },
      stop_sequences: stop && [stop].flat(),
      metadata: user && { user_id: user },
      ...rest,
    },
  };
}

/** `input_tokens` leaves out the tokens that were read from the cache or written to it. */
function readUsage(usage: unknown, isFinal: boolean, listener: ResponseListener): void {
  const { input_tokens, output_tokens, cache_read_input_tokens: cached, cache_creation_input_tokens } = Object(usage);
  const input = input_tokens == null ? undefined : input_tokens + (cached ?? 0) + (cache_creation_input_tokens ?? 0);
  const reasoning = Object(usage).output_tokens_details?.thinking_tokens;
  // The output count of `message_start` is a placeholder.
  listener.usage({ input, cached, reasoning, output: isFinal ? output_tokens : undefined });
}

function readEnd(usage: unknown, reason: unknown, listener: ResponseListener): void {
  readUsage(usage, true, listener);
  if (typeof reason === "string") listener.finish(FINISH_REASONS.get(reason) ?? reason);
}

/** Claude's thinking is a summary, or is withheld, while the usage counts all of it. */
const isThinking = ({ type }: Fields) => type === "thinking" || type === "redacted_thinking";

function readWhole({ id, content, usage, stop_reason }: Fields, listener: ResponseListener): void {
  const blocks = objectsIn(content);
  const joined = (key: string) => blocks.map((block) => asText(block[key])).join("");
  const calls = blocks
    .filter(({ type }) => type === "tool_use")
    .map(({ id, name, input }, index) => ({
      index,
      id: asText(id),
      name: asText(name),
      arguments: JSON.stringify(input ?? {}),
    }));
  listener.identify(id);
  listener.delta({ reasoning: joined("thinking"), answer: joined("text"), calls });
  readEnd(usage, stop_reason, listener);
}

function readBlockStart(block: Fields, index: unknown, listener: ResponseListener): void {
  if (isThinking(block)) listener.summarized();
  else if (block.type === "tool_use") {
    const input = Object.keys(Object(block.input)).length > 0 ? JSON.stringify(block.input) : "";
    listener.delta({ calls: [{ index, id: asText(block.id), name: asText(block.name), arguments: input }] });
  } else if (block.type !== "text") listener.unknown(asText(block.type));
  else if (block.text) listener.text(asText(block.text));
}

function onlyText(json: unknown): TextDelta | undefined {
  const { type, text, thinking } = Object((json as Fields).delta);
  if (type === "text_delta") return { text: asText(text), isReasoning: false };
  return type === "thinking_delta" ? { text: asText(thinking), isReasoning: true } : undefined;
}

function read(json: unknown, listener: ResponseListener): void {
  const event = json as Fields;
  const { type, index } = event;
  const delta = Object(event.delta);
  const plain = onlyText(event);
  if (plain) listener.text(plain.text, plain.isReasoning);
  else if (delta.type === "input_json_delta")
    listener.delta({ calls: [{ index, arguments: asText(delta.partial_json) }] });
  else if (type === "content_block_start") readBlockStart(Object(event.content_block), index, listener);
  else if (type === "message_start") {
    listener.identify(Object(event.message).id);
    readUsage(Object(event.message).usage, false, listener);
  } else if (type === "message_delta") readEnd(event.usage, delta.stop_reason, listener);
  else if (type === "message_stop") {
    listener.finish();
    listener.end();
  } else if (Array.isArray(event.content)) readWhole(event, listener);
  else if (type === undefined) throw new Error("Not a reply of the Messages API");
}

export const MESSAGES: ApiCodec = {
  promptFields: (prompt) => ({ messages: toMessages(prompt) }),
  limitField: "max_tokens",
  stopField: "stop_sequences",
  fromChat,
  expected: ({ tools, tool_choice, output_config, output_format }) => ({
    tools: objectsIn(tools).map(({ name, input_schema }) => ({ name, schema: input_schema })),
    needsCall: ["any", "tool"].includes(Object(tool_choice).type),
    answerSchema: schemaOfFormat(Object(output_config).format ?? output_format),
  }),
  read,
  onlyText,
};
