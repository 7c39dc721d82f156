import { afterAll, expect, onTestFinished, test } from "vitest";
import { GrammarCompiler } from "../../../src/engine/sampling/grammar-compiler.ts";
import { pipeline } from "../../../src/index.ts";
import { tinyModel } from "../../support/tiny-model.ts";
import { tinyEngine, tinyPrompt } from "../tiny-engine.ts";
import { asFormat, findViolation, SCHEMAS } from "./schemas.ts";
import { createVocabulary } from "./support.ts";

const { engine, close } = await tinyEngine();
afterAll(close);

const regex = (pattern: string) => ({ type: "regex", pattern }) as const;
const SAMPLED = { temperature: 1, seed: 1, maxTokens: 150 };

test("sampled answers are valid, and the same alone as in a batch that is chunked and preempted", async () => {
  const schemas = [7, 33, 38, 43, 45, 50].map((index) => SCHEMAS[index]);
  const prompts = schemas.map((schema, index) => ({
    tokenIds: tinyPrompt(index, 20),
    responseFormat: asFormat(schema),
  }));
  const settings = { ...SAMPLED, n: 3, logprobs: 1 };
  const alone = [];
  for (const prompt of prompts) alone.push(...(await engine.generate(prompt, settings)));
  for (const [index, { choices }] of alone.entries()) {
    const whole = choices.filter(({ finishReason }) => finishReason === "stop");
    expect(whole.length).toBeGreaterThan(0);
    for (const { text } of whole) expect(findViolation(schemas[index], text)).toBeUndefined();
  }

  const small = await tinyEngine({ cacheBlocks: 14, cacheBlockSeqLen: 16, numTokensPerIter: 13 });
  onTestFinished(small.close);
  // Teaches the scheduler to expect one-token answers.
  await small.engine.generate(Array(64).fill({ tokenIds: [1], maxTokens: 1 }));
  const together = await small.engine.generate([...prompts, { tokenIds: tinyPrompt(9, 30) }], settings);
  const outputs = (results) =>
    results.map(({ choices }) => choices.map(({ tokenIds, logprobs }) => ({ tokenIds, logprobs })));
  expect(outputs(together.slice(0, -1))).toEqual(outputs(alone));
  expect((await small.engine.stats()).preemptions).toBeGreaterThan(0);
});

test("an output ends once it is complete, and may stop earlier only where the format allows", async () => {
  const eager = { ...SAMPLED, logitBias: { [engine.tokenizer.eosTokenId]: 100 } };
  const results = await engine.generate(
    [
      { text: "a", responseFormat: regex("\\d{3,}"), ...eager },
      { text: "a", responseFormat: regex("(é|ü)+"), ...eager, minTokens: 7 },
      { text: "a", responseFormat: { type: "choice", choices: ["yes", "no"] }, ignoreEos: true, minTokens: 50 },
      { text: "a", responseFormat: regex("\\d+"), ignoreEos: true, maxTokens: 5 },
    ],
    SAMPLED,
  );
  expect(results).toMatchObject([
    { text: expect.stringMatching(/^\d{3,5}$/), finishReason: "stop" },
    { text: expect.stringMatching(/^[éü]{4,}$/), finishReason: "stop" },
    { text: expect.stringMatching(/^(yes|no)$/), finishReason: "stop" },
    { text: expect.stringMatching(/^\d+$/), finishReason: "length" },
  ]);
});

test("warming up runs no request, and leaves its grammar usable", async () => {
  const { steps } = await engine.stats();
  await engine.warmUpGrammars();
  expect((await engine.stats()).steps).toBe(steps);
  const [{ text }] = await engine.generate("a", { responseFormat: { type: "json_object" }, maxTokens: 1 });
  expect(text).toMatch(/^\{/);
});

test("log-probabilities are the model's own, before the mask", async () => {
  const [free, bound] = await engine.generate(["a", { text: "a", responseFormat: regex("7") }], {
    logprobs: 3,
    maxTokens: 1,
  });
  expect(bound.logprobs[0].top).toEqual(free.logprobs[0].top);
  expect(bound).toMatchObject({ text: "7", finishReason: "stop" });
});

test("a tokenizer that drops the first space of an answer still gives the format's text", async () => {
  const pipe = await pipeline(tinyModel("llama2"), { threads: 1 });
  onTestFinished(() => pipe.close());
  const prompts = ["a", { messages: [{ role: "user", content: "a" }] }];
  const results = await pipe.generate(prompts, { ...SAMPLED, n: 8, responseFormat: regex(" the|to") });
  for (const { choices } of results) expect(choices.filter(({ text }) => ![" the", "to"].includes(text))).toEqual([]);
});

test("a format that is refused fails its own prompt, and says why", async () => {
  const results = await engine.generate([
    { text: "a", responseFormat: asFormat({ type: "array", uniqueItems: true }) },
    { text: "a", responseFormat: regex("a"), beamWidth: 2 },
    { text: "a", responseFormat: regex("a".repeat(300_000)) },
    { text: "a", responseFormat: { type: "json" } as never },
    { text: "a", responseFormat: { type: "text" }, maxTokens: 1 },
  ]);
  expect(results.map(({ error }) => error)).toEqual([
    "responseFormat is refused: at #, the keyword uniqueItems cannot be enforced. Remove it.",
    "responseFormat cannot be enforced in a beam search. Leave it out, or set beamWidth to 1.",
    "responseFormat is refused: it has 300029 characters, and the limit is 262144.",
    expect.stringMatching(/^responseFormat must be one of /),
    undefined,
  ]);
});

test("the compiler shares and caches its work, skips what nobody waits for, and survives a timeout", async () => {
  const compiler = new GrammarCompiler(createVocabulary());
  onTestFinished(() => compiler.close());
  const abort = new AbortController();
  const jobs = ["a", "a", "b"].map((pattern, at) =>
    compiler.compile(regex(pattern), true, at ? abort.signal : undefined),
  );
  abort.abort(new Error("gone"));
  await expect(jobs[2]).rejects.toThrow("gone");
  expect(await jobs[1]).toBe(await jobs[0]);
  expect(await compiler.compile(regex("a"), true)).toBe(await jobs[0]);

  const hasty = new GrammarCompiler(createVocabulary(), 1);
  for (const pattern of ["a", "b"])
    await expect(hasty.compile(regex(pattern), true)).rejects.toThrow("over 0.001 s to compile");
});
