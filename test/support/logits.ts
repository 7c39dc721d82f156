import { readFileSync } from "node:fs";
import { expect } from "vitest";
import { openModel } from "../../src/engine/models/open.ts";
import { ensureLibrary } from "../../src/engine/native/build.ts";
import { createNativeExecutor, type NativeExecutorOptions } from "../../src/engine/native/executor.ts";
import { packagePath } from "../../src/paths.ts";
import { GREEDY } from "./steps.ts";
import { modelFixture, type TinyModelName } from "./tiny-model.ts";

const BLOCK_SIZE = 32;

/** With no library, the CPU's is used. */
export type Loaded = Pick<NativeExecutorOptions, "spec" | "weights" | "gpu" | "storage"> & { library?: string };

export async function load(folder: string): Promise<Loaded> {
  const model = await openModel(folder);
  return { spec: model.spec, weights: await model.fetchWeights() };
}

/** The whole next-token distribution at each of the fixture's positions, row after row. */
export async function predict(name: TinyModelName, loaded: Loaded): Promise<Float32Array> {
  const { spec } = loaded;
  const fixture = modelFixture(name);
  const tokens = Int32Array.from(fixture.tokens);
  const blockCount = Math.ceil(tokens.length / BLOCK_SIZE);
  const blocks = Array.from({ length: blockCount }, (_, place) => blockCount - 1 - place);
  const sample = { params: { ...GREEDY, logprobs: spec.vocabSize }, uniform: 0, banned: [] };
  const logprobs = new Float32Array(fixture.positions.length * spec.vocabSize).fill(Number.NaN);
  const library = loaded.library ?? (await ensureLibrary());
  const executor = createNativeExecutor({ ...loaded, library, threads: 1, blockSize: BLOCK_SIZE, blockCount });
  try {
    let start = 0;
    for (const [row, position] of fixture.positions.entries()) {
      executor.submit({
        chunks: [{ tokens, start, length: position + 1 - start, blockTables: [blocks], sample, promptLength: 1 }],
      });
      start = position + 1;
      const [result] = executor.collect();
      const top = result?.kind === "token" ? (result.logprobs?.top ?? []) : [];
      for (const { tokenId, logprob } of top) logprobs[row * spec.vocabSize + tokenId] = logprob;
    }
  } finally {
    executor.close();
  }
  return logprobs;
}

/** NaN if any value is, which fails every comparison. */
export async function largestError(name: TinyModelName, loaded: Loaded): Promise<number> {
  const expected = readFileSync(packagePath("test/fixtures/models", `${name}.logprobs.f32`));
  const actual = await predict(name, loaded);
  expect(actual.byteLength).toBe(expected.length);
  return largestGap(actual, new Float32Array(Uint8Array.from(expected).buffer));
}

export const largestGap = (a, b) => a.reduce((worst, value, at) => Math.max(worst, Math.abs(value - b[at])), 0);
