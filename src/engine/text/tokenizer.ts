import { cachePath } from "../../paths.ts";
import { CallThread } from "../call-thread.ts";
import { startThread } from "../threads.ts";
import type { ChatTemplateKwargs } from "./chat-template.ts";
import type { ChatImages } from "./image-text.ts";
import type { TokenizerCall } from "./tokenizer-worker.ts";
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
  encodeChat(
    messages: readonly object[],
    kwargs?: ChatTemplateKwargs,
    options?: EncodeLimits & { images?: ChatImages | undefined },
  ): Promise<Int32Array>;
  /** Aborts when the tokenizer is closed or its thread dies. The reason is an `Error`. */
  readonly ended: AbortSignal;
  close(): Promise<void>;
}

/**
 * Opens the tokenizer on a thread of its own, so that a long prompt blocks neither stepping nor streaming. Short texts
 * overtake long ones, so calls may finish out of order. The folder comes from `fetchTokenizerFiles`.
 */
export async function openTokenizer(folder: string): Promise<Tokenizer> {
  const thread = new CallThread<TokenizerCall>("tokenizer", startThread("tokenizer"));
  try {
    return {
      ...(await thread.call<TokenizerInfo>({ method: "load", folder, cacheFolder: cachePath("tokenizers") })),
      encode: (text, { addSpecialTokens = true, maxTokens, signal } = {}) =>
        thread.call({ method: "encode", text, addSpecialTokens, maxTokens }, signal),
      encodeChat: (messages, kwargs, { maxTokens, signal, images } = {}) =>
        thread.call({ method: "encodeChat", messages, kwargs, maxTokens, images }, signal),
      ended: thread.ended.signal,
      close: () => thread.close(),
    };
  } catch (error) {
    await thread.close();
    throw error;
  }
}
