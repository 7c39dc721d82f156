import type { SamplingParams } from "../../src/engine/executor.ts";

export const GREEDY: SamplingParams = {
  logitBias: { tokenIds: new Int32Array(), values: new Float32Array() },
  repetitionPenalty: 1,
  frequencyPenalty: 0,
  presencePenalty: 0,
  temperature: 0,
  minP: 0,
  topK: 0,
  topP: 1,
  logprobs: undefined,
};
