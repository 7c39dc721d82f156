import { InputError } from "../../errors.ts";
import { keyAdvice } from "./discover.ts";
import type { Endpoint, Probe } from "./protocol.ts";
import { publicUrl } from "./secrets.ts";

/** For once the protocol is known, so that a refused key is not taken for a missing model. */
export function keyedProbe(probe: Probe, endpoint: Endpoint): Probe {
  return async (url, body) => {
    const probed = await probe(url, body);
    if (probed.status !== 401 && probed.status !== 403) return probed;
    throw new InputError(`${publicUrl(endpoint.url)} answered ${probed.status}. ${keyAdvice(endpoint)}`);
  };
}
