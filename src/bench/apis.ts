// The six HTTP APIs: their routes, their names under `--protocol`, and the form of their prompts.

/** The API that a record was written for. `messages` is Anthropic's. */
export type Api = "chat" | "completions" | "responses" | "messages" | "embeddings" | "rerank";

/** Each API's route, under a base such as /v1. */
export const ROUTE_OF: Record<Api, string> = {
  chat: "chat/completions",
  completions: "completions",
  responses: "responses",
  messages: "messages",
  embeddings: "embeddings",
  rerank: "rerank",
};

const APIS = Object.keys(ROUTE_OF) as Api[];

/** The API of a URL or a path that ends in its route. */
export function findApiOfRoute(url: string): Api | undefined {
  const path = url.replace(/\/*(\?.*)?$/s, "");
  return APIS.find((api) => path.endsWith(`/${ROUTE_OF[api]}`));
}

export type PromptForm = "ids" | "text" | "messages" | "inputs";

export const API_FORMS: Record<Api, PromptForm> = {
  chat: "messages",
  responses: "messages",
  messages: "messages",
  completions: "text",
  embeddings: "inputs",
  rerank: "inputs",
};

/** The protocol that speaks each API. */
export const PROTOCOL_OF = {
  chat: "openai-chat",
  completions: "openai-completions",
  responses: "openai-responses",
  messages: "anthropic",
  embeddings: "embeddings",
  rerank: "rerank",
} as const satisfies Record<Api, string>;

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
