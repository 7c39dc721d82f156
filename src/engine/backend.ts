// Chooses between the GPU and the CPU, and refuses early what neither can run.
import { InputError } from "../errors.ts";
import { type MemoryPlan, planCpuMemory, planGpuMemory } from "./cache/sizing.ts";
import type { ResolvedOptions } from "./models/overrides.ts";
import { suitsFp8Gemm } from "./models/quantization.ts";
import type { Checkpoint, Model } from "./models/types.ts";
import { checkToolchain } from "./native/build.ts";
import type { Cuda } from "./native/cuda/find.ts";
import { asCudaProblem, CudaProblem, TOO_LITTLE_MEMORY } from "./native/cuda/problem.ts";
import { FP8_GEMM, listHeadSizes, startUpCheck } from "./native/cuda/start-up-check.ts";
import { DTYPE_FORMATS, notify, optionName } from "./options.ts";

export interface CpuBackend {
  name: "cpu";
  /** Why `auto` did not take the GPU. */
  problem: CudaProblem | undefined;
  /** If it is built already. */
  library: string | undefined;
}

export interface GpuBackend {
  name: "cuda";
  cuda: Cuda;
  /** What each GPU had free at the start-up check. */
  freeBytes: number;
  defaults: GpuDefaults;
}

/** The options that depend on the GPU. */
type GpuDefaults = Pick<ResolvedOptions, "maxBatchSize" | "fp8Gemms">;

export type Backend = CpuBackend | GpuBackend;

/** A GPU that has not yet been through the start-up check. */
type Candidate = CpuBackend | Pick<GpuBackend, "name" | "cuda">;

/** As in vLLM, a GPU with at least this much memory runs a larger batch by default, unless it is an A100. */
const LARGE_GPU = { bytes: 70 * 2 ** 30, maxBatchSize: 1024 };
/** Compute capabilities, times 10. Ada was the first with FP8 tensor cores. */
const [A100, ADA] = [80, 89];

export function chooseGpuDefaults(options: ResolvedOptions, bytes: number, architecture: number): GpuDefaults {
  const isLarge = bytes >= LARGE_GPU.bytes && architecture !== A100;
  return {
    ...(isLarge && { maxBatchSize: options.maxBatchSize ?? LARGE_GPU.maxBatchSize }),
    fp8Gemms: architecture >= ADA && process.env.LLMBENCH_CUDA_FP8 !== "0",
  };
}

/** Assumes 16-bit floats, the narrowest there are. A model that does not fit even then is refused before its download. */
function assumeSmallest({ graph, quantization, draft }: Model): Checkpoint {
  const smallestDraft = draft && { ...assumeSmallest(draft), maxPositions: draft.maxPositions };
  return { graph, quantization, format: "bf16", draft: smallestDraft };
}

export function planOnGpu(checkpoint: Checkpoint, options: ResolvedOptions, freeBytes: number): Promise<MemoryPlan> {
  return asCudaProblem(TOO_LITTLE_MEMORY, () => planGpuMemory(checkpoint, options, freeBytes));
}

async function chooseCpu(model: Model, options: ResolvedOptions, problem?: CudaProblem): Promise<CpuBackend> {
  planCpuMemory(assumeSmallest(model), options);
  return { name: "cpu", problem, library: await checkToolchain() };
}

/** Rethrows, unless `error` is a problem with the GPU and the CPU may be used instead. */
export async function fallBack(model: Model, options: ResolvedOptions, error: unknown): Promise<CpuBackend> {
  if (!(error instanceof CudaProblem)) throw error;
  if (options.backend === "cuda") {
    throw new InputError(`${optionName("backend")} is cuda, but the GPU cannot be used. ${error.message}`);
  }
  if (!error.expected) {
    notify(options, `Running on the CPU. ${error.message}\nSet ${optionName("backend")} to cpu to skip the GPU.`);
  }
  return chooseCpu(model, options, error);
}

/** Throws if `dtype` asks for what only the CPU has. */
export function checkGpuDtype({ dtype = "auto" }: ResolvedOptions): void {
  if (DTYPE_FORMATS[dtype] !== "f32") return;
  const message = `${optionName("dtype")} is ${dtype}, and the GPU computes only in bfloat16 or float16.`;
  throw new CudaProblem("float32 needs the CPU", message);
}

/** Decides as far as is possible without building anything. */
export async function chooseBackend(model: Model, options: ResolvedOptions): Promise<Candidate> {
  if (options.backend === "cpu") return chooseCpu(model, options);
  try {
    const { findCuda } = await import("./native/cuda/find.ts");
    const cuda = await findCuda();
    const { device } = cuda;
    checkGpuDtype(options);
    if (device && device.deviceCount < (options.tp ?? 1)) {
      const fix = "Lower it, or show more GPUs in CUDA_VISIBLE_DEVICES.";
      throw new CudaProblem(
        "too few GPUs",
        `${optionName("tp")} is ${options.tp}, but CUDA sees only ${device.deviceCount}. ${fix}`,
      );
    }
    if (device) await planOnGpu(assumeSmallest(model), options, device.totalBytes);
    return { name: "cuda", cuda };
  } catch (error) {
    return fallBack(model, options, error);
  }
}

/** FP8 GEMMs are checked in a process of their own, so that even a crash costs only them. */
async function confirmFp8Gemms(library: string, model: Model, options: ResolvedOptions): Promise<boolean> {
  if (!model.quantization?.declared.some(suitsFp8Gemm)) return false;
  try {
    await startUpCheck(library, [FP8_GEMM]);
    return true;
  } catch (error) {
    if (!(error instanceof CudaProblem)) throw error;
    notify(options, `FP8 GEMMs are off, so activations stay in 16 bits. ${error.message}`);
    return false;
  }
}

/** Builds the CUDA library and tries it on the GPU. The weights are not needed, so a refusal spares their download. */
export async function confirmBackend(backend: Candidate, model: Model, options: ResolvedOptions): Promise<Backend> {
  if (backend.name === "cpu") return backend;
  const { onProgress } = options;
  const report = (done: number) =>
    onProgress?.({ label: "Checking the GPU", done, total: 1, unit: "steps", finished: done === 1 });
  await backend.cuda.build(onProgress);
  report(0);
  const headSizes = listHeadSizes([...model.graph.ops, ...(model.draft?.graph.ops ?? [])]);
  const { library } = backend.cuda;
  const { freeBytes, kernels } = await startUpCheck(library, headSizes).finally(() => report(1));
  const defaults = chooseGpuDefaults(options, freeBytes, Number(kernels.replace("sm_", "")));
  defaults.fp8Gemms &&= await confirmFp8Gemms(library, model, options);
  await planOnGpu(assumeSmallest(model), { ...options, ...defaults }, freeBytes);
  return { ...backend, freeBytes, defaults };
}
