import { execFileSync } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { scratchFolder } from "../../bench/support.ts";

/** Compiles a driver into `folder`. Gives the environment of a machine with one H100, for a child process. */
export function fakeDriver(folder: string) {
  const source = join(import.meta.dirname, "fake-libcuda.cpp");
  execFileSync("c++", ["-shared", "-fPIC", source, "-o", join(folder, "libcuda.so.1")]);
  return {
    LD_LIBRARY_PATH: folder,
    CUDA_VISIBLE_DEVICES: undefined,
    FAKE_STATUS: "0",
    FAKE_DRIVER: "12080",
    FAKE_DEVICES: "1",
    FAKE_CAPABILITY: "90",
    FAKE_BYTES: "85000000000",
  };
}

export function script(folder: string, name: string, body: string): string {
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, name), `#!/bin/sh\n${body}\n`, { mode: 0o755 });
  return join(folder, name);
}

/** A toolkit that can say what it is, and no more. It lasts for the current test. */
export function fakeToolkit(release = "12.8", { cublas = true } = {}) {
  const root = scratchFolder();
  const banner = `Cuda compilation tools, release ${release}, V${release}.93`;
  const body = `if [ "$1" = --version ]; then echo "${banner}"; else printf 'sm_75\\nsm_80\\nsm_86\\nsm_90\\n'; fi`;
  mkdirSync(join(root, "lib64"));
  if (cublas) writeFileSync(join(root, "lib64/libcublasLt.so"), "");
  return { root, nvcc: script(join(root, "bin"), "nvcc", body) };
}
