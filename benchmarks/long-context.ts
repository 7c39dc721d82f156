import { median } from "simple-statistics";
import { StepEncoder } from "../src/engine/native/step-codec.ts";
import { Scheduler } from "../src/engine/scheduler/scheduler.ts";
import { toSamplingParams } from "../src/engine/settings.ts";
import type { GenerationSettings } from "../src/engine/types.ts";
import { seededRandom } from "../src/random.ts";

const MODEL = { vocabSize: 32_000, hiddenSize: 4096, dynamicRope: { factor: 2, from: 4096, rotaryDims: 128 } };
const POOL = { blockSize: 32, blockCount: 8000, prefixCacheTokens: Number.POSITIVE_INFINITY };
const OUTPUT_TOKENS = 2000;

/** Microseconds to schedule, encode and postprocess, for each token of one request. There is no model. */
function measure(promptLength: number, { beamWidth: width = 1, ...settings }: GenerationSettings) {
  const random = seededRandom(1);
  // Words are reused about as a text reuses them.
  const token = () => Math.floor(MODEL.vocabSize ** random());
  const encoder = new StepEncoder({ ...POOL, ...MODEL });
  const config = { backend: "cuda", maxBatchSize: 8, sessionLen: 200_000, ...POOL } as const;
  const scheduler = new Scheduler(config, { onToken: () => false, onEnd() {} });
  scheduler.add({
    ...{ id: 0, seed: 0, prefixSalt: 0, minTokens: 0, stopTokenIds: [], hasStopStrings: false },
    prompt: Int32Array.from({ length: promptLength }, token),
    maxTokens: OUTPUT_TOKENS,
    params: toSamplingParams(settings),
    beams: width > 1 ? { width, lengthPenalty: 1 } : undefined,
  });
  const decodes: number[] = [];
  let promptMs = 0;
  while (!scheduler.drained) {
    const began = performance.now();
    const step = scheduler.schedule() ?? { chunks: [] };
    const { results: layout } = encoder.encode(step);
    scheduler.postprocess(
      layout.map((count = 0) => {
        const top = Array.from({ length: count }, (_, rank) => ({ tokenId: token(), logprob: -rank - random() }));
        return { kind: "token", tokenId: token(), logprobs: { chosen: 0, top } };
      }),
    );
    const ms = performance.now() - began;
    if ((step.chunks[0]?.start ?? 0) < promptLength) promptMs += ms;
    else decodes.push(ms);
  }
  return { prompt: (1000 * promptMs) / promptLength, output: 1000 * median(decodes) };
}

for (const settings of [{}, { repetitionPenalty: 1.1 }, { beamWidth: 4 }]) {
  measure(160_000, settings);
  for (const length of [1000, 16_000, 160_000]) {
    const { prompt, output } = measure(length, settings);
    console.log(
      `${JSON.stringify(settings)} after ${length}: ${prompt.toFixed(2)} µs a prompt token, ${output.toFixed(1)} µs a step`,
    );
  }
}
