// `npm run bench:streams`: the HTTP thread's ceiling, and its fairness. Keep-alive clients stream chats from a model so
// small that HTTP is the bottleneck, while a probe polls /health. At the end the server gets SIGTERM under full load.
import { setTimeout as sleep } from "node:timers/promises";
import { Command } from "commander";
import { max, median } from "simple-statistics";
import { Client } from "undici";
import { integer } from "../../src/cli/flags/values.ts";
import { messageOf } from "../../src/errors.ts";
import { spawnFastServer } from "./server-process.ts";

/** Throughput leaves out the start, when the JIT is cold. Latencies include it. */
const WARM_UP_S = 4;
const PROBE_INTERVAL_MS = 100;
const DONE = "data: [DONE]\n\n";

const { concurrency, tokens, seconds, keepAlive } = new Command("npm run bench:streams --")
  .option("-c, --concurrency <n>", "clients, which all connect at once", integer(1), 1000)
  .option("--tokens <n>", "output tokens of each chat", integer(1), 256)
  .option("--seconds <n>", "of load between the warm-up and SIGTERM", integer(1), 20)
  .option("--no-keep-alive", "open a connection for each request")
  .parse()
  .opts<{ concurrency: number; tokens: number; seconds: number; keepAlive: boolean }>();

const server = await spawnFastServer();
const messages = [{ role: "user", content: "Hello" }];
const body = JSON.stringify({
  messages,
  stream: true,
  temperature: 0,
  max_tokens: tokens,
  ignore_eos: true,
  stream_options: { include_usage: true },
});

/** Gives the status, once the whole response has arrived. It parses nothing else, to leave the cores to the server. */
function chat(client: Client): Promise<number> {
  return new Promise((resolve, reject) => {
    let status = 0;
    let lastChunks: Buffer[] = [];
    client.dispatch(
      { path: "/v1/chat/completions", method: "POST", body, reset: !keepAlive },
      {
        onRequestStart() {},
        onResponseStart(_, statusCode) {
          status = statusCode;
        },
        onResponseData(_, chunk) {
          lastChunks = [...lastChunks.slice(-1), chunk];
        },
        onResponseEnd() {
          const end = Buffer.concat(lastChunks).toString("latin1");
          const complete = end.includes(`"completion_tokens":${tokens},`) && end.endsWith(DONE);
          if (status === 503 || complete) resolve(status);
          else reject(new Error(`an incomplete response with status ${status}`));
        },
        onResponseError: (_, error) => reject(error),
      },
    );
  });
}

const latenciesMs: number[] = [];
const probesMs: number[] = [];
const lost = new Map<string, number>();
let unavailable = 0;
let draining = false;

/** Sends one request after another, until the server no longer listens. */
async function runClient(): Promise<void> {
  const client = new Client(server.url);
  for (let listening = true; listening; ) {
    const sentMs = performance.now();
    try {
      if ((await chat(client)) === 503) unavailable++;
      else latenciesMs.push(performance.now() - sentMs);
    } catch (error) {
      // A refused connection has sent nothing, so it has lost nothing.
      listening = (error as NodeJS.ErrnoException).code !== "ECONNREFUSED";
      if (listening) lost.set(messageOf(error), (lost.get(messageOf(error)) ?? 0) + 1);
    }
  }
  await client.destroy();
}

/** Like the kubelet, this opens a connection for each probe. */
async function runProbe(): Promise<void> {
  while (!draining) {
    const client = new Client(server.url);
    const sentMs = performance.now();
    await client.request({ path: "/health", method: "GET" }).then(
      ({ body }) => body.dump(),
      () => {},
    );
    probesMs.push(performance.now() - sentMs);
    await Promise.all([client.destroy(), sleep(PROBE_INTERVAL_MS)]);
  }
}

const running = Promise.all([...Array.from({ length: concurrency }, runClient), runProbe()]);
await sleep(1000 * WARM_UP_S);
const [beganMs, completedBefore] = [performance.now(), latenciesMs.length];
await sleep(1000 * seconds);
const tokensPerSecond = (1000 * (latenciesMs.length - completedBefore) * tokens) / (performance.now() - beganMs);
draining = true;
const status = await server.stop();
await running;

const [medianMs, worstMs] = [median(latenciesMs), max(latenciesMs)];
console.log(`${concurrency} clients, ${tokens} tokens a chat, ${seconds} s
Output: ${tokensPerSecond.toFixed(0)} tokens/s in completed responses
Latency: median ${medianMs.toFixed(0)} ms, worst ${worstMs.toFixed(0)} ms (${(worstMs / medianMs).toFixed(1)} times the median)
/health: median ${median(probesMs).toFixed(0)} ms, worst ${max(probesMs).toFixed(0)} ms, of ${probesMs.length} probes
Requests: ${latenciesMs.length} completed, ${unavailable} got a 503 during the drain; the server exited with ${status}
Lost: ${[...lost].map(([cause, count]) => `${count} (${cause})`).join(", ") || "none"}`);
if (lost.size > 0 || status !== 0) process.exitCode = 1;
