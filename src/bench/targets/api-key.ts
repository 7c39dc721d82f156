import { InputError } from "../../errors.ts";
import { KEY_REFUSED } from "../record.ts";
import type { Endpoint, Probe } from "./protocol.ts";
import { publicUrl } from "./secrets.ts";

export function keyAdvice({ headers }: Endpoint): string {
  return "authorization" in headers ? "Check the API key." : "Give its key with --api-key or OPENAI_API_KEY.";
}

/** Wraps a probe so that a refused API key is an error, and is not taken for a missing model. */
export function keyedProbe(probe: Probe, endpoint: Endpoint): Probe {
  return async (url, body) => {
    const probed = await probe(url, body);
    if (!KEY_REFUSED.test(`http-${probed.status}`)) return probed;
    throw new InputError(`${publicUrl(endpoint.url)} answered ${probed.status}. ${keyAdvice(endpoint)}`);
  };
}
