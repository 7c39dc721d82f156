import { parentPort, workerData } from "node:worker_threads";
import { InputError, messageOf } from "../../errors.ts";
import type { ChatMessage } from "../types.ts";
import type { ChatTemplateKwargs } from "./chat-template.ts";
import { loadSyncTokenizer, type SyncTokenizer } from "./sync-tokenizer.ts";
import type { TokenizerInfo } from "./vocabulary.ts";

/** `load` is sent first, and the others only after it has succeeded. */
export type TokenizerCall =
  | { method: "load" }
  | { method: "encode"; text: string; addSpecialTokens: boolean }
  | { method: "encodeChat"; messages: readonly ChatMessage[]; kwargs: ChatTemplateKwargs | undefined };

export interface TokenizerRequest {
  id: number;
  call: TokenizerCall;
}

/** An error loses its class between threads, so `kind` says which class it had. */
export type TokenizerReply = { id: number } & (
  | { kind: "done"; value: TokenizerInfo | Int32Array }
  | { kind: "input-error" | "error"; message: string }
);

let tokenizer: SyncTokenizer;

async function runCall(call: TokenizerCall): Promise<TokenizerInfo | Int32Array> {
  switch (call.method) {
    case "load":
      tokenizer = await loadSyncTokenizer(workerData);
      return tokenizer.info;
    case "encode":
      return tokenizer.encode(call.text, call.addSpecialTokens);
    case "encodeChat":
      return tokenizer.encodeChat(call.messages, call.kwargs);
  }
}

parentPort?.on("message", async ({ id, call }: TokenizerRequest) => {
  let reply: TokenizerReply;
  try {
    reply = { id, kind: "done", value: await runCall(call) };
  } catch (error) {
    reply = { id, kind: error instanceof InputError ? "input-error" : "error", message: messageOf(error) };
  }
  parentPort?.postMessage(reply);
});
