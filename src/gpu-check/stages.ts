import { availableParallelism } from "node:os";
import { join } from "node:path";
import { packagePath } from "../paths.ts";
import type { EngineTask } from "./engine-stage.ts";
import type { Job } from "./job.ts";
import type { Stage } from "./runner.ts";

export const PARTS = ["kernels", "logits", "speed"] as const;
export type Part = (typeof PARTS)[number];

export interface Setup {
  job: Job;
  parts: readonly Part[];
  /** Holds `job.json`, and what stages leave for each other. */
  folder: string;
  buildFolder: string;
  python: string;
  /** Undefined in a rehearsal. */
  toolkit: { nvcc: string; architecture: string } | undefined;
}

/** Selects our kernels by their mangled namespace, which leaves out cuBLASLt's and NCCL's. */
const OWN_KERNELS = ["--kernel-name", "kns=2lb4cuda"];

function buildTests({ buildFolder, toolkit }: Setup): string[][] {
  const backend = toolkit
    ? [
        "LLMBENCH_BACKEND=cuda",
        `CMAKE_CUDA_COMPILER=${toolkit.nvcc}`,
        `CMAKE_CUDA_ARCHITECTURES=${toolkit.architecture}-real`,
      ]
    : ["LLMBENCH_BACKEND=shim", "CMAKE_CXX_FLAGS_RELEASE=-O1"];
  const definitions = [...backend, "LLMBENCH_TESTS=ON", "LLMBENCH_BENCHMARKS=ON"].map((each) => `-D${each}`);
  return [
    ["cmake", "-S", packagePath("native"), "-B", buildFolder, ...definitions],
    ["cmake", "--build", buildFolder, "--parallel", String(availableParallelism())],
  ];
}

/** Checks run side by side, and timings alone. The limits are those of an eight-minute run. */
export function planPhases(setup: Setup): Stage[][] {
  const { job, parts, folder, buildFolder, toolkit } = setup;
  const stage = (name: string, limitS: number, needs: string[], ...commands: string[][]): Stage => ({
    name,
    limitS,
    needs,
    commands,
  });
  const engine = (task: EngineTask, ...args: string[]) => [
    process.execPath,
    packagePath("dist/gpu-check/engine-stage.js"),
    folder,
    task,
    ...args,
  ];
  const torch = (task: string) => [setup.python, packagePath("scripts/gpu_check.py"), folder, task];
  const cudaTests = join(buildFolder, "test/cuda/cuda_tests");
  const sanitized = (tool: string, limitS: number, ...flags: string[]): Stage[] => {
    // The back end checks every call's status itself, and some tests make calls fail on purpose.
    const command = [
      "compute-sanitizer",
      "--tool",
      tool,
      "--error-exitcode",
      "1",
      "--report-api-errors",
      "no",
      ...flags,
    ];
    return toolkit
      ? [{ ...stage(tool, limitS, ["test-build"], [...command, cudaTests]), optional: tool !== "memcheck" }]
      : [];
  };
  const { num_attention_heads, num_key_value_heads, head_dim } = job.model;
  const attentionSizes = [
    job.attention.batch,
    job.attention.context,
    num_attention_heads,
    num_key_value_heads,
    head_dim,
  ];
  const attention = [join(buildFolder, "benchmarks/decode_attention"), ...attentionSizes.map(String)];
  const generations = Object.keys(job.logits.checkpoints).map((name) =>
    stage(`generate-${name}`, 60, ["library", "checkpoints"], engine("generate", name)),
  );
  const within = (part: Part, ...stages: Stage[]) => (parts.includes(part) ? stages : []);

  return [
    [
      stage("test-build", 150, [], ...buildTests(setup)),
      // On a GPU this is the build that a user's first run makes.
      stage("library", 150, toolkit ? [] : ["test-build"], engine("library")),
      ...within("logits", stage("checkpoints", 120, [], torch("checkpoints")), ...generations),
      ...within("kernels", stage("kernels", 60, ["test-build"], [cudaTests]), ...sanitized("memcheck", 150)),
    ],
    // It judges whichever checkpoints were generated from.
    within("logits", stage("logits", 60, ["checkpoints", "library"], torch("compare"))),
    ...within(
      "speed",
      stage("roofline", 30, [], torch("roofline")),
      stage("attention", 20, ["test-build"], attention),
      stage("single", 40, ["library"], engine("single")),
      stage("offline", 90, ["library"], engine("offline")),
      stage("transformers", 75, [], torch("generate")),
      stage("quantized", 40, ["library"], engine("quantized")),
    ).map((timed) => [timed]),
    // No initcheck: block copies and quantised attention move whole blocks or runs, unwritten tokens included.
    within("kernels", ...sanitized("racecheck", 300, ...OWN_KERNELS), ...sanitized("synccheck", 300, ...OWN_KERNELS)),
  ];
}
