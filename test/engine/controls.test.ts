import { afterAll, describe, expect, test } from "vitest";
import { prepareEngine } from "../../src/engine/loader.ts";
import { tinyModel } from "../support/tiny-model.ts";
import {
  EXPECTED,
  engineOn,
  expectAnswers,
  fixturePrompt,
  fixtureTable,
  misleadForecast,
  promptOfCase,
  VOCAB_SIZE,
} from "./generation-fixtures.ts";
import { collect } from "./scripted-engine.ts";

const model = tinyModel("llama-biases");
const prepared = await prepareEngine(model, { threads: 1, cacheBlockSeqLen: 16, maxBatchSize: 64 });
const engine = await prepared.start();
const pipe = engine;
afterAll(prepared.close);

const one = async (prompt, settings = {}) => (await pipe.generate(prompt, { ignoreEos: true, ...settings }))[0];
const bare = async (text) => [...(await engine.tokenizer.encode(text, { addSpecialTokens: false }))];
const outputs = (result) => (result.choices ?? [result]).map(({ tokenTimesMs, cachedTokens, index, ...rest }) => rest);

const together = await pipe.generate(EXPECTED.controls.map(promptOfCase));

test.each(EXPECTED.controls.map((each, at) => [each.name, each, at]))("as in transformers: %s", (_, expected, at) => {
  expectAnswers(together[at], expected);
});

test("the same bits come from a small cache, under preemption and in short chunks", async () => {
  const small = await engineOn(model, { cacheBlocks: 18, numTokensPerIter: 23, prefixCacheTokens: 0 });
  // Older than the case, and far longer than the forecast. The stop string hides the answers' lengths.
  const crowd = { tokenIds: fixturePrompt(9, 12), n: 5, maxTokens: 40, ignoreEos: true };
  for (const [at, expected] of EXPECTED.controls.entries()) {
    if (!/everything|embeddings|late/.test(expected.name)) continue;
    await misleadForecast(small.pipe);
    const [, result] = await small.pipe.generate([crowd, promptOfCase(expected)], { stop: "never in any answer" });
    expect(outputs(result), expected.name).toEqual(outputs(together[at]));
  }
  const { preemptions, heldBlocks } = await small.engine.stats();
  expect(preemptions).toBeGreaterThan(3);
  expect(heldBlocks).toBe(0);
});

describe("beams", () => {
  const search = { tokenIds: fixturePrompt(2, 21), beamWidth: 4, n: 4, maxTokens: 24, lengthPenalty: 0 };

  test("end at a stop string, which is cut from their text, as they would at its token", async () => {
    const { tokenIds } = await one(search);
    const { bytes, offsets } = engine.tokenizer.vocabulary;
    const spelt = (id) => Buffer.from(bytes.subarray(offsets[id], offsets[id + 1])).toString();
    const stop = tokenIds
      .slice(2)
      .map(spelt)
      .find((text) => /^[ -~]+$/.test(text));
    const stopTokenIds = [...Array(VOCAB_SIZE).keys()].filter((id) => spelt(id).includes(stop));
    const [byText, byId] = await Promise.all([one(search, { stop }), one(search, { stopTokenIds })]);
    expect(byText.choices.map(({ tokenIds }) => tokenIds)).toEqual(byId.choices.map(({ tokenIds }) => tokenIds));
    expect(byText.finishReason).toBe("stop");
    expect(byText.text).not.toContain(stop);
  });

  test("on two ranks with an 8-bit cache score as their tokens do when computed with no forks", async () => {
    const { pipe } = await engineOn(model, { tp: 2, threads: 2, quantPolicy: 8, prefixCacheTokens: 0 });
    const [{ choices }] = await pipe.generate({ ...search, ignoreEos: true, logprobs: 0 });
    for (const { tokenIds, logprobs } of choices) {
      const forced = {
        tokenIds: [...search.tokenIds, ...tokenIds.slice(0, -1)],
        logitBias: { [tokenIds.at(-1)]: 1000 },
      };
      const [alone] = await pipe.generate(forced, { maxTokens: 1, logprobs: 0 });
      expect(alone.logprobs).toEqual(logprobs.slice(-1));
    }
  });

  test("hold the prompt's blocks once", async () => {
    await engine.reset();
    await one({ tokenIds: fixturePrompt(5, 320), beamWidth: 8, maxTokens: 10 });
    expect((await engine.stats()).peakHeldBlocks).toBe(20 + 8);
  });

  test("give the best so far when they are aborted", async () => {
    const aborter = new AbortController();
    const searching = one({ ...search, maxTokens: 2000 }, { signal: aborter.signal });
    await one({ tokenIds: [1], maxTokens: 5 });
    aborter.abort();
    const { choices } = await searching;
    expect(choices.map(({ finishReason }) => finishReason)).toEqual(Array(4).fill("aborted"));
    expect(choices[0].tokenIds.length).toBeGreaterThan(0);
  });

  test("are padded to one length by padId", async () => {
    const expected = EXPECTED.controls.find(({ name }) => name === "4 beams, end tokens");
    const { choices } = await one(promptOfCase(expected), { padId: 0 });
    const lengths = expected.answers.map(({ tokenIds }) => tokenIds.length);
    expect(new Set(lengths).size).toBeGreaterThan(1);
    expect(choices.map(({ outputTokens }) => outputTokens)).toEqual(lengths);
    expect(choices.map(({ tokenIds }) => tokenIds)).toEqual(
      expected.answers.map(({ tokenIds }) => [...tokenIds, ...Array(Math.max(...lengths) - tokenIds.length).fill(0)]),
    );
  });
});

describe("n", () => {
  const drawn = { tokenIds: fixturePrompt(6, 165), temperature: 1, maxTokens: 8, ignoreEos: true };

  test("gives the answers of consecutive seeds, on one copy of the prompt, with no prefix cache", async () => {
    const alone = await pipe.generate([0, 1, 2, 3, 4].map((choice) => ({ ...drawn, seed: 7 + choice })));
    const uncached = await engineOn(model, { prefixCacheTokens: 0 });
    const [result] = await uncached.pipe.generate({ ...drawn, n: 5, seed: 7 });
    expect(result.choices.map(({ tokenIds }) => tokenIds)).toEqual(alone.map(({ tokenIds }) => tokenIds));
    expect(new Set(result.choices.map(({ text }) => text)).size).toBe(5);
    expect(result).toMatchObject(result.choices[0]);
    expect((await uncached.engine.stats()).peakHeldBlocks).toBe(10 + 5);
  });

  test("may exceed the batch, and each update names its answer until one last has the result", async () => {
    const updates = await collect(pipe.stream([drawn, drawn], { n: 70 }));
    for (const prompt of [0, 1]) {
      const own = updates.filter(({ index }) => index === prompt);
      expect(own.findIndex(({ result }) => result)).toBe(own.length - 1);
      const texts = Array(70).fill("");
      for (const { choice, text } of own) texts[choice] += text;
      expect(texts).toEqual(own.at(-1).result.choices.map(({ text }) => text));
    }
  });
});

describe("words", () => {
  const prompt = { tokenIds: fixturePrompt(0, 9), maxTokens: 12 };

  test("a bad word is banned with and without a space before it", async () => {
    for (const spelling of ["zq", " zq"]) {
      const tokens = await bare(spelling);
      const urged = { tokenIds: [...prompt.tokenIds, ...tokens.slice(0, -1)], logitBias: { [tokens.at(-1)]: 100 } };
      expect((await one(urged, { maxTokens: 1 })).tokenIds).toEqual(tokens.slice(-1));
      expect((await one(urged, { maxTokens: 1, badWords: ["zq"] })).tokenIds).not.toEqual(tokens.slice(-1));
    }
  });

  test("a word's bias goes to each of its tokens, on top of logitBias", async () => {
    const [z, q] = await bare("zq");
    const byWords = await one(prompt, { biasWords: { zq: 4, z: 1 }, logitBias: { [q]: 2 } });
    expect(byWords.tokenIds).toEqual((await one(prompt, { logitBias: { [z]: 5, [q]: 6 } })).tokenIds);
    expect(byWords.tokenIds).not.toEqual((await one(prompt, { logitBias: { [q]: 2 } })).tokenIds);
  });

  test("endId takes the place of the model's EOS", async () => {
    const { eosTokenId } = engine.tokenizer;
    const urged = { ...prompt, ignoreEos: false, logitBias: { [eosTokenId]: 100, 50: 99 }, frequencyPenalty: 2 };
    expect((await one(urged)).tokenIds).toEqual([eosTokenId]);
    const { tokenIds, finishReason } = await one(urged, { endId: 50, logitBias: undefined });
    expect([tokenIds[0], tokenIds.at(-1), finishReason]).toEqual([eosTokenId, 50, "stop"]);
  });
});

describe("promptEmbeddingTable", () => {
  const tokenIds = fixturePrompt(7, 40);
  const table = fixtureTable(6);
  const run = (promptEmbeddingTable, ids = tokenIds) =>
    one({ tokenIds: ids, promptEmbeddingTable, maxTokens: 6, logprobs: 0, repetitionPenalty: 1.2 });

  test("goes before a prompt that does not place it, and the prefix cache tells tables apart", async () => {
    const first = await run(table.slice(0, 3));
    const other = await run(table.slice(3));
    const placed = await run(
      table.slice(0, 3).map((row) => Float32Array.from(row)),
      [VOCAB_SIZE, VOCAB_SIZE + 1, VOCAB_SIZE + 2, ...tokenIds],
    );
    expect([first, other, placed].map(({ cachedTokens }) => cachedTokens)).toEqual([0, 0, 32]);
    expect(first.promptTokens).toBe(43);
    expect(placed.logprobs).toEqual(first.logprobs);
    expect(other.logprobs).not.toEqual(first.logprobs);
  });

  test("its tokens are not penalised as any real one", async () => {
    const prompt = { tokenIds: [5, VOCAB_SIZE], promptEmbeddingTable: table, maxTokens: 1, repetitionPenalty: 1e6 };
    expect((await one(prompt, { logitBias: { 5: 200, 0: 100 } })).tokenIds).toEqual([0]);
  });
});

test.each([
  [{ n: 129 }, "n must be a whole number from 1 to 128"],
  [{ n: 3, beamWidth: 2 }, "n is 3, but beamWidth is 2"],
  [{ beamWidth: 2, temperature: 0.7 }, "A beam search does not sample"],
  [{ beamWidth: 65 }, /65 beams do not fit a step of 64.*--max-batch-size/],
  [{ lengthPenalty: 2 }, "lengthPenalty only ranks beams"],
  [{ badWords: ["a", ""] }, "none of them empty"],
  [{ badWords: [[1, VOCAB_SIZE]] }, "badWords has the token id 500"],
  [{ biasWords: { a: "1" } }, "biasWords must be"],
  [{ endId: 3, ignoreEos: true }, "Give one of them"],
  [{ endId: VOCAB_SIZE }, "endId has the token id 500"],
  [{ padId: VOCAB_SIZE }, "padId has the token id 500"],
  [{ promptEmbeddingTable: [[1, 2]] }, "has 2 values, but the model's hidden size is 128"],
  [{ promptEmbeddingTable: [Array(128).fill(Number.NaN)] }, "Row 0 of promptEmbeddingTable has NaN"],
  [{ promptEmbeddingTable: fixtureTable(1), tokenIds: [VOCAB_SIZE + 1] }, "ids run from 0 to 500"],
  [{ beamWidth: 3, n: 3, maxTokens: 1, badWords: [...Array(498).keys()].map((id) => [id]) }, "fewer answers"],
])("a prompt with bad controls fails alone (%#)", async (settings, message) => {
  const [bad, good] = await pipe.generate([{ tokenIds: [1], ...settings }, "fine"], { maxTokens: 2 });
  expect((bad.choices?.at(-1) ?? bad).error).toMatch(message);
  expect(good.error).toBeUndefined();
});
