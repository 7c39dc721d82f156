import { InputError } from "../../../errors.ts";

export const TOO_LITTLE_MEMORY = "too little GPU memory";

/** Why the GPU cannot be used. The message gives the cause and the fix; `summary` is the cause in a few words. */
export class CudaProblem extends InputError {
  readonly summary: string;
  /** The machine has no GPU, or the user has hidden it, so the fallback to the CPU needs no notice. */
  readonly expected: boolean;

  constructor(summary: string, message: string, { expected = false } = {}) {
    super(message);
    this.summary = summary;
    this.expected = expected;
  }
}

/** Makes a refusal by `work` a reason not to use the GPU. */
export async function asCudaProblem<T>(summary: string, work: () => T | Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw error instanceof InputError ? new CudaProblem(summary, error.message) : error;
  }
}
