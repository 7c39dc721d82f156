import { InputError } from "../../errors.ts";
import { KEY_REFUSED } from "../record.ts";
import type { Endpoint, Probe } from "./protocol.ts";
import { publicUrl } from "./secrets.ts";

/** OpenAI's API, with its regional hosts such as eu.api.openai.com. */
const OPENAI_ORIGIN = /^https:\/\/([a-z]+\.)?api\.openai\.com$/;

/** `OPENAI_API_KEY` is set in many shells for other programs, so only the server that it was meant for gets it. */
export function findOpenAiKey({ protocol, host }: URL, env: NodeJS.ProcessEnv): string | undefined {
  const origin = `${protocol}//${host}`;
  const isMeant = OPENAI_ORIGIN.test(origin) || origin === URL.parse(env.OPENAI_BASE_URL ?? "")?.origin;
  return isMeant ? env.OPENAI_API_KEY : undefined;
}

export function keyAdvice({ headers }: Endpoint): string {
  if ("authorization" in headers) return "Check the API key.";
  return (
    "Give its key with --api-key or LLMBENCH_API_KEY. " +
    "OPENAI_API_KEY is sent only to OpenAI's host, or the one in OPENAI_BASE_URL."
  );
}

/** Wraps a probe so that a refused API key is an error, and is not taken for a missing model. */
export function keyedProbe(probe: Probe, endpoint: Endpoint): Probe {
  return async (url, body) => {
    const probed = await probe(url, body);
    if (!KEY_REFUSED.test(`http-${probed.status}`)) return probed;
    throw new InputError(`${publicUrl(endpoint.url)} answered ${probed.status}. ${keyAdvice(endpoint)}`);
  };
}
