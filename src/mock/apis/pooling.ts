// Embeddings and rerank.
import type { MockSettings } from "../settings.ts";
import type { Plan } from "./encoder.ts";

/** By dimensions and encoding. A reply may be megabytes of numbers, which are slow to print. */
const vectors = new Map<string, string>();

function vectorJson(dimensions: number, asBase64 = false): string {
  const key = `${dimensions} ${asBase64}`;
  let json = vectors.get(key);
  if (json === undefined) {
    const vector = Float32Array.from({ length: dimensions }, (_, at) => Math.sin(at + 1) * Math.sqrt(2 / dimensions));
    json = JSON.stringify(asBase64 ? Buffer.from(vector.buffer).toString("base64") : [...vector]);
    vectors.set(key, json);
  }
  return json;
}

export function poolingBody({ id, request, fault, promptTokens }: Plan, settings: MockSettings): string {
  const { api, model, results: asked = 0, wantsBase64 } = request;
  const places = [...Array(fault === "short" ? Math.floor(asked / 2) : asked).keys()];
  const usage = settings.usage === "none" ? undefined : { prompt_tokens: promptTokens, total_tokens: promptTokens };
  if (api === "rerank")
    return JSON.stringify({
      id,
      model,
      results: places.map((index) => ({ index, relevance_score: 1 / (index + 1) })),
      usage,
    });
  const vector = vectorJson(settings.dimensions, wantsBase64);
  const data = places.map((index) => `{"object":"embedding","index":${index},"embedding":${vector}}`);
  return `{"data":[${data.join(",")}],${JSON.stringify({ id, object: "list", model, usage }).slice(1)}`;
}
