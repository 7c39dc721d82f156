// Discovery and transport for the APIs that are routes under one base, such as /v1.
import { InputError } from "../../../errors.ts";
import type { Api } from "../../apis.ts";
import { apiAt, isPooling, PROTOCOL_OF, ROUTE_OF } from "../../apis.ts";
import { HttpTransport } from "../http/transport.ts";
import type { Discovery, Endpoint, Generation, Probe, Protocol, Server, Transport } from "../protocol.ts";
import { chooseModel } from "../protocol.ts";
import { CODECS, encodeRequest } from "./body.ts";
import { askVersion, identifySoftware, type ListedModel, refuseIgnoredFlags } from "./software.ts";

function withPath(url: URL, path: string): URL {
  return Object.assign(new URL(url), { pathname: path });
}

async function modelsAt(url: URL, probe: Probe) {
  const { status, json } = await probe(url);
  const { data, has_more } = Object(json);
  if (status !== 200 || !Array.isArray(data)) return undefined;
  return {
    models: data.filter((model) => typeof model?.id === "string") as ListedModel[],
    isPartial: has_more === true,
  };
}

function refuseUnusedFlags(api: Api, { temperature, topK, topP, stop, stopTokenIds }: Generation): void {
  if (api === "messages" && stopTokenIds.length > 0)
    throw new InputError("The Messages API takes no stop token. Use --stop in place of --stop-token-id.");
  if (isPooling(api) && ((temperature ?? topK ?? topP) !== undefined || stop.length + stopTokenIds.length > 0))
    throw new InputError(`The ${api} route generates nothing. Drop the flags for sampling and stopping.`);
}

function pickModel(ids: string[], endpoint: Endpoint, { datasetModels: [own] = [] }: Discovery): string {
  if (endpoint.model !== undefined) return endpoint.model;
  // Among LoRA adapters, the base model is listed first. A server that lists no model may well need no name for it.
  return own !== undefined || ids.length === 0 ? (ids[0] ?? own ?? "") : chooseModel(ids, undefined);
}

async function discover(api: Api, endpoint: Endpoint, context: Discovery): Promise<Server | undefined> {
  const url = new URL(endpoint.url);
  const routed = apiAt(endpoint.url);
  if (routed && routed !== api) return undefined;
  const path = url.pathname.replace(/\/+$/, "");
  const base = routed ? path.slice(0, -ROUTE_OF[api].length - 1) : path.replace(/\/models$/, "");

  // A gateway's base may be versioned in its own way, such as /api/v3 or /v1beta/openai.
  let bases = base !== path || base.endsWith("/v1") ? [base] : [`${base}/v1`, ...(base ? [base] : [])];
  // Rerank is also served at /rerank and /v2/rerank, with the list of models under /v1.
  if (routed === "rerank") bases = [...new Set([base, `${base.replace(/\/v\d$/, "")}/v1`])];
  let found: ({ base: string } & Awaited<ReturnType<typeof modelsAt>>) | undefined;
  for (const each of bases) {
    const listing = found ? undefined : await modelsAt(withPath(url, `${each}/models`), context.probe);
    if (listing) found = { base: each, ...listing };
  }
  if (!found && !routed && !context.certain) return undefined;

  const { base: listed = bases[0] as string, models = [], isPartial = false } = found ?? {};
  const ids = models.map(({ id }) => id);
  const model = pickModel(ids, endpoint, context);
  const entry = models.find(({ id }) => id === model) ?? models[0];
  const software = identifySoftware(entry);
  if (software) refuseIgnoredFlags(software, context.generation);
  if (!context.isMixed) refuseUnusedFlags(api, context.generation);
  const contextTokens = entry?.max_model_len ?? entry?.meta?.n_ctx;
  const pageAt = (page: string) => withPath(url, `${listed.replace(/\/v1$/, "")}/${page}`);
  return {
    protocol: PROTOCOL_OF[api],
    software,
    version: software && (await askVersion(software, pageAt, context.probe)),
    model,
    models: isPartial ? [] : ids,
    url: withPath(url, `${routed ? base : listed}/${ROUTE_OF[api]}`).href,
    metricsUrl: pageAt(software === "trtllm" ? "prometheus/metrics" : "metrics").href,
    contextTokens: typeof contextTokens === "number" && contextTokens > 0 ? contextTokens : undefined,
    details: undefined,
  };
}

function open(api: Api, server: Server, endpoint: Endpoint, generation: Generation): Transport {
  const { model, isNamed = true } = server;
  const settings = { api, isNamed, generation, model, isModelForced: endpoint.model !== undefined };
  const { pathname, search } = new URL(server.url);
  const base = pathname.slice(0, -ROUTE_OF[api].length);
  return new HttpTransport(server, endpoint, async (request, listener) => {
    const encoded = await encodeRequest(request, settings);
    listener.sending(encoded.sent);
    return { path: base + ROUTE_OF[encoded.api] + search, body: encoded.body, codec: CODECS[encoded.api] };
  });
}

export function apiProtocol(api: Api): Protocol {
  return {
    name: PROTOCOL_OF[api],
    schemes: ["http:", "https:"],
    discover: (endpoint, context) => discover(api, endpoint, context),
    open: (server, endpoint, generation) => open(api, server, endpoint, generation),
  };
}
