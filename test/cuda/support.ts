import { ensureLibrary } from "../../src/engine/native/build.ts";

/** The CUDA back end compiled for the CPU, for LLMBENCH_CUDA_LIBRARY. It is cached by its sources, as other libraries are. */
export function shimLibrary(): Promise<string> {
  return ensureLibrary(undefined, {
    label: "Building the CUDA back end for the shim",
    folders: ["cuda", "test/cuda/shim"],
    definitions: { LLMBENCH_BACKEND: "shim" },
    dependsOn: [],
    failure: "The CUDA back end did not build for the shim.",
  });
}
