import { InputError } from "../../../errors.ts";
import { httpTransport } from "../http/transport.ts";
import type { Discovery, Endpoint, Probe, Protocol, Server } from "../protocol.ts";
import { chooseModel } from "../protocol.ts";
import { openAiCodec } from "./codec.ts";

type Route = "chat/completions" | "completions";

interface ListedModel {
  id: string;
  owned_by?: unknown;
  max_model_len?: unknown;
  meta?: { n_ctx?: unknown };
}

/** Server software by the `owned_by` of its model list. TGI repeats the model's id there. */
const SOFTWARE = new Map([
  ["vllm", "vllm"],
  ["sglang", "sglang"],
  ["lmdeploy", "lmdeploy"],
  ["llamacpp", "llama.cpp"],
  ["library", "ollama"],
  ["tensorrt_llm", "trtllm"],
  ["llmbench", "llmbench"],
]);
const IGNORE_STOP_TOKEN_IDS = ["llama.cpp", "ollama", "tgi", "lmdeploy"];
const IGNORE_TOP_K = ["ollama", "tgi"];

function withPath(url: URL, path: string): URL {
  return Object.assign(new URL(url), { pathname: path });
}

async function modelsAt(url: URL, probe: Probe): Promise<ListedModel[] | undefined> {
  const { status, json } = await probe(url);
  const { data } = Object(json);
  return status === 200 && Array.isArray(data) ? data.filter((model) => typeof model?.id === "string") : undefined;
}

function identifySoftware(entry: ListedModel | undefined): string | undefined {
  if (!entry) return undefined;
  if (entry.owned_by === entry.id) return "tgi";
  // Ollama names a model from outside its library NAMESPACE/NAME:TAG, and gives the namespace as its owner.
  const namespace = /([^/]+)\/[^/:]+:[^/:]+$/.exec(entry.id)?.[1];
  return SOFTWARE.get(String(entry.owned_by)) ?? (namespace && namespace === entry.owned_by ? "ollama" : undefined);
}

function refuseIgnored(software: string, { generation }: Discovery): void {
  const flag =
    (generation.stopTokenIds.length > 0 && IGNORE_STOP_TOKEN_IDS.includes(software) && "--stop-token-id") ||
    (generation.topK !== undefined && IGNORE_TOP_K.includes(software) && "--top-k");
  if (flag) throw new InputError(`This server is ${software}, whose OpenAI routes ignore ${flag}. Drop the flag.`);
}

async function discover(name: string, route: Route, endpoint: Endpoint, context: Discovery) {
  const url = new URL(endpoint.url);
  const [, base = "", given] = /^(.*?)(?:\/(chat\/completions|completions|models))?\/*$/.exec(url.pathname) ?? [];
  const isRoute = given !== undefined && given !== "models";
  if (isRoute && given !== route) return undefined;

  // A gateway's base may be versioned in its own way, such as /api/v3 or /v1beta/openai.
  const bases = given !== undefined || base.endsWith("/v1") ? [base] : [`${base}/v1`, ...(base ? [base] : [])];
  let found: { base: string; models: ListedModel[] } | undefined;
  for (const each of bases) {
    const models = found ? undefined : await modelsAt(withPath(url, `${each}/models`), context.probe);
    if (models) found = { base: each, models };
  }
  if (!found && !isRoute && !context.certain) return undefined;

  const { base: api = bases[0] as string, models = [] } = found ?? {};
  const ids = models.map(({ id }) => id);
  // A server that lists no model may well need no name for it.
  const model = ids.length > 0 ? chooseModel(ids, endpoint.model) : (endpoint.model ?? "");
  const entry = models.find(({ id }) => id === model) ?? models[0];
  const software = identifySoftware(entry);
  if (software) refuseIgnored(software, context);
  const contextTokens = entry?.max_model_len ?? entry?.meta?.n_ctx;
  return {
    protocol: name,
    software,
    model,
    models: ids,
    url: withPath(url, `${api}/${route}`).href,
    metricsUrl: withPath(url, `${api.replace(/\/v1$/, "")}/${software === "trtllm" ? "prometheus/" : ""}metrics`).href,
    contextTokens: typeof contextTokens === "number" && contextTokens > 0 ? contextTokens : undefined,
    takesMessages: route === "chat/completions",
    details: undefined,
  } satisfies Server;
}

function createProtocol(name: string, route: Route): Protocol {
  return {
    name,
    schemes: ["http:", "https:"],
    discover: (endpoint, context) => discover(name, route, endpoint, context),
    open: (server, endpoint, generation) =>
      httpTransport(server, endpoint, generation, openAiCodec(server, generation)),
  };
}

export const OPENAI_CHAT = createProtocol("openai-chat", "chat/completions");
export const OPENAI_COMPLETIONS = createProtocol("openai-completions", "completions");
