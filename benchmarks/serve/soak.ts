// `npm run soak`: a long run of requests on a tiny model. It fails if one is lost, or if the server's memory grows.
import { once } from "node:events";
import { Command } from "commander";
import { median } from "simple-statistics";
import { integer } from "../../src/cli/flags/values.ts";
import { messageOf } from "../../src/errors.ts";
import { uniformAt } from "../../src/random.ts";
import { tinyModel } from "../../test/support/tiny-model.ts";
import { note } from "../cases.ts";
import { type CompletionRequest, spawnServer } from "./server-process.ts";

const RESIDENT_SAMPLES = 100;
/** Over the last three quarters of a full run, 3 MB is 20 bytes a request. */
const LIVE_GROWTH_MB = 3;
/** Resident memory varies by several percent without a leak, so this bound only catches leaks in native code. */
const RESIDENT_GROWTH = 0.2;
/** The requests in a full run. Node's heaps reach their steady size within the first quarter. */
const FULL_RUN = 200_000;
const LEAVING_SHARE = 0.02;

const { requests, concurrency } = new Command("npm run soak --")
  .option("-n, --requests <n>", "requests to complete; 2% more disconnect early", integer(RESIDENT_SAMPLES), FULL_RUN)
  .option("-c, --concurrency <n>", "clients", integer(1), 1000)
  .parse()
  .opts<{ requests: number; concurrency: number }>();

function fail(problem: string): never {
  console.error(problem);
  process.exit(1);
}

function makeRequest(index: number): CompletionRequest {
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

const NODE_OPTIONS = `${process.env.NODE_OPTIONS ?? ""} --import ${new URL("live-memory.mjs", import.meta.url)}`;
const server = await spawnServer(tinyModel("llama3"), ["--backend", "cpu", "--threads", 1], { NODE_OPTIONS });
let [sent, answered, left] = [0, 0, 0];

async function client(until: number, residentMb: number[]): Promise<void> {
  while (sent < until) {
    const index = sent++;
    try {
      if (uniformAt(index, 5) < LEAVING_SHARE) {
        await server.disconnectEarly({ ...makeRequest(requests + index), outputTokens: 200 });
        left++;
      }
      await server.complete(makeRequest(index));
      if (++answered % Math.floor(requests / RESIDENT_SAMPLES) !== 0) continue;
      residentMb.push((await server.metric("process_resident_memory_bytes")) / 1e6);
    } catch (error) {
      fail(`Request ${index}: ${messageOf(error)}`);
    }
  }
}

async function checkIdle(): Promise<void> {
  // This long request gives the server time to notice the last disconnects.
  await server.complete({ ...makeRequest(0), outputTokens: 400 });
  for (const gauge of ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]) {
    const value = await server.metric(gauge);
    if (value !== 0) fail(`${gauge} ended at ${value}.`);
  }
}

/** Ends with the server idle, so that open requests do not count as live memory. */
async function runQuarter(quarter: number) {
  const samples: number[] = [];
  await Promise.all(Array.from({ length: concurrency }, () => client((requests * quarter) / 4, samples)));
  await checkIdle();
  server.child.kill("SIGUSR2");
  const [printed] = await once(server.child.stdout, "data");
  const [liveMb, residentMb] = [Number(printed) / 1e6, median(samples)];
  note(`${answered} answered: ${liveMb.toFixed(1)} MB live, and a median of ${residentMb.toFixed(0)} MB resident`);
  return { liveMb, residentMb };
}

const began = performance.now();
const [first, second, , last] = [await runQuarter(1), await runQuarter(2), await runQuarter(3), await runQuarter(4)];
const seconds = (performance.now() - began) / 1000;
console.log(`${answered} of ${requests} requests answered whole in ${seconds.toFixed(0)} s; ${left} more hung up.`);
const status = await server.stop();
if (status !== 0) fail(`The server exited with status ${status}.`);

const grownMb = last.liveMb - first.liveMb;
console.log(`Live memory changed by ${grownMb.toFixed(1)} MB after the first quarter.`);
if (!(grownMb <= LIVE_GROWTH_MB)) fail(`Live memory grew by more than ${LIVE_GROWTH_MB} MB.`);
if (requests < FULL_RUN) console.log(`Resident memory is judged only from ${FULL_RUN} requests up.`);
else if (!(last.residentMb <= second.residentMb * (1 + RESIDENT_GROWTH))) {
  fail(`Resident memory grew by more than ${100 * RESIDENT_GROWTH}% after the second quarter.`);
}
