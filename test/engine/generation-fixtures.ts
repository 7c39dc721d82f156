import { readFileSync } from "node:fs";
import { expect, onTestFinished } from "vitest";
import { prepareEngine } from "../../src/engine/loader.ts";
import { packagePath } from "../../src/paths.ts";
import { modelFixture } from "../support/tiny-model.ts";
import { changedModel } from "./models/scratch.ts";

/** What transformers generated, by scripts/fixtures/make_generation.py. */
export const EXPECTED = JSON.parse(readFileSync(packagePath("test/fixtures/generation.json"), "utf8"));

const BASE = modelFixture("llama-biases");
export const VOCAB_SIZE = BASE.config.vocab_size as number;
const HIDDEN_SIZE = BASE.config.hidden_size as number;

export function fixturePrompt(stream: number, length: number): number[] {
  return Array.from({ length }, (_, index) => {
    const at = index + 1000 * stream;
    return (Math.imul(Math.imul(at, at), 2654435761) >>> 8) % VOCAB_SIZE;
  });
}

export function fixtureTable(rows: number): number[][] {
  return Array.from({ length: rows }, (_, row) =>
    Array.from({ length: HIDDEN_SIZE }, (_, column) => Math.sin(row * HIDDEN_SIZE + column)),
  );
}

/** A case as a prompt of the library's. */
export function promptOfCase({ prompt: [stream, length], settings, supplied = [] }) {
  const tokenIds = fixturePrompt(stream, length);
  for (const [row, position] of supplied.entries()) tokenIds[position] = VOCAB_SIZE + row;
  const promptEmbeddingTable = supplied.length > 0 ? fixtureTable(supplied.length) : undefined;
  return { tokenIds, ...settings, ignoreEos: true, logprobs: 0, promptEmbeddingTable };
}

export function expectAnswers(result, { name = "", answers }, tolerance = 1e-3): void {
  const choices = result.choices ?? [result];
  expect(
    choices.map(({ tokenIds, error }) => error ?? tokenIds),
    name,
  ).toEqual(answers.map(({ tokenIds }) => tokenIds));
  for (const [at, { score, logprobs }] of answers.entries()) {
    const errors = logprobs?.map((logprob, token) => choices[at].logprobs[token].logprob - logprob) ?? [
      choices[at].score / score - 1,
    ];
    expect(Math.max(...errors.map(Math.abs)), name).toBeLessThan(tolerance);
  }
}

/** The fixtures' model with changes to its config, in a folder that goes with the test. */
export function fixtureModel({ config = {}, tensors = BASE.tensors } = {}): string {
  return changedModel("llama-biases", (base) =>
    Object.assign(base, { config: { ...base.config, ...config }, tensors }),
  );
}

export async function engineOn(model: string, options = {}) {
  const prepared = await prepareEngine(model, { threads: 1, cacheBlockSeqLen: 16, ...options });
  onTestFinished(prepared.close);
  const engine = await prepared.start();
  return { engine, pipe: engine };
}

/** Teaches the scheduler to expect one-token answers, so that it admits more than the cache will hold. */
export const misleadForecast = (pipe) => pipe.generate(Array(64).fill({ tokenIds: [1], maxTokens: 1 }));
