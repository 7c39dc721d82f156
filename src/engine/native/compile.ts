import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp, readdir, rename, rm, writeFile } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { lock } from "proper-lockfile";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { type Recipe, SOURCE_FOLDER } from "./library-path.ts";

/** Runs CMake, passing on each line that it prints. Resolves to whether it succeeded. */
async function cmake(args: string[], onLine: (line: string) => void): Promise<boolean> {
  const child = spawn("cmake", args, { stdio: ["ignore", "pipe", "pipe"] });
  const follow = async (input: Readable) => {
    for await (const line of createInterface({ input })) onLine(line);
  };
  try {
    const [[status]] = await Promise.all([once(child, "close"), follow(child.stdout), follow(child.stderr)]);
    return status === 0;
  } finally {
    child.kill(); // it is still running if `onLine` threw
  }
}

/** A compiler that outlived a killed run may still be writing there, hence the retries. */
function remove(folder: string): Promise<void> {
  return rm(folder, { recursive: true, force: true, maxRetries: 5 });
}

/** Each build has a folder of its own, so that nothing left by an interrupted one can get into it. */
async function freshBuildFolder(library: string): Promise<string> {
  const prefix = `${library}.build-`;
  const siblings = (await readdir(dirname(library))).map((name) => join(dirname(library), name));
  await Promise.all(siblings.filter((path) => path.startsWith(prefix)).map(remove));
  return mkdtemp(prefix);
}

async function compile(library: string, recipe: Recipe, report: (percent: number) => void): Promise<void> {
  const folder = await freshBuildFolder(library);
  const log: string[] = [];
  const onLine = (line: string): void => {
    log.push(line);
    const percent = /^\[ *(\d+)%\]/.exec(line)?.[1];
    if (percent !== undefined) report(Math.min(Number(percent), 99));
  };
  const definitions = Object.entries(recipe.definitions).map(([name, value]) => `-D${name}=${value}`);
  try {
    const built =
      (await cmake(["-S", SOURCE_FOLDER, "-B", folder, ...definitions], onLine)) &&
      (await cmake(["--build", folder, "--parallel", String(availableParallelism())], onLine));
    if (built) return await rename(join(folder, "libllmbench.so"), library);
  } finally {
    await remove(folder);
  }
  await writeFile(`${library}.log`, log.join("\n"));
  const firstError = log.findIndex((line) => /\berror\b/i.test(line));
  const excerpt = (firstError < 0 ? log.slice(-8) : log.slice(firstError, firstError + 8)).join("\n");
  throw new InputError(`${recipe.failure} The whole log is in ${library}.log\n${excerpt}`);
}

/** Builds `library` unless another process does so first, in which case it waits for that one. */
export async function compileOnce(
  library: string,
  recipe: Recipe,
  onProgress: ProgressListener | undefined,
): Promise<void> {
  const report = (done: number) =>
    onProgress?.({ label: recipe.label, done, total: 100, unit: "steps", finished: done === 100 });
  report(0);
  const release = await lock(library, {
    realpath: false,
    // A holder keeps its lock fresh, so this waits for a live build alone, and for half an hour at most.
    retries: { retries: 7200, factor: 1, minTimeout: 250 },
    stale: 30_000,
    // The library appears by one rename, so losing the lock can fail this build but cannot spoil another.
    onCompromised: () => {},
  });
  try {
    if (!existsSync(library)) await compile(library, recipe, report);
  } finally {
    await release();
  }
  report(100);
}
