import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { InputError, type PipelineOptions, pipeline } from "../../src/index.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { shimLibrary } from "./support.ts";

const library = await shimLibrary();

afterEach(() => vi.unstubAllEnvs());

/** As if another program took the GPU's memory just after the start-up check. */
function loadWith(bytesLeft: number, options: PipelineOptions) {
  vi.stubEnv("LLMBENCH_CUDA_LIBRARY", library);
  vi.stubEnv("LLMBENCH_SHIM_MEMORY", "1000000000");
  const onProgress = ({ label, finished }) => {
    if (label === "Checking the GPU" && finished) vi.stubEnv("LLMBENCH_SHIM_MEMORY", String(bytesLeft));
  };
  return pipeline(tinyModel("llama3"), { maxBatchSize: 2, sessionLen: 64, onProgress, ...options });
}

test.each([
  ["the workspace", 1e6, /does not fit in the GPU's memory: CUDA ran out of memory/],
  ["a cache", 100e6, /does not fit in the GPU's memory: its weights and workspace leave 6\d\.\d MB/],
])("with no room left for %s, cuda is refused and auto falls back", async (_, bytesLeft, message) => {
  const refusal = await loadWith(bytesLeft, { backend: "cuda" }).catch((error) => error);
  expect(refusal).toBeInstanceOf(InputError);
  expect(refusal.message).toMatch(message);

  const onNotice = vi.fn();
  const pipe = await loadWith(bytesLeft, { onNotice });
  onTestFinished(pipe.close);
  expect(pipe).toMatchObject({ backend: "cpu", whyNotCuda: { summary: "too little GPU memory" } });
  expect(onNotice.mock.calls).toEqual([[expect.stringMatching(message)]]);
  expect(await pipe.generate("Hi", { maxTokens: 2, ignoreEos: true })).toMatchObject([{ outputTokens: 2 }]);
});

test("the pool is sized by what is free after loading, and closing gives all of it back", async () => {
  for (const _ of ["first", "second"]) {
    const pipe = await loadWith(500e6, { backend: "cuda", cacheMaxEntryCount: 1 });
    expect(pipe).toMatchObject({ backend: "cuda", whyNotCuda: null });
    await pipe.close();
  }
});
