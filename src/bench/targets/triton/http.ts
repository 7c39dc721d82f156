import { unescape as unescapeUrl } from "node:querystring";
import type { ModelConfig, ModelRef } from "../../../protocols/triton/wire.ts";
import { keyedProbe } from "../api-key.ts";
import { HttpTransport } from "../http/transport.ts";
import type { Discovery, Endpoint, Generation, Server, Transport } from "../protocol.ts";
import type { Catalog } from "./catalog.ts";
import { requestFields } from "./inputs.ts";
import { responseReader } from "./outputs.ts";

const ROUTE = /^(.*?)(?:\/v2(?:\/models(?:\/(.+?)(?:\/versions\/(\d+))?(?:\/(generate|generate_stream))?)?)?)?\/*$/;

/** What a URL says: it may be the server's, a model's, or one of the model's two routes. */
export function parseRoute(url: string) {
  const { origin, pathname } = new URL(url);
  const [, prefix, name, version = "", action] = ROUTE.exec(pathname) ?? [];
  return { base: `${origin}${prefix}/v2`, name: name && unescapeUrl(name), version, action };
}

export function modelUrl(base: string, { name, version }: ModelRef): string {
  return `${base}/models/${encodeURIComponent(name)}${version && `/versions/${version}`}`;
}

/** Undefined unless the server is Triton's kind. */
export async function httpCatalog(endpoint: Endpoint, { probe, certain }: Discovery): Promise<Catalog | undefined> {
  const { base, name } = parseRoute(endpoint.url);
  const known = certain || name !== undefined;
  const about = await (known ? keyedProbe(probe, endpoint) : probe)(base);
  if (!known && !Array.isArray(Object(about.json).extensions)) return undefined;
  return {
    server: Object(about.json).name,
    version: Object(about.json).version,
    async list() {
      const { json } = await probe(`${base}/repository/index`, {});
      return Array.isArray(json) ? json : [];
    },
    async config(model) {
      const { status, json } = await keyedProbe(probe, endpoint)(`${modelUrl(base, model)}/config`);
      return status === 200 ? (json as ModelConfig) : undefined;
    },
  };
}

export function openHttp(server: Server, config: ModelConfig, endpoint: Endpoint, generation: Generation): Transport {
  const fieldsOf = requestFields(config, generation);
  return new HttpTransport(server, endpoint, (request, listener) => {
    const fields = fieldsOf(request);
    const readOutputs = responseReader(fields, listener);
    const read = (json: unknown) => {
      const outputs = Object(json);
      if (!("text_output" in outputs || "model_name" in outputs)) throw new Error("No text_output");
      readOutputs((name) => [outputs[name]].flat()[0]);
    };
    // Without a finish reason, the end of the body is Triton's only mark.
    return {
      body: Buffer.from(JSON.stringify(fields)),
      codec: { read, finishesWithBody: !fields.return_finish_reason },
    };
  });
}
