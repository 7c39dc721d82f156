// `npm run soak`: a long run of requests on a tiny model. It fails if one is lost, or if the server's memory grows.
import { Command } from "commander";
import { median } from "simple-statistics";
import { integer } from "../../src/cli/flags/values.ts";
import { messageOf } from "../../src/errors.ts";
import { uniformAt } from "../../src/random.ts";
import { tinyModel } from "../../test/support/tiny-model.ts";
import { note } from "../cases.ts";
import { type Ask, served } from "./served.ts";

const MEMORY_SAMPLES = 100;
/** Node's heaps take this many requests to reach their size. */
const WARM_UP_REQUESTS = 50_000;
const ALLOWED_GROWTH = 0.05;
const LEAVING_SHARE = 0.02;

const { requests, concurrency } = new Command("npm run soak --")
  .option("-n, --requests <n>", "to see through; 2% more hang up", integer(MEMORY_SAMPLES), 200_000)
  .option("-c, --concurrency <n>", "clients", integer(1), 1000)
  .parse()
  .opts<{ requests: number; concurrency: number }>();

function fail(problem: string): never {
  console.error(problem);
  process.exit(1);
}

function askAt(index: number): Ask {
  const below = (limit: number, draw: number) => Math.floor(uniformAt(index, draw) * limit);
  const content = `${index}: 你是谁? ${"and why ".repeat(below(6, 0))}`;
  const extras = [{}, { logit_bias: { 7: 1 }, presence_penalty: 1 }, { stop: "never said" }][below(3, 1)];
  const chat = below(2, 2) === 0;
  return {
    route: chat ? "/v1/chat/completions" : "/v1/completions",
    fields: { ...(chat ? { messages: [{ role: "user", content }] } : { prompt: content }), ...extras },
    outputTokens: 1 + below(16, 3),
    stream: below(2, 4) === 0,
  };
}

const server = await served(tinyModel("llama3"), ["--backend", "cpu", "--threads", 1]);
const megabytes: number[] = [];
let [sent, answered, left] = [0, 0, 0];

async function sampleMemory(): Promise<void> {
  const now = (await server.metric("process_resident_memory_bytes")) / 1e6;
  if (megabytes.push(now) % 10 === 0) note(`${answered} answered, ${now.toFixed(0)} MB`);
}

async function client(): Promise<void> {
  while (sent < requests) {
    const index = sent++;
    try {
      if (uniformAt(index, 5) < LEAVING_SHARE) {
        await server.leave({ ...askAt(requests + index), outputTokens: 200 });
        left++;
      }
      await server.ask(askAt(index));
      if (++answered % Math.floor(requests / MEMORY_SAMPLES) === 0) await sampleMemory();
    } catch (error) {
      fail(`Request ${index}: ${messageOf(error)}`);
    }
  }
}

const began = performance.now();
await Promise.all(Array.from({ length: concurrency }, client));
const seconds = (performance.now() - began) / 1000;
console.log(`${answered} of ${requests} requests answered whole in ${seconds.toFixed(0)} s; ${left} more hung up.`);

// The last hang-ups are heard before this ends.
await server.ask({ ...askAt(0), outputTokens: 400 });
for (const gauge of ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]) {
  const value = await server.metric(gauge);
  if (value !== 0) fail(`${gauge} ended at ${value}.`);
}
const status = await server.stop();
if (status !== 0) fail(`The server exited with status ${status}.`);

if (answered >= 4 * WARM_UP_REQUESTS) {
  const quarter = (index: number) =>
    median(megabytes.slice((index * MEMORY_SAMPLES) / 4, ((index + 1) * MEMORY_SAMPLES) / 4));
  const [warm, last] = [quarter(1), quarter(3)];
  console.log(`Median memory: ${warm.toFixed(0)} MB in the second quarter, and ${last.toFixed(0)} MB in the last.`);
  if (!(last <= warm * (1 + ALLOWED_GROWTH))) fail(`Memory grew by more than ${100 * ALLOWED_GROWTH}%.`);
} else {
  console.log(`Memory is judged only from ${4 * WARM_UP_REQUESTS} requests up.`);
}
