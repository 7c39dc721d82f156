// OpenAI's Responses API.
import { asText, type Fields, objectsIn } from "../../../json.ts";
import type { Message, Part } from "../../datasets/conversation.ts";
import { toMessages } from "../../datasets/messages.ts";
import { textsIn } from "../../workload/prompt-text.ts";
import type { CallDelta, ResponseListener, TextDelta } from "../protocol.ts";
import { type ApiCodec, CHAT_ONLY_FIELDS, type Content, dropFields, loseKeys, schemaOfFormat } from "./codec.ts";

function partFromChat(part: Part): Fields {
  if (part.type === "text") return { ...part, type: "input_text" };
  if (part.type === "file") return { type: "input_file", ...Object(part.file) };
  if (part.type !== "image_url") return part;
  const { url = part.image_url, detail = "auto" } = Object(part.image_url);
  return { type: "input_image", image_url: url, detail };
}

function itemsFromChat(message: Message, lost: Set<string>): Fields[] {
  const { role, content, tool_calls, tool_call_id, ...rest } = message;
  const parts = Array.isArray(content) ? content.map(partFromChat) : (content ?? "");
  // A result's `name` only repeats its call's.
  if (role === "tool") return [{ type: "function_call_output", call_id: tool_call_id, output: parts }];
  loseKeys(rest, "a message", lost);
  if (role !== "assistant") return [{ role, content: parts }];
  const text = textsIn([{ content }]).join("");
  const calls = objectsIn(tool_calls).map((call) => ({
    type: "function_call",
    call_id: call.id,
    ...Object(call.function),
  }));
  return text === "" && calls.length > 0 ? calls : [{ role, content: text }, ...calls];
}

/** Chat nests the details of a tool, a tool choice or a format under the name of its type. Responses does not. */
function unnest(value: unknown): unknown {
  const { type } = Object(value);
  const details = Object(value)[asText(type)];
  return details ? { ...details, type } : value;
}

function fromChat({ prompt, fields }: Content, lost: Set<string>): Content {
  const kept = dropFields(fields, [...CHAT_ONLY_FIELDS, "stop"], lost);
  const { tools, tool_choice, response_format, verbosity, reasoning_effort, ...rest } = kept;
  return {
    prompt: toMessages(prompt).flatMap((message) => itemsFromChat(message, lost)),
    fields: {
      // A function is strict by default here, and not in chat.
      tools: tools && objectsIn(tools).map((tool) => ({ strict: false, ...Object(unnest(tool)) })),
      tool_choice: unnest(tool_choice),
      text: (response_format ?? verbosity) && { format: unnest(response_format), verbosity },
      reasoning: reasoning_effort && { effort: reasoning_effort },
      ...rest,
    },
  };
}

function callOf({ call_id, name, arguments: given }: Fields, index: unknown): CallDelta {
  return { index, id: asText(call_id), name: asText(name), arguments: asText(given) };
}

/** The `output` of a reply that was not streamed. */
function readOutput(output: unknown, listener: ResponseListener): void {
  const items = objectsIn(output);
  const textOf = (type: string) =>
    items
      .flatMap((item) => (item.type === type ? objectsIn(item.content) : []))
      .map(({ text, refusal }) => asText(text ?? refusal))
      .join("");
  const calls = items.filter(({ type }) => type === "function_call").map(callOf);
  listener.delta({ reasoning: textOf("reasoning"), answer: textOf("message"), calls });
}

function readEnd(response: Fields, listener: ResponseListener): void {
  const { status, usage, error, incomplete_details, output } = response;
  const { input_tokens, output_tokens, input_tokens_details, output_tokens_details } = Object(usage);
  listener.usage({
    input: input_tokens,
    output: output_tokens,
    cached: input_tokens_details?.cached_tokens,
    reasoning: output_tokens_details?.reasoning_tokens,
  });
  if (status === "incomplete") {
    const { reason = "max_output_tokens" } = Object(incomplete_details);
    listener.finish(reason === "max_output_tokens" ? "length" : asText(reason));
  } else if (status === "completed" || status === undefined) {
    listener.finish(objectsIn(output).some(({ type }) => type === "function_call") ? "tool_calls" : "stop");
  } else listener.fail("server", asText(Object(error).message) || `The response ended with status "${status}".`);
  listener.end();
}

function onlyText(json: unknown): TextDelta | undefined {
  const { type, delta } = json as Fields;
  if (type === "response.output_text.delta" || type === "response.refusal.delta")
    return { text: asText(delta), isReasoning: false };
  const isReasoning = type === "response.reasoning_text.delta" || type === "response.reasoning.delta";
  return isReasoning ? { text: asText(delta), isReasoning } : undefined;
}

function read(json: unknown, listener: ResponseListener): void {
  const event = json as Fields;
  const { type, delta, output_index: index } = event;
  const plain = onlyText(event);
  if (plain) listener.text(plain.text, plain.isReasoning);
  else if (type === "response.function_call_arguments.delta")
    listener.delta({ calls: [callOf({ arguments: delta }, index)] });
  else if (type === "response.output_item.added" || type === "response.output_item.done") {
    const item = Object(event.item);
    const isWhole = type === "response.output_item.done";
    if (item.type === "function_call") listener.delta({ calls: [{ ...callOf(item, index), isWhole }] });
  } else if (type === "response.reasoning_summary_text.delta") {
    listener.summarized();
    listener.text(asText(delta), true);
  } else if (type === "response.created") listener.identify(Object(event.response).id);
  else if (type === "response.completed" || type === "response.incomplete" || type === "response.failed")
    readEnd({ status: type.slice("response.".length), ...Object(event.response) }, listener);
  else if (type === "error") listener.fail("server", asText(event.message));
  else if (type === undefined) {
    if (!Array.isArray(event.output)) throw new Error("Not a reply of the Responses API");
    listener.identify(event.id);
    readOutput(event.output, listener);
    readEnd(event, listener);
  } else if (asText(delta) !== "") listener.unknown(asText(type));
}

export const RESPONSES: ApiCodec = {
  promptFields: (prompt) => ({ input: toMessages(prompt) }),
  limitField: "max_output_tokens",
  stopField: "stop",
  takesIgnoreEos: true,
  fromChat,
  expected: ({ tools, tool_choice, text }) => ({
    tools: objectsIn(tools).map(({ name, parameters }) => ({ name, schema: parameters })),
    needsCall: tool_choice === "required" || Object(tool_choice).type === "function",
    answerSchema: schemaOfFormat(Object(text).format),
  }),
  read,
  onlyText,
};
