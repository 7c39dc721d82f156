import { findApiOfRoute } from "../datasets/conversation.ts";
import { API_FORMS, type Api, type PromptForm } from "../workload/types.ts";

export { ROUTE_OF } from "../datasets/conversation.ts";

/** The protocol that speaks each API. */
export const PROTOCOL_OF = {
  chat: "openai-chat",
  completions: "openai-completions",
  responses: "openai-responses",
  messages: "anthropic",
  embeddings: "embeddings",
  rerank: "rerank",
} as const satisfies Record<Api, string>;

const APIS = Object.keys(PROTOCOL_OF) as Api[];

/** Undefined for Triton and MII, which take only a text. */
export function apiOf(protocol: string | undefined): Api | undefined {
  return APIS.find((api) => PROTOCOL_OF[api] === protocol);
}

/** The API of a URL that is a full route. */
export function apiAt(url: string): Api | undefined {
  return findApiOfRoute(new URL(url).pathname);
}

/** These answer in one piece, and generate nothing. */
export function isPooling(api: Api | undefined): boolean {
  return api === "embeddings" || api === "rerank";
}

export function promptFormOf(api: Api | undefined): PromptForm {
  return api === undefined ? "text" : API_FORMS[api];
}
