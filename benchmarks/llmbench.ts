import { mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { Pipeline } from "../src/index.ts";
import { packagePath } from "../src/paths.ts";
import { seededRandom } from "../src/random.ts";
import type { Case, Setup } from "./cases.ts";
import { run } from "./run.ts";

const random = seededRandom(0);

/** Tokens a second through the public API, with its default settings. */
export async function measureCase(pipe: Pipeline, { phase, batch, input, output }: Case): Promise<number> {
  // Fresh ids each time, so that nothing comes from the prefix cache.
  const prompts = Array.from({ length: batch }, () => ({
    tokenIds: Array.from({ length: input }, () => Math.floor(random() * 1000)),
  }));
  const began = performance.now();
  const results = await pipe.generate(prompts, { maxTokens: output, ignoreEos: true });
  const seconds = (performance.now() - began) / 1000;
  const short = results.find((result) => result.outputTokens !== output || result.cachedTokens > 0);
  if (short) throw new Error(`A request did other work than was asked: ${short.error ?? short.finishReason}`);
  if (phase === "prefill") return (batch * input) / seconds;

  // Decoding alone: from when every prompt is in until the first request ends.
  const from = Math.max(...results.map(({ tokenTimesMs }) => Math.min(...tokenTimesMs)));
  const until = Math.min(...results.map(({ tokenTimesMs }) => Math.max(...tokenTimesMs)));
  const tokens = results.flatMap(({ tokenTimesMs }) => tokenTimesMs).filter((time) => time > from && time <= until);
  return (1000 * tokens.length) / (until - from);
}

export interface ThroughputResult {
  outputTokensPerS: number;
  tokens: { input: number; output: number };
  peakMemoryBytes: number;
  engine: { info: { weightBytes: number; blockBytes: number }; stats: { peakUsedBlocks: number } };
}

/** The main job, as a user runs it. */
export function measureThroughput(
  { model, threads, dataset, requests }: Setup,
  engineFlags: string[] = [],
): ThroughputResult {
  const folder = packagePath("build", "bench");
  mkdirSync(folder, { recursive: true });
  const [json, csv] = [join(folder, "throughput.json"), join(folder, "throughput.csv")];
  const flags = ["-n", requests.length, "--backend", "cpu", "--threads", threads, "--json", json, "--csv", csv];
  run(process.execPath, [packagePath("bin/llmbench.js"), "throughput", dataset, model, ...flags, ...engineFlags]);
  return JSON.parse(readFileSync(json, "utf8"));
}
