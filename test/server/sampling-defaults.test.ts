import { afterAll, expect, test, vi } from "vitest";
import { Config } from "../../src/engine/models/config.ts";
import { readSamplingDefaults } from "../../src/server/sampling-defaults.ts";
import { CHAT, COMPLETIONS, tinyServer, user } from "./support.ts";

const DEFAULTS = { temperature: 0.7, top_k: 20, top_p: 0.8, min_p: 0.05, repetition_penalty: 1.1, max_new_tokens: 3 };
const APPLIED = { temperature: 0.7, topK: 20, topP: 0.8, minP: 0.05, repetitionPenalty: 1.1 };
const NEUTRAL = { temperature: 1, topK: 0, topP: 1, minP: 0, repetitionPenalty: 1 };

const read = (values) =>
  readSamplingDefaults(new Config(values, "generation_config.json"), { vocabSize: 1, hiddenSize: 1 });

test("the keys that vLLM applies are read, and no others", () => {
  expect(read({ ...DEFAULTS, do_sample: false, max_length: 20, eos_token_id: [1] })).toEqual(DEFAULTS);
  expect(read({ temperature: 0, top_k: -1, top_p: null })).toEqual({ temperature: 0 });
});

test.each([
  [{ top_p: 2 }, "In generation_config.json, top_p must be a number above 0 and at most 1, not 2."],
  [{ max_new_tokens: 0 }, "In generation_config.json, max_new_tokens must be a whole number of at least 1, not 0."],
  [{ temperature: "hot" }, 'generation_config.json: temperature is "hot", but it must be a number.'],
])("%j is refused with the flag that ignores it", (values, problem) => {
  expect(() => read(values)).toThrow(`${problem} Correct the file, or add --generation-config none.`);
});

const server = await tinyServer({ samplingDefaults: DEFAULTS });
afterAll(server.close);
const addRequest = vi.spyOn(server.engine, "addRequest");
const messages = user("Hi");

test.each([
  [CHAT, { messages, top_k: null }, APPLIED, 3],
  [CHAT, { messages, temperature: 0, top_k: -1, max_tokens: 5 }, { ...APPLIED, temperature: 0, topK: 0 }, 5],
  [CHAT, { messages, min_tokens: 4 }, APPLIED, 4],
  [COMPLETIONS, { prompt: "Hi" }, APPLIED, 16],
  [COMPLETIONS, { prompt: "Hi", use_beam_search: true, n: 2 }, { ...NEUTRAL, temperature: 0 }, 16],
  // These protocols have defaults of their own.
  ["/v2/models/ensemble/generate", { text_input: "Hi", max_tokens: 5 }, { ...NEUTRAL, temperature: 0 }, 5],
  ["/mii/tiny", { prompts: "Hi", max_new_tokens: 5 }, { ...NEUTRAL, topP: 0.9 }, 5],
])("%s with %j runs with %j", async (path, body, params, maxTokens) => {
  expect((await server.post(path, body)).status).toBe(200);
  expect(addRequest.mock.lastCall[0]).toMatchObject({ params, maxTokens });
});
