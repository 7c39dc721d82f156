import { InputError } from "../errors.ts";
import type { Model } from "./models/types.ts";
import { checkToolchain } from "./native/build.ts";
import { type Cuda, findCuda } from "./native/cuda/find.ts";
import { asCudaProblem, CudaProblem, TOO_LITTLE_MEMORY } from "./native/cuda/problem.ts";
import { startUpCheck } from "./native/cuda/start-up-check.ts";
import { notify, optionName } from "./options.ts";
import { type Plan, planCpu, planGpu, type SizedOptions } from "./plan.ts";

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
  plan: Plan;
}

export type Backend = CpuBackend | GpuBackend;

/** A GPU has no plan until it has been tried. */
type Candidate = CpuBackend | Omit<GpuBackend, "plan">;

async function cpu(model: Model, options: SizedOptions, problem?: CudaProblem): Promise<CpuBackend> {
  // No checkpoint is narrower than 16 bits, so what does not fit so is refused before its weights are downloaded.
  planCpu(model.spec, options, "bf16");
  return { name: "cpu", problem, library: await checkToolchain() };
}

/** Rethrows, unless `error` is a problem with the GPU and the CPU may stand in. */
export async function fallBack(model: Model, options: SizedOptions, error: unknown): Promise<CpuBackend> {
  if (!(error instanceof CudaProblem)) throw error;
  if (options.backend === "cuda") {
    throw new InputError(`${optionName("backend")} is cuda, but the GPU cannot be used. ${error.message}`);
  }
  if (!error.expected) {
    notify(options, `Running on the CPU. ${error.message}\nSet ${optionName("backend")} to cpu to skip the GPU.`);
  }
  return cpu(model, options, error);
}

/** Decides as far as is possible without building anything. */
export async function chooseBackend(model: Model, options: SizedOptions): Promise<Candidate> {
  if (options.backend === "cpu") return cpu(model, options);
  try {
    const cuda = await findCuda();
    const { card } = cuda;
    if (card && card.deviceCount < (options.tp ?? 1)) {
      const fix = "Lower it, or show more cards in CUDA_VISIBLE_DEVICES.";
      throw new CudaProblem(
        "too few GPUs",
        `${optionName("tp")} is ${options.tp}, but CUDA sees only ${card.deviceCount}. ${fix}`,
      );
    }
    if (card) await asCudaProblem(TOO_LITTLE_MEMORY, () => planGpu(model.spec, options, card.totalBytes));
    return { name: "cuda", cuda };
  } catch (error) {
    return fallBack(model, options, error);
  }
}

/** Builds a CUDA library and tries it on the card. The weights are not needed, so a refusal spares their download. */
export async function confirmBackend(backend: Candidate, model: Model, options: SizedOptions): Promise<Backend> {
  if (backend.name === "cpu") return backend;
  const { onProgress } = options;
  const report = (done: number) =>
    onProgress?.({ label: "Checking the GPU", done, total: 1, unit: "steps", finished: done === 1 });
  await backend.cuda.build(onProgress);
  report(0);
  const { freeBytes } = await startUpCheck(backend.cuda.library, model.spec.headSize).finally(() => report(1));
  return { ...backend, plan: await asCudaProblem(TOO_LITTLE_MEMORY, () => planGpu(model.spec, options, freeBytes)) };
}
