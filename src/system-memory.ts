// How much memory this process can still take.
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { availableParallelism, freemem } from "node:os";
import { InputError } from "./errors.ts";

/** Address space that is reserved later and hardly touched: workers' code ranges, malloc arenas and weight arenas. */
const RESERVED_LATER_BYTES = 1.2e9;
/** Below this, V8 may abort the process when a worker thread starts. */
const MIN_ADDRESS_SPACE_KB = 3_500_000;
const THREAD_STACK_BYTES = 8 * 2 ** 20;

/** A soft limit in bytes, such as `ulimit -v` sets. Only Linux enforces these. */
export function readMemoryLimit(name: "address space" | "data size"): number {
  if (process.platform !== "linux") return Number.POSITIVE_INFINITY;
  const limit = new RegExp(`^Max ${name} +(\\d+)`, "m").exec(readFileSync("/proc/self/limits", "utf8"))?.[1];
  return Number(limit ?? Number.POSITIVE_INFINITY);
}

/** Call it before starting worker threads. */
export function checkAddressSpace(): void {
  const limitKb = readMemoryLimit("address space") / 1024;
  if (limitKb >= MIN_ADDRESS_SPACE_KB) return;
  throw new InputError(
    `\`ulimit -v\` is ${limitKb}, and llmbench's threads need at least ${MIN_ADDRESS_SPACE_KB}. Raise it.`,
  );
}

/** These limits count memory that is mapped, touched or not, and the KV cache is mapped whole. */
function countBytesUnder(limit: number, usageField: "VmSize" | "VmData", reservedBytes: number): number {
  if (limit === Number.POSITIVE_INFINITY) return limit;
  const usedKb = new RegExp(`^${usageField}:\\s+(\\d+)`, "m").exec(readFileSync("/proc/self/status", "utf8"))?.[1];
  return limit - 1024 * Number(usedKb) - reservedBytes - THREAD_STACK_BYTES * availableParallelism();
}

/** `os.freemem()` on macOS leaves out the pages that the system reclaims on demand, which are most of them. */
export function parseVmStat(output: string): number {
  const read = (pattern: RegExp) => Number(pattern.exec(output)?.[1] ?? 0);
  const pages = read(/Pages free: +(\d+)/) + read(/Pages inactive: +(\d+)/) + read(/Pages speculative: +(\d+)/);
  return pages * read(/page size of (\d+) bytes/);
}

/** The least that the machine, the container and the process's own limits allow. */
export function availableMemory(): number {
  const inMachine =
    process.platform === "darwin" ? parseVmStat(execFileSync("/usr/bin/vm_stat", { encoding: "utf8" })) : freemem();
  const inContainer = (process.constrainedMemory() || Number.POSITIVE_INFINITY) - process.memoryUsage.rss();
  const inAddressSpace = countBytesUnder(readMemoryLimit("address space"), "VmSize", RESERVED_LATER_BYTES);
  const inDataSize = countBytesUnder(readMemoryLimit("data size"), "VmData", RESERVED_LATER_BYTES / 2);
  return Math.max(Math.min(inMachine, inContainer, inAddressSpace, inDataSize), 0);
}
