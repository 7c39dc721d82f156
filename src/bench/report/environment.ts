import { availableParallelism, cpus, release, totalmem } from "node:os";
import { VERSION } from "../../version.ts";

/** The version and the machine that measured. It has no host or user name, since results get published. */
export function environment() {
  return {
    llmbench: VERSION,
    node: process.versions.node,
    os: `${process.platform} ${release()}`,
    arch: process.arch,
    cpu: cpus()[0]?.model ?? null,
    cores: availableParallelism(),
    memoryBytes: totalmem(),
  };
}
