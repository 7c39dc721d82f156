import { execFile } from "node:child_process";
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { promisify } from "node:util";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { ensureLibrary } from "../../../src/engine/native/build.ts";
import { libraryPath } from "../../../src/engine/native/library-path.ts";
import { packagePath } from "../../../src/paths.ts";
import { tinyModel } from "../../support/tiny-model.ts";

let folder = "";
beforeEach(() => {
  folder = mkdtempSync(join(tmpdir(), "llmbench build "));
});
afterEach(() => {
  vi.unstubAllEnvs();
  rmSync(folder, { recursive: true });
});

async function llmbench(args, env) {
  const options = { env: { ...process.env, LLMBENCH_CACHE_DIR: join(folder, "cache"), ...env } };
  const run = promisify(execFile)(process.execPath, [packagePath("bin/llmbench.js"), ...args], options);
  const { code = 0, stdout, stderr } = await run.catch((error) => error);
  return { code, stdout, stderr };
}

const generate = (env) => llmbench(["generate", tinyModel("llama3"), "Hi", "--max-tokens", "2"], env);

/** Puts a script in CMake's place. `onBuild` runs for `cmake --build`, with the build folder in $2. */
function withCmake(onBuild) {
  const bin = join(folder, "bin");
  mkdirSync(bin);
  writeFileSync(join(bin, "cmake"), `#!/bin/sh\nif [ "$1" = --build ]; then ${onBuild}; fi\n`, { mode: 0o755 });
  return { PATH: `${bin}:${process.env.PATH}` };
}

test("a missing compiler is named, with the fix, by a run and by doctor", async () => {
  const run = await generate({ PATH: folder });
  expect(run).toMatchObject({ code: 2, stderr: expect.stringMatching(/No C\+\+ compiler was found.*Install what/s) });
  const doctor = await llmbench(["doctor"], { CXX: "/no/such/c++" });
  expect(doctor).toMatchObject({ code: 1, stdout: expect.stringContaining("Point CXX at") });
});

test("doctor builds nothing, and names the kernels of a library that is built", async () => {
  expect(await llmbench(["doctor"], {})).toMatchObject({ code: 0, stdout: expect.stringContaining("not built yet") });
  expect(readdirSync(join(folder, "cache"))).toEqual([]);
  const built = await llmbench(["doctor"], { LLMBENCH_CACHE_DIR: process.env.LLMBENCH_CACHE_DIR });
  expect(built.stdout).toMatch(/Engine +(avx2|avx512|neon|portable) kernels/);
});

test("a cache folder that cannot be made is named", async () => {
  writeFileSync(join(folder, "cache"), "");
  expect(await generate({})).toMatchObject({ code: 2, stderr: expect.stringContaining("Set LLMBENCH_CACHE_DIR") });
});

test("a failed build shows its first error and leaves only its log", async () => {
  const run = await generate(withCmake("echo noise; echo 'a.cpp:1: error: broken'; exit 1"));
  expect(run).toMatchObject({ code: 2, stderr: expect.stringMatching(/did not build.*\na.cpp:1: error: broken/) });
  expect(readdirSync(join(folder, "cache"))).toEqual([expect.stringMatching(/\.log$/)]);
});

test("where there is no Make, CMake is told to use Ninja", async () => {
  const bin = join(folder, "bin");
  mkdirSync(bin);
  const script = `#!/bin/sh\n[ "$1" = --version ] || { echo "error: $*"; exit 1; }\n`;
  for (const tool of ["cmake", "c++", "ninja"]) writeFileSync(join(bin, tool), script, { mode: 0o755 });
  expect((await generate({ PATH: bin, CXX: "", CMAKE_GENERATOR: "" })).stderr).toMatch(/error: -S .* -GNinja/);
});

test("first runs at the same time share one build", async () => {
  const builds = join(folder, "builds");
  const env = withCmake(
    `echo built >> '${builds}'; sleep 1; mkdir -p "$2"; cp '${await ensureLibrary()}' "$2/libllmbench.so"`,
  );
  const runs = await Promise.all([generate(env), generate(env), generate(env)]);
  expect(runs.map((run) => run.code)).toEqual([0, 0, 0]);
  expect(readFileSync(builds, "utf8")).toBe("built\n");
});

test.each([
  ["cut short", (bytes) => bytes.subarray(0, 20_000)],
  ["zeroed in the middle", (bytes) => bytes.fill(0, 20_000, 90_000)],
])("a cached library that is %s is built again", async (_, damage) => {
  const sound = await ensureLibrary();
  const env = withCmake(`cp '${sound}' "$2/libllmbench.so"`);
  await generate(env);
  const cached = join(folder, "cache", basename(sound));
  writeFileSync(cached, damage(readFileSync(cached)));
  expect(await llmbench(["doctor"], env)).toMatchObject({ code: 0, stdout: expect.stringContaining("not built yet") });
  expect(await generate(env)).toMatchObject({ code: 0 });
  expect(readFileSync(cached).equals(readFileSync(sound))).toBe(true);
});

test("a listener that throws fails the build's caller, and no build folder stays, an interrupted one's included", async () => {
  vi.stubEnv("PATH", withCmake("echo '[ 50%] Building'").PATH);
  vi.stubEnv("LLMBENCH_CACHE_DIR", join(folder, "cache"));
  mkdirSync(`${libraryPath()}.build-killed`, { recursive: true });
  const listener = ({ done }) => {
    if (done === 50) throw new Error("the listener's own");
  };
  await expect(ensureLibrary(listener)).rejects.toThrow("the listener's own");
  expect(readdirSync(join(folder, "cache"))).toEqual([]);
});
