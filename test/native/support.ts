import { execFile } from "node:child_process";
import { availableParallelism } from "node:os";
import { promisify } from "node:util";
import { packagePath } from "../../src/paths.ts";

/** Rejects with all that the command printed, which is where a sanitizer or a failed check explains itself. */
export async function run(command, args) {
  const { stdout } = await promisify(execFile)(command, args, { maxBuffer: 2 ** 26 }).catch((error) => {
    throw new Error(`${error.message}\n${error.stdout}`);
  });
  return stdout;
}

/** Each variant keeps a folder of its own, so a second run rebuilds only what changed. */
export async function buildNative(name, settings) {
  const folder = packagePath("build", `native-${name}`);
  const definitions = Object.entries({
    LLMBENCH_TESTS: "ON",
    LLMBENCH_WERROR: process.env.CI ? "ON" : "OFF",
    ...settings,
  });
  await run("cmake", [
    "-S",
    packagePath("native"),
    "-B",
    folder,
    ...definitions.map(([key, value]) => `-D${key}=${value}`),
  ]);
  await run("cmake", ["--build", folder, "--parallel", String(availableParallelism())]);
  return folder;
}

export const buildNativeTests = async (name, settings) => `${await buildNative(name, settings)}/test/native_tests`;

/** Resolves to the last line that they print. */
export async function runNativeTests(name, settings, launcher = []) {
  const [command, ...args] = [...launcher, await buildNativeTests(name, settings)];
  return (await run(command, args)).trim().split("\n").at(-1);
}

export const allPassed = (kernels = "\\w+") => new RegExp(`^${kernels}: [1-9]\\d* passed, 0 failed$`);
