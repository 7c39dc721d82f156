import type { Worker } from "node:worker_threads";
import { InputError, messageOf } from "../../errors.ts";
import { folderSource } from "../models/locate.ts";
import { fetchTokenizerFiles } from "../models/tokenizer-files.ts";
import { startThread } from "../thread.ts";
import type { ChatMessage } from "../types.ts";
import {
  type Job,
  type JobMessage,
  OPENING_ID,
  type Reply,
  type TemplateVariables,
  type TokenizerFacts,
} from "./protocol.ts";

export interface Tokenizer extends TokenizerFacts {
  /** Special tokens, such as BOS, are added unless told otherwise. */
  encode(text: string, options?: { addSpecialTokens?: boolean }): Promise<Int32Array>;
  /** Through the chat template, up to where the assistant's reply starts. */
  encodeChat(messages: readonly ChatMessage[], variables?: TemplateVariables): Promise<Int32Array>;
  /** Fires when it can tokenize no more, closed or not. Its reason is an `Error`. */
  readonly ended: AbortSignal;
  close(): Promise<void>;
}

/** Pairs jobs with replies. The thread keeps the process alive only while someone waits for it. */
class TokenizerThread {
  readonly #worker: Worker;
  readonly #waiting = new Map<number, { resolve(value: unknown): void; reject(error: Error): void }>();
  #lastId = OPENING_ID;
  readonly ended = new AbortController();

  constructor(folder: string) {
    this.#worker = startThread("text/tokenizer-worker.js", folder);
    this.#worker.on("message", (reply: Reply) => this.#settle(reply));
    this.#worker.on("error", (error) => this.#end(`The tokenizer's thread failed: ${messageOf(error)}`));
    this.#worker.on("exit", () => this.#end("The tokenizer's thread has ended."));
  }

  opened(): Promise<TokenizerFacts> {
    return this.#replyTo(OPENING_ID);
  }

  async run(job: Job): Promise<Int32Array> {
    this.ended.signal.throwIfAborted();
    const id = ++this.#lastId;
    this.#worker.postMessage({ id, job } satisfies JobMessage);
    return this.#replyTo(id);
  }

  async close(): Promise<void> {
    this.#end("The tokenizer is closed.");
    await this.#worker.terminate();
  }

  #replyTo<T>(id: number): Promise<T> {
    this.#worker.ref();
    return new Promise<T>((resolve, reject) => this.#waiting.set(id, { resolve, reject }));
  }

  #settle(reply: Reply): void {
    const caller = this.#waiting.get(reply.id);
    if (!caller) return;
    this.#waiting.delete(reply.id);
    if (this.#waiting.size === 0) this.#worker.unref();
    if (reply.kind === "done") caller.resolve(reply.value);
    else caller.reject(reply.kind === "input-error" ? new InputError(reply.message) : new Error(reply.message));
  }

  #end(reason: string): void {
    this.ended.abort(new Error(reason));
    for (const caller of this.#waiting.values()) caller.reject(this.ended.signal.reason);
    this.#waiting.clear();
  }
}

/** Opens the tokenizer on a thread of its own, so that a long prompt blocks neither stepping nor streaming. */
export async function openTokenizer(folder: string): Promise<Tokenizer> {
  const thread = new TokenizerThread(await fetchTokenizerFiles(folderSource(folder)));
  try {
    return {
      ...(await thread.opened()),
      encode: (text, options) => thread.run({ text, addSpecialTokens: options?.addSpecialTokens ?? true }),
      encodeChat: (messages, variables) => thread.run({ messages, variables }),
      ended: thread.ended.signal,
      close: () => thread.close(),
    };
  } catch (error) {
    await thread.close();
    throw error;
  }
}
