import { existsSync } from "node:fs";
import { resolve } from "node:path";
import type { ProgressListener } from "../../../progress.ts";
import { checkToolchain, ensureLibrary } from "../build.ts";
import { libraryPath, type Recipe } from "../library-path.ts";
import { type CudaDevice, probeDevice } from "./driver.ts";
import { asCudaProblem, CudaProblem } from "./problem.ts";
import { architectureOf, chooseToolkit, findToolkits, type Toolkit } from "./toolkit.ts";

/** A CUDA library that exists, or can be built. */
export interface Cuda {
  /** Unknown with a prebuilt library. */
  device: CudaDevice | undefined;
  library: string;
  isBuilt: boolean;
  /** Does nothing if the library is built. */
  build(onProgress?: ProgressListener): Promise<unknown>;
}

function recipeFor(device: CudaDevice, { nvcc, release }: Toolkit): Recipe {
  const { CUDAFLAGS, CUDAHOSTCXX, NVCC_PREPEND_FLAGS, NVCC_APPEND_FLAGS } = process.env;
  return {
    label: `Building the engine for the ${device.name} (first use only)`,
    folders: ["cuda"],
    definitions: {
      LLMBENCH_BACKEND: "cuda",
      CMAKE_CUDA_COMPILER: nvcc,
      CMAKE_CUDA_ARCHITECTURES: `${architectureOf(device)}-real`,
    },
    dependsOn: [release, CUDAFLAGS, CUDAHOSTCXX, NVCC_PREPEND_FLAGS, NVCC_APPEND_FLAGS],
    failure: `The CUDA back end did not build with ${nvcc}. It needs CMake 3.18 and a C++ compiler that this nvcc supports, which CUDAHOSTCXX can name.`,
  };
}

function prebuilt(library: string): Cuda {
  if (existsSync(library)) return { device: undefined, library, isBuilt: true, build: async () => {} };
  throw new CudaProblem(
    "no prebuilt library",
    `LLMBENCH_CUDA_LIBRARY names ${library}, which does not exist. Correct it, or unset it to have the library built.`,
  );
}

/** Builds nothing. Throws a `CudaProblem` if there is no GPU to use, or no way to build for it. */
export async function findCuda(): Promise<Cuda> {
  const { LLMBENCH_CUDA_LIBRARY } = process.env;
  if (LLMBENCH_CUDA_LIBRARY) return prebuilt(resolve(LLMBENCH_CUDA_LIBRARY));
  const device = probeDevice();
  const recipe = recipeFor(device, chooseToolkit(device, await findToolkits()));
  const built = await asCudaProblem("no build tools", () => checkToolchain(recipe));
  return {
    device,
    library: libraryPath(recipe),
    isBuilt: built !== undefined,
    build: (onProgress) => asCudaProblem("the CUDA build failed", () => ensureLibrary(onProgress, recipe)),
  };
}
