// `npm run bench:perplexity`: what rounding the weights or the cache costs a model, on a ShareGPT file's text.
import { readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { Command } from "commander";
import { mean, sampleStandardDeviation } from "simple-statistics";
import { integer } from "../src/cli/flags/values.ts";
import { layOutModel } from "../src/engine/models/layout.ts";
import { openModel } from "../src/engine/models/open.ts";
import { ensureLibrary } from "../src/engine/native/build.ts";
import { createNativeExecutor } from "../src/engine/native/executor.ts";
import { openTokenizer } from "../src/engine/text/tokenizer.ts";
import type { PipelineOptions } from "../src/index.ts";
import { packagePath } from "../src/paths.ts";
import { GREEDY } from "../test/support/steps.ts";

const BLOCK_SIZE = 32;
const STEP_TOKENS = 256;
const VARIANTS: [string, PipelineOptions][] = [
  ["--quantize int8", { quantize: "int8" }],
  ["--quant-policy 8", { quantPolicy: 8 }],
  ["--quant-policy 4", { quantPolicy: 4 }],
];

const flags = new Command("npm run bench:perplexity --")
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--dataset <file>", "a ShareGPT file", packagePath("datasets/sample.json"))
  .option("--windows <n>", "of text, each scored from an empty cache", integer(2), 8)
  .option("--length <n>", "tokens in a window", integer(2), 1024)
  .parse()
  .opts<{ model: string; dataset: string; windows: number; length: number }>();

const model = await openModel(flags.model);
const [checkpoint, library] = await Promise.all([model.fetchCheckpoint(), ensureLibrary()]);

async function readWindows(): Promise<Int32Array[]> {
  const records: { conversations: { value: string }[] }[] = JSON.parse(readFileSync(flags.dataset, "utf8"));
  const text = records.flatMap(({ conversations }) => conversations.map(({ value }) => value)).join("\n\n");
  const tokenizer = await openTokenizer(model.tokenizerFolder as string);
  const tokens = await tokenizer
    .encode(text.slice(0, 8 * flags.windows * flags.length))
    .finally(() => tokenizer.close());
  const count = Math.min(flags.windows, Math.floor(tokens.length / flags.length));
  return Array.from({ length: count }, (_, index) => tokens.slice(index * flags.length, (index + 1) * flags.length));
}

/** Each window's mean loss. A bias forces the true next token, whose log-probability is reported without it. */
function measureLosses(windows: Int32Array[], options: PipelineOptions): number[] {
  const layout = layOutModel(checkpoint, options);
  const length = Math.ceil(flags.length / BLOCK_SIZE);
  const blockTables = layout.cacheGroups.map((_, group) =>
    Array.from({ length }, (_, block) => group * length + block),
  );
  const pool = { blockSize: BLOCK_SIZE, blockCount: blockTables.flat().length, threads: availableParallelism() };
  const executor = createNativeExecutor({ library, layout, dynamicRope: model.dynamicRope, ...pool });
  const lossOf = (tokens: Int32Array) => {
    const chunks = Array.from(tokens.subarray(1), (next, start) => {
      const logitBias = { tokenIds: Int32Array.of(next), values: Float32Array.of(1e4) };
      const sample = { params: { ...GREEDY, logprobs: 0, logitBias }, uniform: 0, banned: [] };
      return { tokens, start, length: 1, blockTables, promptLength: tokens.length, sample };
    });
    const logprobs: number[] = [];
    for (let first = 0; first < chunks.length; first += STEP_TOKENS) {
      executor.submit({ chunks: chunks.slice(first, first + STEP_TOKENS) });
      for (const result of executor.collect())
        logprobs.push(result.kind === "token" && result.logprobs ? result.logprobs.chosen : Number.NaN);
    }
    return -mean(logprobs);
  };
  try {
    return windows.map(lossOf);
  } finally {
    executor.close();
  }
}

const windows = await readWindows();
const plain = measureLosses(windows, {});
console.log(`${flags.model}, over ${windows.length} windows of ${flags.length} tokens.\n`);
console.log("| Setting | Perplexity | Cost | Standard error |\n| --- | --- | --- | --- |");
console.log(`| As published | ${Math.exp(mean(plain)).toFixed(3)} | | |`);
for (const [name, options] of VARIANTS) {
  const own = measureLosses(windows, options);
  const costs = own.map((loss, index) => loss - (plain[index] as number));
  const percents = [mean(costs), sampleStandardDeviation(costs) / Math.sqrt(costs.length)].map(
    (nats) => `${(100 * Math.expm1(nats)).toFixed(2)}%`,
  );
  console.log(`| ${[name, Math.exp(mean(own)).toFixed(3), ...percents].join(" | ")} |`);
}
