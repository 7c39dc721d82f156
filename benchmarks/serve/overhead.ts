// `npm run bench:serve`: the server's overhead. Runs the same conversations in-process and over HTTP, then measures an
// idle server.
import { availableParallelism } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { Command } from "commander";
import { mean, sum } from "simple-statistics";
import { openDataset } from "../../src/bench/datasets/dataset.ts";
import { buildWorkload } from "../../src/bench/workload/workload.ts";
import { integer } from "../../src/cli/flags/values.ts";
import { prepareEngine } from "../../src/engine/loader.ts";
import { decodeTokens } from "../../src/engine/text/detokenizer.ts";
import { packagePath } from "../../src/paths.ts";
import { note } from "../cases.ts";
import { spawnServer } from "./server-process.ts";

/** Node collects its garbage a few times after work stops. */
const SETTLING_S = 30;
const IDLE_S = 20;

interface Conversation {
  text: string;
  tokenIds: number[];
  outputTokens: number;
}

const { model, dataset, numPrompts, threads, rounds, idle } = new Command("npm run bench:serve --")
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--dataset <file>", "a ShareGPT file", packagePath("datasets/sample.json"))
  .option("-n, --num-prompts <n>", "conversations to sample, all sent at once", integer(1), 32)
  .option("--threads <n>", "for both engines", integer(1), availableParallelism())
  .option("--rounds <n>", "of each mode", integer(1), 4)
  .option("--no-idle", "leave the idle server out")
  .parse()
  .opts<{ model: string; dataset: string; numPrompts: number; threads: number; rounds: number; idle: boolean }>();

// Without a prefix cache, a later round does the same work as the first.
const prepared = await prepareEngine(model, { backend: "cpu", threads, prefixCacheTokens: 0 });
const pipe = await prepared.start();
const server = await spawnServer(model, ["--backend", "cpu", "--threads", threads, "--prefix-cache-tokens", 0]);

async function sampleConversations(): Promise<Conversation[]> {
  const tokenizer = await prepared.tokenizer;
  if (!tokenizer) throw new Error(`${model} has no tokenizer.`);
  const workload = await buildWorkload(await openDataset(dataset), { ...prepared, tokenizer, count: numPrompts });
  return Promise.all(
    Array.from({ length: workload.count }, async (_, index) => {
      const { prompt, outputTokens } = workload.requestAt(index);
      const text = decodeTokens(tokenizer, prompt as Int32Array);
      return { text, tokenIds: [...(await tokenizer.encode(text, { addSpecialTokens: false }))], outputTokens };
    }),
  );
}

/** Each mode gives its prompts' token counts. Only the server has to tokenize. */
const MODES = {
  async inProcess(conversations: Conversation[]) {
    const prompts = conversations.map(({ tokenIds, outputTokens }) => ({ tokenIds, maxTokens: outputTokens }));
    const results = await pipe.generate(prompts, { ignoreEos: true });
    const short = results.find(({ outputTokens, index }) => outputTokens !== prompts[index]?.maxTokens);
    if (short) throw new Error(`An answer ended early: ${short.error ?? short.finishReason}`);
    return results.map(({ promptTokens }) => promptTokens);
  },
  overHttp(conversations: Conversation[]) {
    return Promise.all(
      conversations.map(({ text, outputTokens }) => {
        const fields = { prompt: text, temperature: 0, add_special_tokens: false };
        return server.complete({ route: "/v1/completions", fields, outputTokens, stream: true });
      }),
    );
  },
};

const conversations = await sampleConversations();
const input = sum(conversations.map(({ tokenIds }) => tokenIds.length));
const output = sum(conversations.map(({ outputTokens }) => outputTokens));
const warmUp = conversations.slice(0, 4).map((conversation) => ({ ...conversation, outputTokens: 8 }));
for (const run of Object.values(MODES)) await run(warmUp);

const speeds = { inProcess: [] as number[], overHttp: [] as number[] };
for (let round = 0; round < rounds; round++) {
  // The order alternates, so that a drift in the machine's speed favours neither.
  for (const mode of round % 2 ? (["overHttp", "inProcess"] as const) : (["inProcess", "overHttp"] as const)) {
    const began = performance.now();
    const ran = sum(await MODES[mode](conversations));
    speeds[mode].push((1000 * output) / (performance.now() - began));
    if (ran !== input) throw new Error(`${mode} ran ${ran} prompt tokens, not ${input}.`);
    note(`${mode}: ${speeds[mode].at(-1)?.toFixed(1)}`);
  }
}

const summary = (each: number[]) => `${mean(each).toFixed(0)} (${each.map((speed) => speed.toFixed(0)).join(", ")})`;
console.log(`${conversations.length} conversations, of ${input} prompt and ${output} output tokens, on ${threads} threads
In-process: ${summary(speeds.inProcess)} output tokens a second
Over HTTP: ${summary(speeds.overHttp)}, or ${((100 * mean(speeds.overHttp)) / mean(speeds.inProcess)).toFixed(1)}%`);

if (idle) {
  await sleep(1000 * SETTLING_S);
  const before = await server.metric("process_cpu_seconds_total");
  await sleep(1000 * IDLE_S);
  const ms = 1000 * ((await server.metric("process_cpu_seconds_total")) - before);
  console.log(`Idle for ${IDLE_S} s: ${ms.toFixed(0)} ms of processor time, one reading of /metrics included`);
}
await Promise.all([server.stop(), prepared.close()]);
