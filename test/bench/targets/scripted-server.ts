import { once } from "node:events";
import { createServer } from "node:http";
import { createServer as createSecureServer } from "node:https";
import { onTestFinished } from "vitest";
import { RemoteTarget } from "../../../src/bench/targets/remote.ts";

export const GENERATION = { stream: true, ignoreEos: true, stop: [], stopTokenIds: [], extraBody: {} };
export const REQUEST = { index: 0, turn: 0, prompt: "Hi", inputTokens: 1, outputTokens: 4 };

const uses = { apis: [], fields: [], parts: [], models: [] };
export const oneRequest = async () => ({ uses, warmUpAt: () => REQUEST });

export const endpointAt = (url, fields = {}) => ({ url, headers: {}, insecure: false, keepAlive: true, ...fields });
export const event = (value) => `data: ${typeof value === "string" ? value : JSON.stringify(value)}\n\n`;
export const delta = (said, finish = null) => event({ choices: [{ delta: said, finish_reason: finish }] });
export const DONE = event("[DONE]");
export const GOOD_STREAM = delta({ content: "a" }) + delta({ content: "b" }, "length") + DONE;

/** Node's own HTTP server, for the current test. `handle` gets the response, and the request with its JSON body. */
export async function scriptedServer(handle, tls = undefined) {
  const seen = { requests: [], connections: 0 };
  const listener = async (request, response) => {
    const text = Buffer.concat(await request.toArray()).toString();
    const heard = { url: request.url, headers: request.headers, body: text ? JSON.parse(text) : undefined };
    seen.requests.push(heard);
    await handle(response, heard);
  };
  const server = tls ? createSecureServer(tls, listener) : createServer(listener);
  server.on("connection", () => seen.connections++);
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close().closeAllConnections());
  return Object.assign(seen, { server, url: `${tls ? "https" : "http"}://127.0.0.1:${server.address().port}` });
}

/** Gives a function that sends one chat request to `url`, and gives its reply. */
export async function chatWith(url, { timeoutMs = 60_000, endpoint = {}, generation = {}, software = undefined } = {}) {
  const server = { protocol: "openai-chat", software, model: "m", url: `${url}/v1/chat/completions` };
  const remote = {
    server,
    endpoint: endpointAt(url, endpoint),
    generation: { ...GENERATION, ...generation },
    timeoutMs,
  };
  const target = await RemoteTarget.open(remote, { keepText: true, inputSource: "workload" });
  onTestFinished(() => target.close());
  const prepare = (signal = new AbortController().signal, request = REQUEST) => target.prepare(request, signal);
  return Object.assign(async (...args) => (await prepare(...args))(), { prepare, close: () => target.close() });
}
