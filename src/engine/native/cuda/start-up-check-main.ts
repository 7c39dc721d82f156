// The process that `startUpCheck` starts.
import { messageOf } from "../../../errors.ts";
import { FORMATS, loadAbi, OutOfMemory } from "../abi.ts";
import type { CheckAnswer } from "./start-up-check.ts";

function check(library: string, headSizes: number[]): CheckAnswer {
  try {
    const abi = loadAbi(library);
    // Both, since a checkpoint's format is not known until it has been downloaded.
    for (const format of ["bf16", "f16"] as const) {
      for (const headSize of headSizes) abi.selfCheck(FORMATS.indexOf(format), headSize);
    }
    return { kernels: abi.kernels(), freeBytes: abi.freeMemory(1) };
  } catch (error) {
    return { error: messageOf(error), outOfMemory: error instanceof OutOfMemory };
  }
}

const [library = "", ...headSizes] = process.argv.slice(2);
// With a callback, a parent that has gone is no error.
process.send?.(check(library, headSizes.map(Number)), () => {});
