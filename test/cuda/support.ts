import { mkdirSync } from "node:fs";
import { lock } from "proper-lockfile";
import { ensureLibrary } from "../../src/engine/native/build.ts";
import { packagePath } from "../../src/paths.ts";
import { buildNative } from "../native/support.ts";
import { modelFixture, type TinyModelName } from "../support/tiny-model.ts";

/** Room for the fixture's whole context in one step. */
export function gpuLimitsFor(name: TinyModelName) {
  const { length } = modelFixture(name).tokens;
  return { maxStepTokens: length, maxSequences: 1, maxSamples: 1, maxPositions: length, cudaGraphs: true };
}

/** The CUDA back end compiled for the CPU, for LLMBENCH_CUDA_LIBRARY. It is cached by its sources, as other libraries are. */
export function shimLibrary(): Promise<string> {
  return ensureLibrary(undefined, {
    label: "Building the CUDA back end for the shim",
    folders: ["cuda", "test/cuda/shim"],
    definitions: { LLMBENCH_BACKEND: "shim", CMAKE_CXX_FLAGS_RELEASE: "-O1" },
    dependsOn: [],
    failure: "The CUDA back end did not build for the shim.",
  });
}

/** The folder of the kernel tests, built for the shim with both sanitizers. Test files that run side by side share it. */
export async function buildKernelTests(): Promise<string> {
  mkdirSync(packagePath("build"), { recursive: true });
  const release = await lock(packagePath("build/native-shim-asan"), {
    realpath: false,
    retries: { retries: 1200, factor: 1 },
    stale: 60_000,
  });
  return buildNative("shim-asan", {
    LLMBENCH_BACKEND: "shim",
    LLMBENCH_SANITIZE: "address,undefined",
    // Optimising further takes longer than it saves.
    CMAKE_CXX_FLAGS_RELEASE: "-O1",
    CMAKE_EXPORT_COMPILE_COMMANDS: "ON",
  }).finally(release);
}
