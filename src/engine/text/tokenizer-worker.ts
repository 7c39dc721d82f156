import { type MessagePort, parentPort, receiveMessageOnPort, workerData } from "node:worker_threads";
import { InputError, messageOf } from "../../errors.ts";
import { TooManyTokensError } from "./backend.ts";
import type { ChatTemplateKwargs } from "./chat-template.ts";
import { CancelledError, JobQueue } from "./job-queue.ts";
import { loadSyncTokenizer, type SyncTokenizer } from "./sync-tokenizer.ts";
import type { TokenizerInfo } from "./vocabulary.ts";

export type EncodeCall = { maxTokens: number | undefined } & (
  | { method: "encode"; text: string; addSpecialTokens: boolean }
  | { method: "encodeChat"; messages: readonly object[]; kwargs: ChatTemplateKwargs | undefined }
);

/** `load` is sent first, and the others only after it has succeeded. `cancel` has the id of the call to drop. */
export type TokenizerCall = { method: "load" } | { method: "cancel" } | EncodeCall;

export interface TokenizerRequest {
  id: number;
  call: TokenizerCall;
}

/** An error loses its class between threads, so `kind` says which class it had. A cancelled call may get no reply. */
export type TokenizerReply = { id: number } & (
  | { kind: "done"; value: TokenizerInfo | Int32Array }
  | { kind: "too-many-tokens"; maxTokens: number }
  | { kind: "input-error" | "error"; message: string }
);

/** What a template spends on one value, such as a message, in the time that tokenizing spends on one character. */
const VALUE_COST = 20;

const port = parentPort as MessagePort;
let tokenizer: SyncTokenizer;

const queue = new JobQueue(() => {
  for (let next = receiveMessageOnPort(port); next; next = receiveMessageOnPort(port)) accept(next.message);
});

function estimateCost(call: EncodeCall): number {
  let cost = 0;
  // Iterating a set visits what is added meanwhile, and visits a cycle only once.
  const objects = new Set<object>([call]);
  for (const object of objects) {
    for (const value of Object.values(object)) {
      cost += VALUE_COST + (typeof value === "string" ? value.length : 0);
      if (typeof value === "object" && value !== null) objects.add(value);
    }
  }
  return cost;
}

function reply(message: TokenizerReply, transfer?: ArrayBuffer[]): void {
  port.postMessage(message, transfer);
}

function replyWithError(id: number, error: unknown): void {
  if (error instanceof CancelledError) return;
  if (error instanceof TooManyTokensError) reply({ id, kind: "too-many-tokens", maxTokens: error.maxTokens });
  else reply({ id, kind: error instanceof InputError ? "input-error" : "error", message: messageOf(error) });
}

function encode(id: number, call: EncodeCall): void {
  try {
    const value =
      call.method === "encode"
        ? tokenizer.encode(call.text, call.addSpecialTokens, call.maxTokens)
        : tokenizer.encodeChat(call.messages, call.kwargs, call.maxTokens);
    reply({ id, kind: "done", value }, [value.buffer]);
  } catch (error) {
    replyWithError(id, error);
  }
}

async function load(id: number): Promise<void> {
  try {
    tokenizer = await loadSyncTokenizer(workerData);
    reply({ id, kind: "done", value: tokenizer.info });
  } catch (error) {
    replyWithError(id, error);
  }
}

function accept({ id, call }: TokenizerRequest): void {
  if (call.method === "load") void load(id);
  else if (call.method === "cancel") queue.cancel(id);
  else queue.add({ id, cost: estimateCost(call), run: () => encode(id, call) });
}

port.on("message", (request: TokenizerRequest) => {
  accept(request);
  queue.drain();
});
