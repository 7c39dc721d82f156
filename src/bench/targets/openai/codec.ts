import { type Fields, isObject } from "../../../json.ts";
import type { BenchRequest } from "../../workload/types.ts";
import type { Generation, HttpCodec, ResponseListener, Server } from "../protocol.ts";

interface Chunk {
  choices?: unknown;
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

/** The text of a `delta` or a whole `message`. */
function extractGenerated(delta: Fields): { text: string; isReasoning: boolean } {
  const { content, refusal, tool_calls, function_call } = delta;
  // A server may send the same reasoning under several of its names.
  const reasoning = extractText(delta.reasoning_content || delta.reasoning || delta.reasoning_details);
  let text = reasoning + extractText(content) + extractText(refusal);
  const calls = Array.isArray(tool_calls) ? tool_calls.map((call) => call?.function) : [function_call];
  for (const call of calls) if (call) text += extractText(call.name) + extractText(call.arguments);
  return { text, isReasoning: reasoning !== "" || (Array.isArray(content) && content.some((part) => part?.thinking)) };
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
  const { text, isReasoning } = isObject(delta)
    ? extractGenerated(delta)
    : { text: extractText(choice.text), isReasoning: false };
  const reason = choice.finish_reason;
  const unknown = text === "" ? findContent(choice) : undefined;
  const hasRole = isObject(delta) && Boolean(delta.role);
  if (hasRole) listener.role(text === "" && !unknown && !reason);
  if (text !== "") listener.text(text, isReasoning);
  else if (unknown) listener.unknown(unknown.join("."));
  else if (!reason && !hasRole && (delta ?? choice.text) !== undefined) listener.text("");

  if (reason === "error" || reason === "abort") {
    listener.fail("server", `The server ended the request with finish_reason "${reason}".`);
  } else if (typeof reason === "string" && reason !== "") listener.finish(reason);
}

function read(json: unknown, listener: ResponseListener): void {
  const chunk = json as Chunk;
  if (chunk.usage || chunk.timings) readUsage(chunk, listener);
  const choice = firstChoice(chunk);
  if (choice) readChoice(choice, listener);
  else if (chunk.choices === undefined && !chunk.usage) {
    const unknown = findContent(chunk);
    if (unknown) listener.unknown(unknown.join("."));
  }
}

function onlyText(json: unknown): string | undefined {
  const { usage, timings } = json as Chunk;
  const choice = firstChoice(json as Chunk);
  if (!choice || usage || timings || choice.finish_reason) return undefined;
  return isObject(choice.delta) ? extractGenerated(choice.delta).text : extractText(choice.text);
}

function promptField(prompt: BenchRequest["prompt"], chat: boolean) {
  if (chat) return { messages: typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt };
  return { prompt };
}

export function openAiCodec({ model, takesMessages = false }: Server, generation: Generation): HttpCodec {
  const { stream, ignoreEos, temperature, topK, topP, stop, stopTokenIds } = generation;
  const settings = {
    stream,
    stream_options: stream ? { include_usage: true } : undefined,
    ignore_eos: ignoreEos || undefined,
    temperature,
    top_k: topK,
    top_p: topP,
    stop: stop.length > 0 ? stop : undefined,
    stop_token_ids: stopTokenIds.length > 0 ? stopTokenIds : undefined,
  };
  // Every dialect reads `max_tokens`. Where it has been taken out, the newer name stands in.
  const limit = generation.extraBody.max_tokens === null ? "max_completion_tokens" : "max_tokens";
  return {
    body: ({ prompt, outputTokens }) => ({
      model: model || undefined,
      ...promptField(prompt, takesMessages),
      [limit]: outputTokens,
      ...settings,
    }),
    read,
    onlyText,
  };
}
