// What a JSON Schema costs: throughput at batch 32, a new schema's first token, and the gaps in a stream beside it.
import { writeFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { median } from "simple-statistics";
import type { Engine } from "../src/engine/engine.ts";
import { prepareEngine } from "../src/engine/loader.ts";
import type { PipelineOptions, Prompt, ResponseFormat } from "../src/index.ts";
import { outputPath } from "./output.ts";

const { values } = parseArgs({ options: { tokenizer: { type: "string", default: "Qwen/Qwen3-0.6B" } } });
const [BATCH, OUTPUT_TOKENS, ROUNDS, NEW_SCHEMAS] = [32, 64, 11, 30];

/** SmolLM2-135M's shape, with Qwen's vocabulary. */
const LARGE_VOCABULARY = {
  ...{ model_type: "llama", hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30, vocab_size: 151_936 },
  ...{ num_attention_heads: 9, num_key_value_heads: 3, max_position_embeddings: 8192, tie_word_embeddings: true },
  torch_dtype: "bfloat16",
};

const string = { type: "string" };
const object = (properties: object) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});

let schemaCount = 0;

/** Each is new to the engine. It is a long list, so that every output runs to its token limit. */
function createFormat(): ResponseFormat {
  const person = object({
    [`name_${schemaCount++}`]: string,
    age: { type: "integer" },
    email: string,
    role: { enum: ["admin", "user", "guest"] },
    active: { type: "boolean" },
    score: { type: "number" },
    address: object({ street: string, city: string, zip: { anyOf: [string, { type: "null" }] } }),
    tags: { type: "array", items: string },
  });
  return { type: "json_schema", json_schema: { schema: { type: "array", items: person, minItems: 3 } } };
}

async function timeFirstToken(engine: Engine, responseFormat?: ResponseFormat): Promise<number> {
  const began = performance.now();
  const [result] = await engine.generate("People:", { responseFormat, maxTokens: 1 });
  if (result?.error) throw new Error(result.error);
  return performance.now() - began;
}

/** Decode tokens a second, and the engine thread's own milliseconds for a step. */
async function measureBatch(engine: Engine, quoteBias: number, responseFormat?: ResponseFormat) {
  const prompts = Array.from({ length: BATCH }, (_, seed): Prompt => ({ text: "A JSON list of people:", seed }));
  const settings = { responseFormat, temperature: 1, ignoreEos: true, biasWords: { '"': quoteBias } };
  const before = await engine.stats();
  const results = await engine.generate(prompts, { ...settings, maxTokens: OUTPUT_TOKENS });
  const after = await engine.stats();
  if (results.some(({ outputTokens }) => outputTokens < OUTPUT_TOKENS)) throw new Error("An output ended early.");
  const times = results.flatMap(({ tokenTimesMs }) => tokenTimesMs);
  return {
    rate: (1000 * BATCH * (OUTPUT_TOKENS - 1)) / (Math.max(...times) - Math.min(...times)),
    schedulingMs: (after.schedulingMs - before.schedulingMs) / (after.steps - before.steps),
  };
}

/** Sends requests one after another while a stream runs. Gives their median TTFT, and the stream's gaps. */
async function measureBesideStream(engine: Engine, nextFormat: () => ResponseFormat | undefined) {
  const stop = new AbortController();
  const streaming = engine.generate("Once", { ignoreEos: true, signal: stop.signal });
  const firstTokens: number[] = [];
  for (let sent = 0; sent < NEW_SCHEMAS; sent++) firstTokens.push(await timeFirstToken(engine, nextFormat()));
  stop.abort();
  const times = (await streaming)[0]?.tokenTimesMs ?? [];
  const gaps = times.slice(1).map((time, at) => time - (times[at] as number));
  return `TTFT ${median(firstTokens).toFixed(0)} ms; its gaps: median ${median(gaps).toFixed(0)} ms, longest ${Math.max(...gaps).toFixed(0)} ms`;
}

async function measure(model: string, options: PipelineOptions, quoteBias: number): Promise<void> {
  const prepared = await prepareEngine(model, options);
  const engine = await prepared.start();
  console.log(`A vocabulary of ${engine.info.vocabSize}, on ${engine.info.backend}`);
  await timeFirstToken(engine);
  const plainMs = await timeFirstToken(engine);
  // As `serve` does.
  const began = performance.now();
  await engine.warmUpGrammars();
  await engine.stats();
  console.log(`  Loading XGrammar takes ${(performance.now() - began).toFixed(0)} ms`);
  const format = createFormat();
  const firstMs = (await timeFirstToken(engine, format)) - plainMs;
  const added: number[] = [];
  for (let sent = 0; sent < NEW_SCHEMAS; sent++) added.push((await timeFirstToken(engine, createFormat())) - plainMs);
  console.log(
    `  A new schema adds a median of ${median(added).toFixed(0)} ms to its TTFT, and at most ` +
      `${Math.max(...added).toFixed(0)} ms. The engine's first adds ${firstMs.toFixed(0)} ms`,
  );
  console.log(`  Beside a stream, with no schema: ${await measureBesideStream(engine, () => undefined)}`);
  console.log(`  Beside a stream, with new schemas: ${await measureBesideStream(engine, createFormat)}`);

  const rounds = [];
  for (let round = 0; round < ROUNDS; round++) {
    rounds.push({ free: await measureBatch(engine, quoteBias), bound: await measureBatch(engine, quoteBias, format) });
  }
  for (const arm of ["free", "bound"] as const) {
    const rates = rounds.map((round) => round[arm].rate);
    console.log(
      `  Batch ${BATCH}, ${arm === "free" ? "no schema" : "one schema"}: ${median(rates).toFixed(0)} tokens/s ` +
        `(${rates.map(Math.round).join(", ")}), and ${median(rounds.map((round) => round[arm].schedulingMs)).toFixed(2)} ms ` +
        "a step outside the executor",
    );
  }
  const ratio = median(rounds.map(({ free, bound }) => bound.rate / free.rate));
  console.log(`  In the median round, the schema runs at ${(100 * ratio).toFixed(0)}% of the speed`);
  await prepared.close();
}

await measure("HuggingFaceTB/SmolLM2-135M-Instruct", {}, 0);

const config = outputPath("large-vocabulary.json");
writeFileSync(config, JSON.stringify(LARGE_VOCABULARY));
// Random weights would never close a string, and so would never reach the rest of the schema.
await measure(config, { dummyWeights: true, tokenizer: values.tokenizer }, 10);
