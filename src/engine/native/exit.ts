import koffi from "koffi";

/** `process.exit` joins every thread first, so it never returns while one is stuck in native code. */
export function exitWithoutWaiting(status: number): void {
  koffi.load(null).func("void _exit(int status)")(status);
}
