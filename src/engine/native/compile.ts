import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readdir, rename, rm, writeFile } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { lock } from "proper-lockfile";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { checksumPath, computeChecksum, isBuilt, type Recipe, SOURCE_FOLDER } from "./library-path.ts";
import { chooseGenerator } from "./toolchain.ts";

const WAIT_LABEL = "Another process is building the engine";
const LONGEST_WAIT_MS = 1_800_000;
const RETRY_MS = 250;

/** Runs CMake, passing on each line that it prints. Resolves to whether it succeeded. */
async function cmake(args: string[], onLine: (line: string) => void): Promise<boolean> {
  // Ninja then counts its progress as Make does.
  const env = { ...process.env, NINJA_STATUS: "[%p] " };
  const child = spawn("cmake", args, { env, stdio: ["ignore", "pipe", "pipe"] });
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
  const generator = await chooseGenerator();
  if (generator) definitions.push(`-G${generator}`);
  try {
    const built =
      (await cmake(["-S", SOURCE_FOLDER, "-B", folder, ...definitions], onLine)) &&
      (await cmake(["--build", folder, "--parallel", String(availableParallelism())], onLine));
    if (built) {
      const output = join(folder, "libllmbench.so");
      await writeFile(checksumPath(library), computeChecksum(output));
      return await rename(output, library);
    }
  } finally {
    await remove(folder);
  }
  await writeFile(`${library}.log`, log.join("\n"));
  const firstError = log.findIndex((line) => /\berror\b/i.test(line));
  const excerpt = (firstError < 0 ? log.slice(-8) : log.slice(firstError, firstError + 8)).join("\n");
  throw new InputError(`${recipe.failure} The whole log is in ${library}.log\n${excerpt}`);
}

function lockOn(library: string, retries: number): Promise<() => Promise<void>> {
  return lock(library, {
    realpath: false,
    retries: { retries, factor: 1, minTimeout: RETRY_MS },
    // A holder keeps its lock fresh, so only a live build is waited for.
    stale: 30_000,
    // The library appears by one rename, so losing the lock can fail this build but cannot spoil another.
    onCompromised: () => {},
  });
}

/** Builds `library` unless another process does so first, in which case it waits for that one. */
export async function compileOnce(
  library: string,
  recipe: Recipe,
  onProgress: ProgressListener | undefined,
): Promise<void> {
  const reporter = (label: string, total: number) => (done: number) =>
    onProgress?.({ label, done, total, unit: "steps", finished: done === total });
  const [reportWait, reportBuild] = [reporter(WAIT_LABEL, 1), reporter(recipe.label, 100)];
  let hasWaited = false;
  const release = await lockOn(library, 0).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ELOCKED") throw error;
    hasWaited = true;
    reportWait(0);
    return lockOn(library, LONGEST_WAIT_MS / RETRY_MS);
  });
  try {
    if (hasWaited) reportWait(1);
    if (isBuilt(library)) return;
    reportBuild(0);
    await compile(library, recipe, reportBuild);
    reportBuild(100);
  } finally {
    await release();
  }
}
