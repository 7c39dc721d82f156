import { readMemoryLimit } from "../system-memory.ts";

/** 64 MiB is far more than an HTTP parser needs. */
const SMALL_WASM_FLAGS = ["--disable-wasm-trap-handler", "--wasm-max-mem-pages=1024"];
const F_SETFD = 2;

/**
 * V8 reserves 10 GB of address space for each WebAssembly instance, and undici parses HTTP in one for each thread. Only
 * flags at start-up change that, so under `ulimit -v` the process replaces itself with one that has them.
 */
export async function restartIfAddressSpaceIsLimited(): Promise<void> {
  if (readMemoryLimit("address space") === Number.POSITIVE_INFINITY) return;
  if (SMALL_WASM_FLAGS.every((flag) => process.execArgv.includes(flag))) return;
  const libc = (await import("koffi")).default.load(null);
  // Node marks stdin, stdout and stderr close-on-exec.
  for (const descriptor of [0, 1, 2]) libc.func("int fcntl(int, int, int)")(descriptor, F_SETFD, 0);
  const argv = [process.execPath, ...SMALL_WASM_FLAGS, ...process.execArgv, ...process.argv.slice(1), null];
  libc.func("int execv(const char *, const char **)")(process.execPath, argv);
  throw new Error(`Could not restart under \`ulimit -v\`. Raise it, or run node with ${SMALL_WASM_FLAGS.join(" ")}.`);
}
