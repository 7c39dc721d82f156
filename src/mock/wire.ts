import { errorBody, response, responseHead } from "./connection.ts";
import type { CompletionRequest } from "./request.ts";
import type { MockSettings } from "./settings.ts";

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details?: { cached_tokens: number };
}

export const STREAM_HEAD = Buffer.from(responseHead(200, "text/event-stream"));
export const BODY_END = Buffer.from("0\r\n\r\n");
export const FAULT_MESSAGE = "The mock failed this request on purpose.";

function httpChunk(bytes: Buffer): Buffer[] {
  return [Buffer.from(`${bytes.length.toString(16)}\r\n`), bytes, Buffer.from("\r\n")];
}

/** The bytes of one model's answers on one route. Those that every answer shares are made once. */
export class ResponseEncoder {
  readonly done: Buffer;
  readonly error: Buffer;
  readonly role: Buffer;
  readonly #settings: MockSettings;
  readonly #chat: boolean;
  readonly #identity: object;
  readonly #prepared = new Map<number, Buffer>();

  constructor(settings: MockSettings, { chat, model }: Pick<CompletionRequest, "chat" | "model">) {
    this.#settings = settings;
    this.#chat = chat;
    const object = chat ? "chat.completion.chunk" : "text_completion";
    this.#identity = { id: "mock", object, created: Math.floor(Date.now() / 1000), model };
    this.done = this.#frame("[DONE]");
    this.error = this.#frame(errorBody(500, FAULT_MESSAGE));
    this.role = this.#event([{ index: 0, delta: { role: "assistant", content: "" }, finish_reason: null }]);
  }

  text(tokens: number, first: boolean, finishReason: string | null, usage?: Usage): Buffer {
    const isShared = finishReason === null && usage === undefined;
    const key = first ? -tokens : tokens;
    let bytes = isShared ? this.#prepared.get(key) : undefined;
    if (bytes) return bytes;
    const hasRole = first && this.#settings.roleEventMs === undefined;
    bytes = this.#event([this.#choice("delta", tokens, hasRole, finishReason)], usage);
    if (isShared) this.#prepared.set(key, bytes);
    return bytes;
  }

  usage(usage: Usage): Buffer {
    return this.#event([], usage);
  }

  /** A whole answer that is not streamed. */
  whole(tokens: number, finishReason: string, usage?: Usage): Buffer {
    const choices = [this.#choice("message", tokens, true, finishReason)];
    const object = this.#chat ? "chat.completion" : "text_completion";
    return response(200, JSON.stringify({ ...this.#identity, object, choices, usage }));
  }

  #choice(key: "delta" | "message", tokens: number, hasRole: boolean, finishReason: string | null): object {
    const text = this.#settings.tokenText.repeat(tokens);
    if (!this.#chat) return { index: 0, text, finish_reason: finishReason };
    const content = this.#settings.reasoning ? { reasoning_content: text } : { content: text };
    return { index: 0, [key]: { role: hasRole ? "assistant" : undefined, ...content }, finish_reason: finishReason };
  }

  #event(choices: object[], usage?: Usage): Buffer {
    return this.#frame(JSON.stringify({ ...this.#identity, choices, usage }));
  }

  #frame(data: string): Buffer {
    const { framing } = this.#settings;
    const lines = [`data:${framing.includes("no-space") ? "" : " "}${data}`, "", ""];
    if (framing.includes("comments")) lines.unshift(": ping", "", ": a comment inside an event");
    const event = Buffer.from(lines.join(framing.includes("crlf") ? "\r\n" : "\n"));
    // With an HTTP chunk for each byte, a client's parser meets every split, however TCP joins the writes.
    const pieces = framing.includes("split") ? Array.from(event, (byte) => Buffer.of(byte)) : [event];
    return Buffer.concat(pieces.flatMap(httpChunk));
  }
}
