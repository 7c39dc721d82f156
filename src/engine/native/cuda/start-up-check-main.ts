// The process that `startUpCheck` starts.
import { messageOf } from "../../../errors.ts";
import { FORMATS, freeMemory, loadAbi, OutOfMemory } from "../abi.ts";
import type { CheckAnswer } from "./start-up-check.ts";

function check(library: string, headSize: number): CheckAnswer {
  try {
    const abi = loadAbi(library);
    // Both, since a checkpoint's format is not known until it has been downloaded.
    for (const format of ["bf16", "f16"] as const) abi.selfCheck(FORMATS.indexOf(format), headSize);
    return { kernels: abi.kernels(), freeBytes: freeMemory(abi) };
  } catch (error) {
    return { error: messageOf(error), outOfMemory: error instanceof OutOfMemory };
  }
}

const [library = "", headSize] = process.argv.slice(2);
// With a callback, a parent that has gone is no error.
process.send?.(check(library, Number(headSize)), () => {});
