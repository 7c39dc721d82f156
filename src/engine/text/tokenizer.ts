import type { Worker } from "node:worker_threads";
import { InputError, messageOf } from "../../errors.ts";
import { startThread } from "../../paths.ts";
import { folderSource } from "../models/locate.ts";
import { fetchTokenizerFiles } from "../models/tokenizer-files.ts";
import { onAbort } from "../on-abort.ts";
import { TooManyTokensError } from "./backend.ts";
import type { ChatTemplateKwargs } from "./chat-template.ts";
import type { TokenizerCall, TokenizerReply, TokenizerRequest } from "./tokenizer-worker.ts";
import type { TokenizerInfo } from "./vocabulary.ts";

export interface EncodeLimits {
  /** A text with more tokens than this is refused with a `TooManyTokensError`. */
  maxTokens?: number | undefined;
  /** Rejects the call with the signal's reason, and stops its work. */
  signal?: AbortSignal | undefined;
}

export interface Tokenizer extends TokenizerInfo {
  /** Special tokens, such as BOS, are added by default. */
  encode(text: string, options?: EncodeLimits & { addSpecialTokens?: boolean }): Promise<Int32Array>;
  /** Applies the chat template, with the generation prompt. */
  encodeChat(messages: readonly object[], kwargs?: ChatTemplateKwargs, limits?: EncodeLimits): Promise<Int32Array>;
  /** Aborts when the tokenizer is closed or its thread dies. The reason is an `Error`. */
  readonly ended: AbortSignal;
  close(): Promise<void>;
}

interface Caller {
  resolve(value: unknown): void;
  reject(error: unknown): void;
}

/** Matches replies to calls. The thread keeps the process alive only while a call is pending. */
class TokenizerThread {
  readonly #worker: Worker;
  readonly #pending = new Map<number, Caller>();
  #lastId = 0;
  readonly ended = new AbortController();

  constructor(folder: string) {
    this.#worker = startThread("text/tokenizer-worker.js", folder);
    this.#worker.on("message", (reply: TokenizerReply) => this.#settle(reply));
    this.#worker.on("error", (error) => this.#end(`The tokenizer's thread failed: ${messageOf(error)}`));
    this.#worker.on("exit", () => this.#end("The tokenizer's thread has ended."));
  }

  async call<T>(call: TokenizerCall, signal?: AbortSignal): Promise<T> {
    this.ended.signal.throwIfAborted();
    signal?.throwIfAborted();
    const id = ++this.#lastId;
    this.#worker.postMessage({ id, call } satisfies TokenizerRequest);
    this.#worker.ref();
    const result = new Promise<T>((resolve, reject) => this.#pending.set(id, { resolve, reject }));
    if (!signal) return result;
    const unsubscribe = onAbort(signal, () => {
      this.#worker.postMessage({ id, call: { method: "cancel" } } satisfies TokenizerRequest);
      this.#takeCaller(id)?.reject(signal.reason);
    });
    return result.finally(unsubscribe);
  }

  async close(): Promise<void> {
    this.#end("The tokenizer is closed.");
    await this.#worker.terminate();
  }

  #takeCaller(id: number): Caller | undefined {
    const caller = this.#pending.get(id);
    // After `close` nothing is pending, and the thread must stay referenced until it has ended.
    if (this.#pending.delete(id) && this.#pending.size === 0) this.#worker.unref();
    return caller;
  }

  #settle(reply: TokenizerReply): void {
    const caller = this.#takeCaller(reply.id);
    if (reply.kind === "done") caller?.resolve(reply.value);
    else if (reply.kind === "too-many-tokens") caller?.reject(new TooManyTokensError(reply.maxTokens));
    else caller?.reject(reply.kind === "input-error" ? new InputError(reply.message) : new Error(reply.message));
  }

  #end(reason: string): void {
    this.ended.abort(new Error(reason));
    for (const caller of this.#pending.values()) caller.reject(this.ended.signal.reason);
    this.#pending.clear();
  }
}

/**
 * Opens the tokenizer on a thread of its own, so that a long prompt blocks neither stepping nor streaming. Short texts
 * overtake long ones, so calls may finish out of order.
 */
export async function openTokenizer(folder: string): Promise<Tokenizer> {
  const thread = new TokenizerThread(await fetchTokenizerFiles(folderSource(folder)));
  try {
    return {
      ...(await thread.call<TokenizerInfo>({ method: "load" })),
      encode: (text, { addSpecialTokens = true, maxTokens, signal } = {}) =>
        thread.call({ method: "encode", text, addSpecialTokens, maxTokens }, signal),
      encodeChat: (messages, kwargs, { maxTokens, signal } = {}) =>
        thread.call({ method: "encodeChat", messages, kwargs, maxTokens }, signal),
      ended: thread.ended.signal,
      close: () => thread.close(),
    };
  } catch (error) {
    await thread.close();
    throw error;
  }
}
