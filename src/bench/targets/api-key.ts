import { InputError } from "../../errors.ts";
import { KEY_REFUSED } from "../record.ts";
import type { Endpoint, Probe } from "./protocol.ts";
import { describeUrl } from "./secrets.ts";

/** With its regional hosts, such as eu.api.openai.com. */
const OPENAI_ORIGIN = /^https:\/\/([a-z]+\.)?api\.openai\.com$/;
const ANTHROPIC_ORIGIN = /^https:\/\/api\.anthropic\.com$/;
const ANTHROPIC_VERSION = "2023-06-01";

/** A vendor's key is set in many shells for other programs, so only the server that it was meant for gets it. */
export function findVendorKey({ protocol, host }: URL, env: NodeJS.ProcessEnv) {
  const origin = `${protocol}//${host}`;
  for (const [vendor, own] of [
    ["OPENAI", OPENAI_ORIGIN],
    ["ANTHROPIC", ANTHROPIC_ORIGIN],
  ] as const) {
    const [variable, baseUrl] = [`${vendor}_API_KEY`, env[`${vendor}_BASE_URL`] ?? ""];
    const key = env[variable];
    if (key && (own.test(origin) || origin === URL.parse(baseUrl)?.origin)) return { variable, key };
  }
  return undefined;
}

export const isAnthropic = (url: string) => ANTHROPIC_ORIGIN.test(new URL(url).origin);

/** Anthropic reads the key from `x-api-key`. Other servers of its API, such as vLLM, may still want the bearer token. */
export function withAnthropicHeaders(endpoint: Endpoint): Endpoint {
  const { authorization = "", ...others } = endpoint.headers;
  const key = /^Bearer (.+)/.exec(authorization)?.[1];
  const given = key && isAnthropic(endpoint.url) ? others : endpoint.headers;
  return {
    ...endpoint,
    headers: { "anthropic-version": ANTHROPIC_VERSION, ...(key && { "x-api-key": key }), ...given },
  };
}

export function keyAdvice({ headers }: Endpoint): string {
  if ("authorization" in headers || "x-api-key" in headers) return "Check the API key.";
  const [vendor, name] = "anthropic-version" in headers ? ["ANTHROPIC", "Anthropic"] : ["OPENAI", "OpenAI"];
  return (
    "Give its key with --api-key or LLMBENCH_API_KEY. " +
    `${vendor}_API_KEY is sent only to ${name}'s host, or the one in ${vendor}_BASE_URL.`
  );
}

/** Wraps a probe so that a refused API key is an error, and is not taken for a missing model. */
export function keyedProbe(probe: Probe, endpoint: Endpoint): Probe {
  return async (url, body) => {
    const probed = await probe(url, body);
    if (!KEY_REFUSED.test(`http-${probed.status}`)) return probed;
    throw new InputError(`${describeUrl(endpoint.url)} answered ${probed.status}. ${keyAdvice(endpoint)}`);
  };
}
