import { InputError } from "../../errors.ts";
import type { Api } from "../apis.ts";
import { apiAt, PROTOCOL_OF } from "../apis.ts";
import { KEY_REFUSED } from "../record.ts";
import { keyAdvice } from "./api-key.ts";
import { parseErrorBody } from "./http/error-message.ts";
import { createProbe } from "./http/probe.ts";
import type { Endpoint, Generation, Probe, Probed, Server } from "./protocol.ts";
import { protocolNamed } from "./protocols.ts";
import { describeUrl, redactor } from "./secrets.ts";

export interface Search {
  endpoint: Endpoint;
  generation: Generation;
  /** A protocol's name, or the first word of several. */
  protocol?: string | undefined;
  /** Prompts have set lengths, which a chat template would add to. */
  prefersText: boolean;
  /** What the dataset's records name. */
  datasetApis?: Api[];
  datasetModels?: string[];
}

/** These are found by asking the server. Any other must be named by the user or by the dataset. */
const OPENAI = ["openai-chat", "openai-completions"];
const FOUND_BY_ASKING = [...OPENAI, "triton", "mii"];

/** The protocol that the dataset's records are written for, unless the user has chosen one. */
function protocolOfDataset({ protocol, endpoint, datasetApis: [api] = [] }: Search): string | undefined {
  return api && !apiAt(endpoint.url) && (!protocol || protocol === "openai") ? PROTOCOL_OF[api] : undefined;
}

function namesFor(search: Search): string[] {
  const { protocol, prefersText, endpoint, datasetApis = [] } = search;
  if (protocol && protocol !== "openai") return [protocol];
  const routed = apiAt(endpoint.url);
  if (routed && !OPENAI.includes(PROTOCOL_OF[routed])) return [PROTOCOL_OF[routed]];
  const own = protocolOfDataset(search);
  if (own && datasetApis.some((api) => !OPENAI.includes(PROTOCOL_OF[api]))) return [own];
  const first = own ?? (prefersText ? "openai-completions" : undefined);
  return [...new Set([...(first ? [first] : []), ...(protocol ? OPENAI : FOUND_BY_ASKING)])];
}

/** Whether this is the completions route, tried before chat by our own choice and not the user's. */
export function isOurChoice({ protocol }: Server, search: Search): boolean {
  const isNamed = search.protocol === protocol || /\/completions\/*$/.test(new URL(search.endpoint.url).pathname);
  return protocol === "openai-completions" && search.prefersText && !isNamed;
}

/** Yields the ways to talk to the server, the likeliest first. Each is probed only if the one before failed. */
export async function* serversAt(search: Search): AsyncGenerator<Server> {
  const { endpoint, generation, datasetApis = [], datasetModels } = search;
  const scheme = new URL(endpoint.url).protocol;
  const ask = createProbe(endpoint);
  let authFailure: Probed | undefined;
  const probe: Probe = async (url, body) => {
    const probed = await ask(url, body);
    if (KEY_REFUSED.test(`http-${probed.status}`)) authFailure = probed;
    return probed;
  };

  let found = false;
  async function* among(names: string[], certain: boolean) {
    for (const name of names) {
      const protocol = await protocolNamed(name);
      if (!protocol.schemes.includes(scheme)) continue;
      const server = await protocol.discover(endpoint, {
        probe,
        certain,
        generation,
        datasetModels,
        isMixed: datasetApis.length > 1,
      });
      found ||= server !== undefined;
      // Ollama applies the chat template on its completions route too, so that route keeps no length exact.
      if (server && !(server.software === "ollama" && isOurChoice(server, search)))
        yield { ...server, isNamed: name !== protocolOfDataset(search) };
    }
  }
  const names = namesFor(search);
  yield* among(names, search.protocol !== undefined);
  if (found) return;
  if (authFailure && endpoint.model === undefined) {
    const words = redactor(search)(parseErrorBody(authFailure.text));
    throw new InputError(
      `${describeUrl(endpoint.url)} answered ${authFailure.status}: ${words}\n${keyAdvice(endpoint)}`,
    );
  }
  // Many gateways list no models. The check will tell whether the guess is right.
  if (!search.protocol) yield* among(namesFor({ ...search, protocol: "openai" }), true);
}
