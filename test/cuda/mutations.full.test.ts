import { spawnSync } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { allPassed, run } from "../native/support.ts";
import { buildKernelTests } from "./support.ts";

const SOURCE = "native/cuda/attention.cu";
const TILES = "native/cuda/attention_tiles.cuh";

const build = await buildKernelTests();

function replaceOnce(text: string, from: string, to: string): string {
  expect(text.split(from), `${from} must occur once`).toHaveLength(2);
  return text.replace(from, () => to);
}

/** Runs an attention test with `from` changed to `to` in a copy of `file`. Only the attention kernels are compiled again. */
async function testMutant(file: string, from: string, to: string) {
  const folder = scratchFolder();
  for (const each of [SOURCE, TILES]) cpSync(packagePath(each), join(folder, each));
  writeFileSync(join(folder, file), replaceOnce(readFileSync(packagePath(file), "utf8"), from, to));

  const commands = JSON.parse(readFileSync(join(build, "compile_commands.json"), "utf8"));
  const { command, directory } = commands.find((entry) => entry.file === packagePath(SOURCE));
  const [, flags, object] = /^(.*) -o (\S+)/.exec(command);
  const [mutant, program] = [join(folder, "attention.o"), join(folder, "cuda_tests")];
  // A wrong result or the shim must catch it, so the mutant has no sanitizer. That also compiles far sooner.
  const compile = `${flags} -O0 -fno-sanitize=all -iquote "${folder}/native" -c "${join(folder, SOURCE)}" -o "${mutant}"`;
  await run("sh", ["-c", compile]);

  const tests = join(build, "test/cuda");
  const link = readFileSync(join(tests, "CMakeFiles/cuda_tests.dir/link.txt"), "utf8").trim();
  const relink = replaceOnce(link, relative(tests, join(directory, object)), `"${mutant}"`);
  await run("sh", ["-c", `cd "${tests}" && ${replaceOnce(relink, "-o cuda_tests", `-o "${program}"`)}`]);
  return spawnSync(program, ["attention_agrees_on_ragged_steps"], { encoding: "utf8" });
}

test("a change that means nothing passes", async () => {
  const { stdout } = await testMutant(TILES, "work.task.block_table[block]", "work.task.block_table[block + 0]");
  expect(stdout.trim().split("\n").at(-1)).toMatch(allPassed());
});

test.each([
  [
    "a swapped fragment",
    TILES,
    "scores[tile][column], query[tile], key[0], key[1]",
    "scores[tile][column], query[tile], key[1], key[0]",
  ],
  ["a dropped barrier", SOURCE, "__syncthreads();  // this stage has arrived", "//"],
  // Downwards, and never before the start, so that every entry read is a real block.
  [
    "an off-by-one in the block table",
    TILES,
    "work.task.block_table[block]",
    "work.task.block_table[max(block - 1, 0)]",
  ],
])("%s fails the kernel tests", async (_, file, from, to) => {
  const { status, stdout } = await testMutant(file, from, to);
  expect(stdout).toMatch(/got \S+, expected \S+\nFAILED attention_agrees/);
  expect(status).toBe(1);
});

test("reading a block that has left its sliding window fails the kernel tests", async () => {
  const { status, stdout } = await testMutant(SOURCE, "max(earliest + 1 - in.window, 0) / 16 * 16", "0");
  expect(stdout).toMatch(/FAILED attention_agrees/);
  expect(status).toBe(1);
});
