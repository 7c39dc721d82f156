import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { request } from "node:http";
import { type AddressInfo, createServer } from "node:net";
import { json } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import type { IdsRequest, Setup } from "../cases.ts";
import type { LlamaCpp } from "./install.ts";
import type { Setting } from "./settings.ts";

const HOST = "127.0.0.1";
const LONGEST_REQUEST_MS = 3_600_000;

async function freePort(): Promise<number> {
  const server = createServer().listen(0, HOST);
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

async function untilHealthy(server: ChildProcess, url: string): Promise<void> {
  for (let tries = 0; tries < 600 && server.exitCode === null; tries++) {
    if ((await fetch(`${url}/health`).catch(() => undefined))?.ok) return;
    await setTimeout(200);
  }
  throw new Error(`llama-server did not start: ${server.spawnargs.join(" ")}`);
}

/** Not streamed, so that the server spends nothing on events; and not by fetch, which waits five minutes at most. */
async function complete(url: string, { promptIds, outputTokens }: IdsRequest): Promise<void> {
  const body = { prompt: [...promptIds], n_predict: outputTokens, ignore_eos: true, cache_prompt: false };
  const signal = AbortSignal.timeout(LONGEST_REQUEST_MS);
  const sent = request(`${url}/completion`, { method: "POST", agent: false, signal });
  const [response] = await once(sent.end(JSON.stringify({ ...body, samplers: ["top_k"], top_k: 1 })), "response");
  const reply = (await json(response)) as { tokens_predicted?: number; error?: { message: string } };
  if (reply.tokens_predicted !== outputTokens) {
    throw new Error(
      `llama-server gave ${reply.tokens_predicted} of ${outputTokens} tokens. ${reply.error?.message ?? ""}`,
    );
  }
}

/** Output tokens a second, with all of the requests sent at once. */
export async function measureServer(peer: LlamaCpp, setting: Setting, { threads, requests }: Setup): Promise<number> {
  const { format, flashAttention, unified, slots = requests.length } = setting;
  // Just enough context, since a unified cache gets slower as it gets larger.
  const lengths = requests.map((each) => each.promptIds.length + each.outputTokens + 1).sort((a, b) => b - a);
  const context = unified
    ? lengths.slice(0, slots).reduce((sum, length) => sum + length)
    : slots * Math.max(...lengths);
  const port = await freePort();
  const flags = [
    ...["-m", peer.gguf(format), "-t", threads, "-fa", flashAttention, unified ? "-kvu" : "-no-kvu"],
    ...["-np", slots, "-c", context, "--cache-ram", 0, "--host", HOST, "--port", port],
    ...["--threads-http", requests.length + 2, "--no-webui"],
  ];
  const server = spawn(peer.program("llama-server"), flags.map(String), { stdio: "ignore" });
  const exited = once(server, "exit");
  try {
    const url = `http://${HOST}:${port}`;
    await untilHealthy(server, url);
    await complete(url, { promptIds: new Int32Array(16), outputTokens: 4 });
    const began = performance.now();
    await Promise.all(requests.map((each) => complete(url, each)));
    return (1000 * requests.reduce((sum, each) => sum + each.outputTokens, 0)) / (performance.now() - began);
  } finally {
    server.kill("SIGKILL");
    await exited;
  }
}
