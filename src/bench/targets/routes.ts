import type { Api, PromptForm } from "../workload/types.ts";

/** The protocol that speaks each API. */
export const PROTOCOL_OF = {
  chat: "openai-chat",
  completions: "openai-completions",
  responses: "openai-responses",
  messages: "anthropic",
  embeddings: "embeddings",
  rerank: "rerank",
} as const satisfies Record<Api, string>;

/** Each API's route, under a base such as /v1. */
export const ROUTE_OF: Record<Api, string> = {
  chat: "chat/completions",
  completions: "completions",
  responses: "responses",
  messages: "messages",
  embeddings: "embeddings",
  rerank: "rerank",
};

const APIS = Object.keys(PROTOCOL_OF) as Api[];

/** Undefined for Triton and MII, which take only a text. */
export function apiOf(protocol: string | undefined): Api | undefined {
  return APIS.find((api) => PROTOCOL_OF[api] === protocol);
}

/** The API of a URL that is a full route. */
export function apiAt(url: string): Api | undefined {
  const path = new URL(url).pathname.replace(/\/+$/, "");
  return APIS.find((api) => path.endsWith(`/${ROUTE_OF[api]}`));
}

/** These answer in one piece, and generate nothing. */
export function isPooling(api: Api | undefined): boolean {
  return api === "embeddings" || api === "rerank";
}

export function promptFormOf(api: Api | undefined): PromptForm {
  if (api === undefined || api === "completions") return "text";
  return isPooling(api) ? "inputs" : "messages";
}
