import type { BenchRequest } from "../../workload/types.ts";
import type { Generation, HttpCodec, ResponseListener, Server } from "../protocol.ts";

/** A `delta` or a whole `message`. */
interface Delta {
  content?: unknown;
  reasoning?: unknown;
  reasoning_content?: unknown;
  authFailure?: unknown;
  tool_calls?: { function?: { name?: string; arguments?: string } }[] | null;
}

interface Chunk {
  choices?: { text?: unknown; delta?: Delta | null; message?: Delta | null; finish_reason?: unknown }[] | null;
  usage?: {
    prompt_tokens?: unknown;
    completion_tokens?: unknown;
    prompt_tokens_details?: { cached_tokens?: unknown } | null;
  } | null;
  /** llama.cpp's own counts. */
  timings?: { cache_n?: unknown } | null;
}

/** Content is a string, or a list of parts. */
function extractText(value: unknown): string {
  if (typeof value === "string") return value;
  return Array.isArray(value) ? value.map((part) => extractText(part?.text)).join("") : "";
}

function extractGeneratedText({ reasoning_content, reasoning, content, authFailure, tool_calls }: Delta): string {
  // A server may send the same reasoning under both of its names.
  const text = extractText(reasoning_content || reasoning) + extractText(content) + extractText(authFailure);
  if (!tool_calls) return text;
  return (
    text + tool_calls.map((call) => extractText(call.function?.name) + extractText(call.function?.arguments)).join("")
  );
}

function read(json: unknown, listener: ResponseListener): void {
  const { choices, usage, timings } = json as Chunk;
  if (usage || timings) {
    listener.usage({
      input: usage?.prompt_tokens,
      output: usage?.completion_tokens,
      cached: usage?.prompt_tokens_details?.cached_tokens ?? timings?.cache_n,
    });
  }
  const choice = choices?.[0];
  if (!choice) return;
  const delta = choice.delta ?? choice.message;
  listener.text(delta ? extractGeneratedText(delta) : extractText(choice.text));
  const reason = choice.finish_reason;
  if (reason === "error" || reason === "abort") {
    listener.fail("server", `The server ended the request with finish_reason "${reason}".`);
  } else if (typeof reason === "string" && reason !== "") listener.finish(reason);
}

function onlyText(json: unknown): string | undefined {
  const { choices, usage, timings } = json as Chunk;
  const choice = choices?.[0];
  if (!choice || usage || timings || choice.finish_reason) return undefined;
  return choice.delta ? extractGeneratedText(choice.delta) : extractText(choice.text);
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
