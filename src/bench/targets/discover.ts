import { InputError } from "../../errors.ts";
import { KEY_REFUSED } from "../record.ts";
import { keyAdvice } from "./api-key.ts";
import { parseErrorBody } from "./http/error-message.ts";
import { createProbe } from "./http/probe.ts";
import type { Endpoint, Generation, Probe, Probed, Server } from "./protocol.ts";
import { PROTOCOL_NAMES, protocolNamed } from "./protocols.ts";
import { publicUrl, redactor } from "./secrets.ts";

export interface Search {
  endpoint: Endpoint;
  generation: Generation;
  /** A protocol's name, or the first word of several. */
  protocol?: string | undefined;
  /** Prompts have set lengths, which a chat template would add to. */
  prefersText: boolean;
}

function namesFor({ protocol, prefersText }: Search): string[] {
  const names = PROTOCOL_NAMES.filter((name) => !protocol || name === protocol || name.startsWith(`${protocol}-`));
  const first = prefersText ? names.filter((name) => name === "openai-completions") : [];
  return [...new Set([...first, ...names])];
}

/** Whether this is the completions route, tried before chat by our own choice and not the user's. */
export function isOurChoice({ protocol }: Server, search: Search): boolean {
  const isNamed = search.protocol === protocol || /\/completions\/*$/.test(new URL(search.endpoint.url).pathname);
  return protocol === "openai-completions" && search.prefersText && !isNamed;
}

/** Yields the ways to talk to the server, the likeliest first. Each is probed only if the one before failed. */
export async function* serversAt(search: Search): AsyncGenerator<Server> {
  const { endpoint, generation } = search;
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
      const server = await protocol.discover(endpoint, { probe, certain, generation });
      found ||= server !== undefined;
      // Ollama applies the chat template on its completions route too, so that route keeps no length exact.
      if (server && !(server.software === "ollama" && isOurChoice(server, search))) yield server;
    }
  }
  const names = namesFor(search);
  yield* among(names, search.protocol !== undefined);
  if (found) return;
  if (authFailure && endpoint.model === undefined) {
    const words = redactor(search)(parseErrorBody(authFailure.text));
    throw new InputError(`${publicUrl(endpoint.url)} answered ${authFailure.status}: ${words}\n${keyAdvice(endpoint)}`);
  }
  // Many gateways list no models. The check will tell whether the guess is right.
  if (!search.protocol) yield* among(namesFor({ ...search, protocol: "openai" }), true);
}
