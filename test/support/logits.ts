import { readFileSync } from "node:fs";
import { expect } from "vitest";
import { listOperands } from "../../src/engine/models/graph.ts";
import { type LayoutOptions, layOutModel } from "../../src/engine/models/layout.ts";
import { openModel } from "../../src/engine/models/open.ts";
import { ensureLibrary } from "../../src/engine/native/build.ts";
import { createNativeExecutor, type NativeExecutorOptions } from "../../src/engine/native/executor.ts";
import { packagePath } from "../../src/paths.ts";
import { GREEDY } from "./steps.ts";
import { modelFixture, type TinyModelName } from "./tiny-model.ts";

const BLOCK_SIZE = 32;

/** With no library, the CPU's is used. */
export type Loaded = Pick<NativeExecutorOptions, "layout" | "gpu"> & { library?: string };

export async function load(folder: string, options: LayoutOptions = {}, onGpu = false): Promise<Loaded> {
  const model = await openModel(folder, { onNotice() {} });
  return { layout: layOutModel(await model.fetchCheckpoint(), options, onGpu) };
}

/** The whole next-token distribution at each of the fixture's positions, row after row. */
export async function predict(name: TinyModelName, loaded: Loaded): Promise<Float32Array> {
  const { vocabSize, ops } = loaded.layout.checkpoint.graph;
  const fixture = modelFixture(name);
  const tokens = Int32Array.from(fixture.tokens);
  const length = Math.ceil(tokens.length / BLOCK_SIZE);
  const blockCount = length * loaded.layout.cacheGroups.length;
  const blockTables = loaded.layout.cacheGroups.map((_, group) =>
    Array.from({ length }, (_, place) => blockCount - 1 - group * length - place),
  );
  // transformers ran the whole context in one pass, so its length chose LongRoPE's factors.
  const longRope = tokens.length > (listOperands(ops, "rope")[0]?.long?.after ?? tokens.length);
  const sample = { params: { ...GREEDY, logprobs: vocabSize }, uniform: 0, banned: [] };
  const logprobs = new Float32Array(fixture.positions.length * vocabSize).fill(Number.NaN);
  const library = loaded.library ?? (await ensureLibrary());
  const executor = createNativeExecutor({ ...loaded, library, threads: 1, blockSize: BLOCK_SIZE, blockCount });
  try {
    let start = 0;
    for (const [row, position] of fixture.positions.entries()) {
      executor.submit({
        chunks: [{ tokens, start, length: position + 1 - start, blockTables, sample, longRope, promptLength: 1 }],
      });
      start = position + 1;
      const [result] = executor.collect();
      const top = result?.kind === "token" ? (result.logprobs?.top ?? []) : [];
      for (const { tokenId, logprob } of top) logprobs[row * vocabSize + tokenId] = logprob;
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
