// The stages that run the engine, each in a process of its own: `engine-stage.js FOLDER TASK [CHECKPOINT]`.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { median, sum } from "simple-statistics";
import type { Engine } from "../engine/engine.ts";
import { prepareEngine } from "../engine/loader.ts";
import { findCuda } from "../engine/native/cuda/find.ts";
import { startUpCheck } from "../engine/native/cuda/start-up-check.ts";
import type { EngineInfo, GenerationSettings, PipelineOptions, Result } from "../engine/types.ts";
import { seededRandom } from "../random.ts";
import type { Job } from "./job.ts";
import type { Lengths } from "./lengths.ts";
import type { Figures } from "./runner.ts";

const [folder = "", task = "", checkpoint = ""] = process.argv.slice(2);
const job: Job = JSON.parse(readFileSync(join(folder, "job.json"), "utf8"));

/** The head has as many. */
const EMBEDDING_WEIGHTS = job.model.vocab_size * job.model.hidden_size;

const report = (figures: Figures) => console.log(JSON.stringify(figures));

type Request = GenerationSettings & { tokenIds: number[]; maxTokens: number };

function requestsOf(lengths: Lengths[], vocabSize: number): Request[] {
  const random = seededRandom(1);
  return lengths.map(({ prompt, output }) => ({
    tokenIds: Array.from({ length: prompt }, () => Math.floor(random() * vocabSize)),
    maxTokens: output,
    ignoreEos: true,
  }));
}

async function withEngine<T>(model: string, options: PipelineOptions, use: (engine: Engine) => Promise<T>): Promise<T> {
  const prepared = await prepareEngine(model, { backend: "cuda", ...options });
  try {
    return await use(await prepared.start());
  } finally {
    await prepared.close();
  }
}

/** From an empty cache, and in full. */
async function generate(engine: Engine, requests: Request[]): Promise<{ results: Result[]; seconds: number }> {
  await engine.reset();
  const began = performance.now();
  const results = await engine.generate(requests);
  const seconds = (performance.now() - began) / 1000;
  const short = results.find(({ index, outputTokens }) => outputTokens !== requests[index]?.maxTokens);
  if (short) throw new Error(`Request ${short.index} ended early: ${short.error ?? short.finishReason}`);
  return { results, seconds };
}

async function buildLibrary(): Promise<void> {
  const cuda = await findCuda();
  await cuda.build();
  await startUpCheck(cuda.library, job.model.head_dim);
}

/** Requests that fork, share a prompt, or bring embeddings. None has a control that changes a beam's log-probabilities. */
function controlledRequests({ vocabSize, hiddenSize }: EngineInfo): Request[] {
  const [base] = requestsOf([{ prompt: 37, output: 6 }], vocabSize) as [Request];
  const random = seededRandom(2);
  const table = [0, 1].map(() => Array.from({ length: hiddenSize }, () => (random() - 0.5) / 8));
  return [
    { ...base, beamWidth: 3, n: 3, topK: 20 },
    { ...base, n: 2, temperature: 1, topK: 20, seed: 0 },
    { ...base, tokenIds: base.tokenIds.with(3, vocabSize).with(35, vocabSize + 1), promptEmbeddingTable: table },
  ];
}

/** Leaves both loops' tokens and log-probabilities for transformers to judge. */
async function generateWithBothLoops(): Promise<void> {
  const { requests: lengths, stepTokens } = job.logits;
  const options = {
    numTokensPerIter: stepTokens,
    maxBatchSize: lengths.length,
    cacheBlocks: 256,
    sessionLen: 4096,
    ...job.logits.variants[checkpoint]?.options,
  };
  const run = (eager: boolean) =>
    withEngine(join(folder, checkpoint), { ...options, eager }, async (engine) => {
      const plain = requestsOf(lengths, engine.info.vocabSize).map((request, seed) => ({
        ...request,
        ...(seed % 2 === 1 && { temperature: 1, topK: 20, topP: 0.9, seed }),
      }));
      // The judge reads a sequence in one pass, which a dynamic rope rotates as it does a prompt.
      const chosen: Request[] =
        checkpoint === "dynamic"
          ? plain.map((request) => ({ ...request, maxTokens: 1 }))
          : [...plain, ...controlledRequests(engine.info)];
      const requests = chosen.map((request) => ({ ...request, logprobs: 20 }));
      const { results } = await generate(engine, requests);
      return results.flatMap((result) => {
        const { tokenIds: prompt, topK = 1, promptEmbeddingTable: table } = requests[result.index] as Request;
        return (result.choices ?? [result]).map(({ logprobs: steps }) => ({ prompt, topK, table, steps }));
      });
    });
  const loops = { plain: await run(true), overlapped: await run(false) };
  writeFileSync(join(folder, `${checkpoint}.generated.json`), JSON.stringify(loops));
}

function withDummyModel(options: PipelineOptions, use: (engine: Engine) => Promise<void>): Promise<void> {
  const config = join(folder, `${task}.config.json`);
  writeFileSync(config, JSON.stringify(job.model));
  return withEngine(config, { dummyWeights: true, ...options }, use);
}

/** Three decode rates at batch 1, after one to warm up. */
async function singleRates(engine: Engine): Promise<number[]> {
  const requests = requestsOf([job.single], job.model.vocab_size);
  const rate = async () => {
    const times = (await generate(engine, requests)).results.flatMap(({ tokenTimesMs }) => tokenTimesMs);
    return (1000 * (times.length - 1)) / (Math.max(...times) - Math.min(...times));
  };
  await rate();
  return [await rate(), await rate(), await rate()];
}

function measureSingle(): Promise<void> {
  const { single } = job;
  return withDummyModel({ maxBatchSize: 1 }, async (engine) => {
    const rates = await singleRates(engine);
    const tokensPerS = median(rates);
    const { weightBytes, blockBytes, blockSize } = engine.info;
    // A step reads one row of the embedding, and all else.
    const embeddingBytes = 2 * EMBEDDING_WEIGHTS;
    const cacheBytes = (blockBytes / blockSize) * (single.prompt + single.output / 2);
    report({ tokensPerS, bytesPerS: tokensPerS * (weightBytes - embeddingBytes + cacheBytes) });
    report({ spread: (Math.max(...rates) - Math.min(...rates)) / tokensPerS });
  });
}

/** Dummy weights are not an AWQ checkpoint's, so this times the 4-bit kernels, and the kernel tests check them. */
function measurePacked(): Promise<void> {
  return withDummyModel({ maxBatchSize: 1, modelFormat: "awq", quantPolicy: 4 }, async (engine) => {
    report({ tokensPerS: median(await singleRates(engine)) });
  });
}

function measureOffline(): Promise<void> {
  const requests = requestsOf(job.offline, job.model.vocab_size);
  return withDummyModel({ maxBatchSize: requests.length }, async (engine) => {
    const time = async (timed: Request[]) => {
      const { seconds } = await generate(engine, timed);
      const stats = await engine.stats();
      return { ...stats, seconds, outputTokensPerS: stats.outputTokens / seconds };
    };
    await time(requests.map((request) => ({ ...request, maxTokens: 2 })));
    const { outputTokensPerS, outputTokens, seconds, deviceMs, schedulingMs, steps, preemptions } =
      await time(requests);
    const busyShare = deviceMs / 1000 / seconds;
    report({ outputTokensPerS, busyShare, outputTokens, seconds, steps, schedulingMs, preemptions });
    // Each token but an answer's last passes through the layers, and each sample through the head.
    const layerWeights = engine.info.weightBytes / 2 - 2 * EMBEDDING_WEIGHTS;
    const rows = sum(job.offline.map(({ prompt, output }) => prompt + output - 1));
    report({ productFlops: (2 * (layerWeights * rows + EMBEDDING_WEIGHTS * outputTokens)) / seconds });
    report({ comparedTokensPerS: (await time(requests.slice(0, job.comparedRequests))).outputTokensPerS });
  });
}

const TASKS = {
  library: buildLibrary,
  generate: generateWithBothLoops,
  single: measureSingle,
  packed: measurePacked,
  offline: measureOffline,
};

export type EngineTask = keyof typeof TASKS;

await TASKS[task as EngineTask]();
