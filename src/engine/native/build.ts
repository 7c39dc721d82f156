import { accessSync, constants, mkdirSync } from "node:fs";
import { dirname } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { CPU_RECIPE, isBuilt, libraryPath } from "./library-path.ts";
import { inspectToolchain, toolchainProblem } from "./toolchain.ts";

/** Refuses at once if the library is not built and cannot be. Gives its path if it is built. */
export async function checkToolchain(recipe = CPU_RECIPE): Promise<string | undefined> {
  if (process.platform === "win32") throw new InputError("The engine runs on Linux and macOS. On Windows, use WSL.");
  const library = libraryPath(recipe);
  if (isBuilt(library)) return library;
  const problem = toolchainProblem(await inspectToolchain());
  if (problem) throw new InputError(`The engine is compiled on first use, and that cannot be done here.\n${problem}`);
  try {
    mkdirSync(dirname(library), { recursive: true });
    accessSync(dirname(library), constants.W_OK);
  } catch (error) {
    throw new InputError(
      `The engine cannot be built in ${dirname(library)} (${messageOf(error)}). Set LLMBENCH_CACHE_DIR to a folder that you can write to.`,
    );
  }
  return undefined;
}

/** The path of the native library, which is built on first use. */
export async function ensureLibrary(onProgress?: ProgressListener, recipe = CPU_RECIPE): Promise<string> {
  const library = libraryPath(recipe);
  if (!isBuilt(library)) {
    await checkToolchain(recipe);
    const { compileOnce } = await import("./compile.ts");
    await compileOnce(library, recipe, onProgress);
  }
  return library;
}
