// OpenAI's chat and completions APIs.
import { asText, type Fields, isObject, objectsIn } from "../../../json.ts";
import { toMessages } from "../../datasets/messages.ts";
import type { Delta, Expected, ResponseListener, TextDelta } from "../protocol.ts";
import { type ApiCodec, dropFields, schemaOfFormat } from "./codec.ts";

interface Chunk {
  id?: unknown;
  choices?: unknown;
  prompt_token_ids?: unknown;
  usage?: {
    prompt_tokens?: unknown;
    completion_tokens?: unknown;
    total_tokens?: unknown;
    /** SGLang's place for it. */
    reasoning_tokens?: unknown;
    prompt_tokens_details?: { cached_tokens?: unknown } | null;
    completion_tokens_details?: { reasoning_tokens?: unknown } | null;
  } | null;
  /** llama.cpp's own counts. */
  timings?: { cache_n?: unknown } | null;
}

/** Fields of an event, a choice or a delta that never hold generated output. */
const METADATA =
  /^(id|object|created|model|type|index|role|name|channel|usage|timings|logprobs|annotations|obfuscation|service_tier|system_fingerprint|matched_stop|extra_content|provider_specific_fields|prompt_\w+|content_filter_\w+|\w+_reason|\w*token_ids?)$/;

/** Content is a string, or a list of parts. Mistral nests its reasoning in a part's `thinking`. */
function extractText(value: unknown): string {
  if (typeof value === "string") return value;
  if (!Array.isArray(value)) return "";
  return value
    .map((part) => extractText(isObject(part) ? (part.text ?? part.thinking ?? part.summary) : part))
    .join("");
}

/** The output in a choice's `delta`, its whole `message` or its `text`. */
function extractDelta(choice: Fields): Required<Delta> {
  const delta = choice.delta ?? choice.message;
  if (!isObject(delta)) return { reasoning: "", answer: extractText(choice.text), calls: [] };
  const { content, refusal, tool_calls, function_call } = delta;
  // A server may send the same reasoning under several of its names.
  let reasoning = extractText(delta.reasoning_content || delta.reasoning || delta.reasoning_details);
  let answer = content;
  if (Array.isArray(content)) {
    reasoning += extractText(content.filter((part) => part?.thinking));
    answer = content.filter((part) => !part?.thinking);
  }
  const calls = objectsIn(tool_calls ?? (function_call && [{ function: function_call }])).map((call, at) => {
    const { name, arguments: given } = Object(call.function);
    const text = isObject(given) ? JSON.stringify(given) : extractText(given);
    return { index: call.index ?? at, id: asText(call.id), name: extractText(name), arguments: text };
  });
  return { reasoning, answer: extractText(answer) + extractText(refusal), calls };
}

/** The path of the first string in `value` that is not empty and not metadata. */
function findContent(value: unknown): string[] | undefined {
  if (typeof value === "string") return value === "" ? undefined : [];
  if (typeof value !== "object" || value === null) return undefined;
  for (const [key, each] of Object.entries(value)) {
    const path = METADATA.test(key) ? undefined : findContent(each);
    if (path) return Array.isArray(value) ? path : [key, ...path];
  }
  return undefined;
}

function readUsage({ usage, timings }: Chunk, listener: ResponseListener): void {
  const { prompt_tokens: input, completion_tokens: output, total_tokens: total } = usage ?? {};
  const cached = usage?.prompt_tokens_details?.cached_tokens ?? timings?.cache_n;
  // xAI and Gemini leave the reasoning out of `completion_tokens`, which the total shows. Gemini may not name it.
  const rest = Number(total) - Number(input) - Number(output);
  const unnamed = input && rest > 0 && rest !== cached ? rest : undefined;
  const reasoning = usage?.completion_tokens_details?.reasoning_tokens ?? usage?.reasoning_tokens ?? unnamed;
  listener.usage({ input, output: reasoning === rest ? Number(output) + rest : output, reasoning, cached });
}

function firstChoice({ choices }: Chunk): Fields | undefined {
  return Array.isArray(choices) && isObject(choices[0]) ? choices[0] : undefined;
}

function readChoice(choice: Fields, listener: ResponseListener): void {
  const delta = choice.delta ?? choice.message;
  const output = extractDelta(choice);
  const isEmpty = !output.reasoning && !output.answer && !output.calls.some((call) => call.name || call.arguments);
  const reason = choice.finish_reason;
  const unknown = isEmpty ? findContent(choice) : undefined;
  const hasRole = isObject(delta) && Boolean(delta.role);
  if (hasRole) listener.role(isEmpty && !unknown && !reason);
  if (!isEmpty) listener.delta(output);
  else if (unknown) listener.unknown(unknown.join("."));
  else if (!reason && !hasRole && (delta ?? choice.text) !== undefined) listener.text("");

  if (reason === "error" || reason === "abort") {
    listener.fail("server", `The server ended the request with finish_reason "${reason}".`);
  } else if (typeof reason === "string" && reason !== "") listener.finish(reason);
}

function read(json: unknown, listener: ResponseListener): void {
  const chunk = json as Chunk;
  listener.identify(chunk.id);
  if (chunk.usage || chunk.timings) readUsage(chunk, listener);
  const choice = firstChoice(chunk);
  if (choice) listener.tokenIds(choice.token_ids, chunk.prompt_token_ids ?? choice.prompt_token_ids);
  if (choice) readChoice(choice, listener);
  else if (chunk.choices === undefined && !chunk.usage) {
    const unknown = findContent(chunk);
    if (unknown) listener.unknown(unknown.join("."));
  }
}

function onlyText(json: unknown): TextDelta | undefined {
  const { usage, timings } = json as Chunk;
  const choice = firstChoice(json as Chunk);
  if (!choice || usage || timings || choice.finish_reason || choice.token_ids) return undefined;
  const { reasoning, answer, calls } = extractDelta(choice);
  if (calls.length > 0 || (reasoning && answer)) return undefined;
  return { text: reasoning || answer, isReasoning: reasoning !== "" };
}

function expected({
  tools,
  functions,
  tool_choice,
  response_format,
  structured_outputs,
  guided_json,
}: Fields): Expected {
  const declared = [...objectsIn(tools).map((tool) => Object(tool.function)), ...objectsIn(functions)];
  return {
    tools: declared.map(({ name, parameters }) => ({ name, schema: parameters })),
    needsCall: tool_choice === "required" || Object(tool_choice).type === "function",
    // The last two are vLLM's.
    answerSchema: schemaOfFormat(response_format) ?? Object(structured_outputs).json ?? guided_json,
  };
}

const SHARED = {
  limitField: "max_tokens",
  stopField: "stop",
  takesIgnoreEos: true,
  needsStreamOptions: true,
  expected,
  read,
  onlyText,
};

export const CHAT: ApiCodec = { ...SHARED, promptFields: (prompt) => ({ messages: toMessages(prompt) }) };

/** Fields that need a chat template. */
const TEMPLATE_FIELDS = [
  "tools",
  "tool_choice",
  "parallel_tool_calls",
  "functions",
  "function_call",
  "reasoning_effort",
  "chat_template_kwargs",
];

export const COMPLETIONS: ApiCodec = {
  ...SHARED,
  promptFields: (prompt) => ({ prompt }),
  fromChat: ({ prompt, fields }, lost) => ({ prompt, fields: dropFields(fields, TEMPLATE_FIELDS, lost) }),
};
