import { expect, test } from "vitest";
import type { SampledToken } from "../../../src/engine/executor.ts";
import { layOutModel } from "../../../src/engine/models/layout.ts";
import { openModel } from "../../../src/engine/models/open.ts";
import { ensureLibrary } from "../../../src/engine/native/build.ts";
import { createNativeExecutor } from "../../../src/engine/native/executor.ts";
import { Scheduler } from "../../../src/engine/scheduler/scheduler.ts";
import { toSamplingParams } from "../../../src/engine/settings.ts";
import { runOverlappedStep, runStep, type StepFunction } from "../../../src/engine/worker/step-loop.ts";
import type { GenerationSettings } from "../../../src/index.ts";
import { tinyModel } from "../../support/tiny-model.ts";
import { tinyPrompt } from "../tiny-engine.ts";

const SETTINGS: GenerationSettings[] = [
  {},
  { repetitionPenalty: 1.8 },
  { frequencyPenalty: 2, presencePenalty: 2 },
  { temperature: 1.5, topP: 0.95, repetitionPenalty: 1.2 },
  // These two would stop at once, but for their minimum.
  { logitBias: { 9: 100 }, minTokens: 20 },
  { logitBias: { 9: 100 }, minTokens: 33, temperature: 1 },
];
const WARM_UP_REQUESTS = 64;
const POOL = { blockSize: 16, blockCount: 14 };

const model = await openModel(tinyModel("llama3"));
const loading = { library: await ensureLibrary(), layout: layOutModel(await model.fetchCheckpoint()) };

function generate(loop: StepFunction) {
  const executor = createNativeExecutor({ ...loading, ...POOL, threads: 1 });
  const outputs = Array.from({ length: WARM_UP_REQUESTS + 3 * SETTINGS.length }, () => ({
    tokens: [] as SampledToken[],
    reason: "",
  }));
  const scheduler = new Scheduler(
    { backend: "cpu", ...POOL, prefixCacheTokens: 128, maxBatchSize: 8, sessionLen: 200, numTokensPerIter: 24 },
    {
      onToken: (id, token) => outputs[id].tokens.push(token) < 0,
      onEnd: (id, { reason }) => Object.assign(outputs[id], { reason }),
    },
  );
  for (const id of outputs.keys()) {
    const settings = SETTINGS[id % SETTINGS.length];
    // The first outputs make the scheduler predict one token, so it admits too many of the rest.
    const lengths =
      id < WARM_UP_REQUESTS ? { maxTokens: 1, minTokens: 0 } : { maxTokens: 60, minTokens: settings.minTokens ?? 0 };
    const prompt = Int32Array.from(tinyPrompt(id % 2, 3 + ((7 * id) % 40)));
    const params = toSamplingParams({ ...settings, logprobs: 2 });
    scheduler.add({
      id,
      prompt,
      params,
      ...lengths,
      stopTokenIds: [9],
      hasStopStrings: false,
      seed: id,
      prefixSalt: 0,
    });
  }
  while (!scheduler.drained) loop(scheduler, executor);
  executor.close();
  return { outputs, stats: scheduler.stats() };
}

test("on the CPU back end both loops give the same tokens and log-probabilities, bit for bit", () => {
  const { outputs, stats } = generate(runOverlappedStep);
  expect(outputs).toEqual(generate(runStep).outputs);
  const endings = outputs.map(({ reason, tokens }) => `${reason} at ${tokens.length}`);
  expect(endings).toEqual(expect.arrayContaining(["length at 60", "stop at 21", "stop at 34"]));
  expect(Math.min(stats.preemptions, stats.prefixHitTokens)).toBeGreaterThan(0);
});
