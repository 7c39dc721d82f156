import { afterAll, beforeAll, describe, expect, test } from "vitest";
import type { GenerationSettings, Result } from "../../src/index.ts";
import { collect } from "./scripted-engine.ts";
import { type TinyEngine, tinyEngine, tinyPrompt } from "./tiny-engine.ts";

const SESSION_LEN = 128;
const EOS = 499;
const PROMPT = tinyPrompt(0, 20);

let tiny: TinyEngine;
beforeAll(async () => {
  tiny = await tinyEngine({ sessionLen: SESSION_LEN });
});
afterAll(() => tiny.close());

async function run(settings: GenerationSettings): Promise<Result> {
  const [result] = await tiny.pipe.generate({ tokenIds: PROMPT }, { maxTokens: 40, ignoreEos: true, ...settings });
  return result as Result;
}

const generateTokens = async (settings: GenerationSettings) => (await run(settings)).tokenIds;
const encode = async (text: string) => [
  ...((await tiny.engine.tokenizer?.encode(text, { addSpecialTokens: false })) ?? []),
];

describe("sampling", () => {
  const HOT = { temperature: 5, seed: 1 };

  test("a seed repeats its draws; another seed, no seed and no temperature each give others", async () => {
    const seeded = await generateTokens(HOT);
    expect(await generateTokens(HOT)).toEqual(seeded);
    const others = await Promise.all(
      [{ ...HOT, seed: 2 }, { temperature: 5 }, { temperature: 5 }, {}].map(generateTokens),
    );
    expect(new Set([seeded, ...others].map(String)).size).toBe(5);
  });

  test.each([{ topK: 1 }, { topP: 1e-6 }, { minP: 1 }, { minP: 1, temperature: 1e39 }])(
    "%o leaves only the likeliest token",
    async (filter) => {
      expect(await generateTokens({ ...HOT, ...filter })).toEqual(await generateTokens({}));
    },
  );

  test("the most extreme settings allowed still give every token", async () => {
    const extremes = [{ topP: 1e-300 }, { topK: 2 ** 50 }, { repetitionPenalty: 1e-9, logitBias: { 1: 1e9 } }];
    for (const settings of extremes) expect(await generateTokens({ ...HOT, ...settings })).toHaveLength(40);
  });

  test("a temperature past the range of f32 draws no banned token", async () => {
    const badWords = Array.from({ length: 200 }, (_, tokenId) => [tokenId]);
    const tokenIds = await generateTokens({ ...HOT, temperature: 1e39, badWords });
    expect(Math.min(...tokenIds)).toBeGreaterThanOrEqual(200);
    expect(tokenIds).toEqual(await generateTokens({ ...HOT, temperature: 1e29, badWords }));
  });

  test("topK draws from exactly that many", async () => {
    const { logprobs = [] } = await run({ ...HOT, topK: 3, logprobs: 5 });
    const ranks = logprobs.map(({ tokenId, top }) => top.findIndex((likely) => likely.tokenId === tokenId));
    expect(new Set(ranks)).toEqual(new Set([0, 1, 2]));
  });

  test("logitBias forces a token or bars it, and log-probabilities stay the model's own", async () => {
    const [plain] = (await run({ logprobs: 2 })).logprobs ?? [];
    const [best, second] = plain?.top ?? [];
    expect(await generateTokens({ logitBias: { 7: 100 } })).toEqual(Array(40).fill(7));
    const barred = await run({ logitBias: { [best?.tokenId ?? -1]: -100 }, logprobs: 0 });
    expect(barred.logprobs?.[0]).toEqual({ ...second, top: [] });
  });

  test("repetitionPenalty keeps the prompt's tokens and the answer's from coming again", async () => {
    const logitBias = { 7: 100, [PROMPT[0] as number]: 200 };
    const tokenIds = await generateTokens({ logitBias, repetitionPenalty: 1e4 });
    expect(tokenIds[0]).toBe(7);
    expect(new Set([...PROMPT, ...tokenIds]).size).toBe(new Set(PROMPT).size + 40);
  });

  test("frequencyPenalty grows with each use of a token, and presencePenalty does not", async () => {
    const uses = async (penalty: GenerationSettings) =>
      (await generateTokens({ logitBias: { 7: 40 }, ...penalty })).filter((token) => token === 7).length;
    expect(await uses({ presencePenalty: 2 })).toBe(40);
    expect(await uses({ frequencyPenalty: 2 })).toBeLessThan(30);
    const distinct = async (presencePenalty: number) => new Set(await generateTokens({ presencePenalty })).size;
    expect(await distinct(2)).toBeGreaterThan(await distinct(-2));
  });
});

describe("stopping", () => {
  test("EOS ends the answer, but not before minTokens, and not if it is ignored", async () => {
    const eager = { logitBias: { [EOS]: 100 }, ignoreEos: false };
    expect(await run(eager)).toMatchObject({ tokenIds: [EOS], text: "", finishReason: "stop" });
    expect((await generateTokens({ ...eager, minTokens: 5 })).indexOf(EOS)).toBe(5);
    expect(await run({ ...eager, ignoreEos: true })).toMatchObject({ outputTokens: 40, finishReason: "length" });
  });

  test("a stop id is counted as a token, and left out of the text", async () => {
    const [letter] = (await encode("a")) as [number];
    const result = await run({ logitBias: { [letter]: 100 }, stopTokenIds: [letter] });
    expect(result).toMatchObject({ tokenIds: [letter], text: "", finishReason: "stop" });
  });

  test("a stop string over several tokens is never streamed, and what only began like it is released", async () => {
    const [letter] = (await encode("a")) as [number];
    const streamed = async (settings: GenerationSettings) => {
      const updates = await collect(tiny.pipe.stream("x", { logitBias: { [letter]: 100 }, maxTokens: 9, ...settings }));
      const { text, outputTokens, finishReason } = updates.at(-1)?.result ?? {};
      expect(updates.map((update) => update.text).join("")).toBe(text);
      return [text, outputTokens, finishReason];
    };
    expect(await streamed({ stop: "aaa" })).toEqual(["", 3, "stop"]);
    expect(await streamed({ stop: "aaa", minTokens: 5 })).toEqual(["aaa", 6, "stop"]);
    expect(await streamed({ stop: ["aaab"] })).toEqual(["aaaaaaaaa", 9, "length"]);
  });

  test.each([SESSION_LEN - PROMPT.length, 1000, undefined])(
    "maxTokens %s fills the context length",
    async (maxTokens) => {
      expect(await run({ maxTokens })).toMatchObject({
        outputTokens: SESSION_LEN - PROMPT.length,
        finishReason: "length",
      });
    },
  );
});

describe("prompts", () => {
  test("text and messages run as their token ids do", async () => {
    const { tokenizer } = tiny.engine;
    const messages = [{ role: "user", content: "你是谁" }];
    const ids = await Promise.all([tokenizer?.encode("Hello"), tokenizer?.encodeChat(messages)]);
    const prompts = ["Hello", { messages }, ...ids.map((tokens) => ({ tokenIds: [...(tokens ?? [])] }))];
    const results = await tiny.pipe.generate(prompts, { maxTokens: 8, logprobs: 0 });
    const seen = results.map(({ promptTokens, logprobs }) => ({ promptTokens, logprobs }));
    expect(seen.slice(0, 2)).toEqual(seen.slice(2));
    expect(seen[0]).not.toEqual(seen[1]);
  });

  test("bad text fails alone", async () => {
    const prompts = ["", { messages: [] }, { messages: [{ role: "robot", content: "Hi" }] }, "long ".repeat(200), "Hi"];
    const results = await tiny.pipe.generate(prompts, { maxTokens: 1 });
    expect(results.map(({ error }) => error)).toEqual([
      expect.stringMatching(/empty/),
      expect.stringMatching(/empty/),
      expect.stringMatching(/Unknown role: robot/),
      expect.stringMatching(/context length of 128/),
      undefined,
    ]);
  });
});
