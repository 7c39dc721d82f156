// Calls to a helper thread, such as the tokenizer's.
import type { Worker } from "node:worker_threads";
import { InputError, messageOf } from "../errors.ts";
import { onAbort } from "./on-abort.ts";
import { TooManyTokensError } from "./text/backend.ts";

/** `cancel` has the id of the call to drop. */
export interface ThreadRequest<Call> {
  id: number;
  call: Call | { method: "cancel" };
}

/** An error loses its class between threads, so `kind` says which class it had. A cancelled call may get no reply. */
export type ThreadReply = { id: number } & (
  | { kind: "done"; value: unknown }
  | { kind: "too-many-tokens"; maxTokens: number }
  | { kind: "input-error" | "error"; message: string }
);

export function describeFailure(id: number, error: unknown): ThreadReply {
  if (error instanceof TooManyTokensError) return { id, kind: "too-many-tokens", maxTokens: error.maxTokens };
  return { id, kind: error instanceof InputError ? "input-error" : "error", message: messageOf(error) };
}

interface Caller {
  resolve(value: unknown): void;
  reject(error: unknown): void;
}

/** Matches replies to calls. The thread keeps the process alive only while a call is pending. */
export class CallThread<Call> {
  readonly #name: string;
  readonly #worker: Worker;
  readonly #pending = new Map<number, Caller>();
  #lastId = 0;
  readonly ended = new AbortController();

  constructor(name: string, worker: Worker) {
    this.#name = name;
    this.#worker = worker;
    this.#worker.on("message", (reply: ThreadReply) => this.#settle(reply));
    this.#worker.on("error", (error) => this.#end(`The ${name}'s thread failed: ${messageOf(error)}`));
    this.#worker.on("exit", () => this.#end(`The ${name}'s thread has ended.`));
    this.#worker.unref();
  }

  get pendingCalls(): number {
    return this.#pending.size;
  }

  async call<T>(call: Call, signal?: AbortSignal, transfer?: ArrayBuffer[]): Promise<T> {
    this.ended.signal.throwIfAborted();
    signal?.throwIfAborted();
    const id = ++this.#lastId;
    this.#worker.postMessage({ id, call } satisfies ThreadRequest<Call>, transfer);
    this.#worker.ref();
    const result = new Promise<T>((resolve, reject) => this.#pending.set(id, { resolve, reject }));
    if (!signal) return result;
    const unsubscribe = onAbort(signal, () => {
      this.#worker.postMessage({ id, call: { method: "cancel" } } satisfies ThreadRequest<Call>);
      this.#takeCaller(id)?.reject(signal.reason);
    });
    return result.finally(unsubscribe);
  }

  async close(): Promise<void> {
    this.#end(`The ${this.#name} is closed.`);
    await this.#worker.terminate();
  }

  #takeCaller(id: number): Caller | undefined {
    const caller = this.#pending.get(id);
    // After `close` nothing is pending, and the thread must stay referenced until it has ended.
    if (this.#pending.delete(id) && this.#pending.size === 0) this.#worker.unref();
    return caller;
  }

  #settle(reply: ThreadReply): void {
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
