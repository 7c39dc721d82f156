import { dirname, join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { startUpCheck } from "../../src/engine/native/cuda/start-up-check.ts";
import { findToolkits } from "../../src/engine/native/cuda/toolkit.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFile } from "../bench/support.ts";
import { buildNative, run } from "../native/support.ts";

/** Ampere, Hopper, and Blackwell's data-center and desktop GPUs. */
const ARCHITECTURES = ["80", "90", "100", "120"];

let nvcc = "";
let library = "";

beforeAll(async () => {
  const toolkits = await findToolkits();
  const toolkit = toolkits.find(({ architectures }) => ARCHITECTURES.every((each) => architectures.includes(each)));
  if (!toolkit)
    throw new Error("These tests need nvcc 12.8 or later. docs/contributing.md says how to get it without a GPU.");
  ({ nvcc } = toolkit);
  const folder = await buildNative("nvcc", {
    LLMBENCH_BACKEND: "cuda",
    LLMBENCH_WERROR: "ON",
    LLMBENCH_BENCHMARKS: "ON",
    // Device code is compiled as users get it. The host's only has to compile.
    CMAKE_CXX_FLAGS_RELEASE: "-O0",
    CMAKE_CUDA_COMPILER: nvcc,
    CMAKE_CUDA_ARCHITECTURES: ARCHITECTURES.map((architecture) => `${architecture}-real`).join(";"),
  });
  library = join(folder, "libllmbench.so");
});

/** Spilled registers go on a kernel's stack. So do arrays that could not be kept in registers, which are as slow. */
async function tensorCoreKernels(binary: string, architecture: string) {
  const cuobjdump = join(dirname(nvcc), "cuobjdump");
  const usage = await run(cuobjdump, ["--dump-resource-usage", "--gpu-architecture", `sm_${architecture}`, binary]);
  return [...usage.matchAll(/Function (\S*(?:attention|gemm)\S*):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)/g)].map(
    ([, name, stack, local]) => ({ name, spilledBytes: Number(stack) + Number(local) }),
  );
}

test.each(ARCHITECTURES)("no attention or GEMM kernel spills on sm_%s", async (architecture) => {
  const kernels = await tensorCoreKernels(library, architecture);
  expect(kernels.map(({ name }) => name)).toContainEqual(expect.stringContaining("attention_kernel"));
  expect(kernels.filter(({ spilledBytes }) => spilledBytes > 0)).toEqual([]);
});

test("a kernel short of registers is seen to spill", async () => {
  const source = scratchFile(
    `__global__ void attention(volatile float* values) {
       float held[64];
       #pragma unroll
       for (int at = 0; at < 64; ++at) held[at] = values[at];
       #pragma unroll
       for (int at = 0; at < 64; ++at) values[at] = held[63 - at];
     }`,
    "spill.cu",
  );
  const spilledWith = async (registers: number) => {
    await run(nvcc, ["-c", "-arch=sm_90", `-maxrregcount=${registers}`, source, "-o", `${source}.o`]);
    return (await tensorCoreKernels(`${source}.o`, "90"))[0]?.spilledBytes;
  };
  expect(await spilledWith(128)).toBe(0);
  expect(await spilledWith(32)).toBeGreaterThan(0);
});

test("the library finds cuBLASLt by itself, and with no GPU fails its check in CUDA's words", async () => {
  await expect(startUpCheck(library, [128])).rejects.toThrow(
    /CUDA failed while .*\(cudaError(InsufficientDriver|NoDevice)\)/,
  );
});

test("our declarations of NCCL are those of its own header", async () => {
  const includes = [packagePath("native"), join(dirname(nvcc), "../include")].map((folder) => `-I${folder}`);
  const compiling = run(nvcc, [
    "-std=c++17",
    ...includes,
    "-c",
    packagePath("native/test/cuda/nccl_declarations.cpp"),
    "-o",
    "/dev/null",
  ]);
  await expect(compiling).resolves.toBe("");
});
