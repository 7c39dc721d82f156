import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { cpus, homedir } from "node:os";
import { join, resolve } from "node:path";
import { packagePath } from "../../paths.ts";

export const SOURCE_FOLDER = packagePath("native");

function sourceFiles(): string[] {
  const inFolder = (folder: string) => readdirSync(join(SOURCE_FOLDER, folder)).map((name) => join(folder, name));
  return ["CMakeLists.txt", "api.cpp", ...["include", "model", "reference", "cpu"].flatMap(inFolder)].sort();
}

/** Virtual machines of one model name can differ in their instructions, and a home folder can be shared by many. */
function processor(): string {
  if (process.platform !== "linux") return cpus()[0]?.model ?? "";
  const lines = readFileSync("/proc/cpuinfo", "utf8").match(/^(model name|flags|Features|CPU part)\s*:.*$/gm);
  return [...new Set(lines)].join("\n");
}

/** Where the library for these sources, flags and processor is, or will be once built. */
export function libraryPath(): string {
  const { LLMBENCH_CACHE_DIR, XDG_CACHE_HOME, CXX, CXXFLAGS, LDFLAGS } = process.env;
  const hash = createHash("sha256");
  hash.update(JSON.stringify([process.platform, process.arch, processor(), CXX, CXXFLAGS, LDFLAGS]));
  for (const file of sourceFiles()) hash.update(file).update(readFileSync(join(SOURCE_FOLDER, file)));
  const cache = LLMBENCH_CACHE_DIR || join(XDG_CACHE_HOME || join(homedir(), ".cache"), "llmbench");
  return resolve(cache, `libllmbench-${hash.digest("hex").slice(0, 16)}.so`);
}
