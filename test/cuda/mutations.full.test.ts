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
const SOURCE_OF_HEADER = { [TILES]: SOURCE, "native/cuda/logit_row.cuh": "native/cuda/sampler.cu" };

const build = await buildKernelTests();

function replaceOnce(text: string, from: string, to: string): string {
  expect(text.split(from), `${from} must occur once`).toHaveLength(2);
  return text.replace(from, () => to);
}

/** Runs a test with `from` changed to `to` in a copy of `file`. Only one source is compiled again. */
async function testMutant(file: string, from: string, to: string, name = "attention_agrees_on_ragged_steps") {
  const source = SOURCE_OF_HEADER[file] ?? file;
  const folder = scratchFolder();
  for (const each of [source, file]) cpSync(packagePath(each), join(folder, each));
  writeFileSync(join(folder, file), replaceOnce(readFileSync(packagePath(file), "utf8"), from, to));

  const commands = JSON.parse(readFileSync(join(build, "compile_commands.json"), "utf8"));
  const { command, directory } = commands.find((entry) => entry.file === packagePath(source));
  const [, flags, object] = /^(.*) -o (\S+)/.exec(command);
  const [mutant, program] = [join(folder, "mutant.o"), join(folder, "cuda_tests")];
  // A wrong result or the shim must catch it, so the mutant has no sanitizer. That also compiles far sooner.
  const compile = `${flags} -O0 -w -fno-sanitize=all -iquote "${folder}/native" -c "${join(folder, source)}" -o "${mutant}"`;
  await run("sh", ["-c", compile]);

  const tests = join(build, "test/cuda");
  const link = readFileSync(join(tests, "CMakeFiles/cuda_tests.dir/link.txt"), "utf8").trim();
  const relink = replaceOnce(link, relative(tests, join(directory, object)), `"${mutant}"`);
  await run("sh", ["-c", `cd "${tests}" && ${replaceOnce(relink, "-o cuda_tests", `-o "${program}"`)}`]);
  return spawnSync(program, [name], { encoding: "utf8" });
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

test.each([
  [
    "attention.cu",
    "state.row_max[tile][half] + log2f(sum)",
    "state.row_max[tile][half]",
    "short_chunks_that_are_split",
  ],
  ["attention_plan.cpp", "first * task.split_count", "first", "short_chunks_that_are_split"],
  ["attention_plan.cpp", "decodes_per_wave_ * per_task", "decodes_per_wave_", "attention_plans"],
  ["attention_plan.cpp", " + short_merges,", " + 0 * short_merges,", "drafts_are_verified"],
  ["attention_plan.cpp", "int row = rows;", "int row = int(chunks.size());", "drafts_are_verified"],
  ["logit_row.cuh", "atomicAdd(&high[bin], 1u)", "atomicAdd(&high[bin], 0u)", "sampling_agrees"],
  ["logit_row.cuh", "shift == 0 ||", "shift == kDigitBits ||", "differ_in_their_last_bit"],
  ["tiled_gemm.cu", "steps * int(blockIdx.z + 1) / in.splits", "begin + steps / in.splits", "quantized_gemms_agree"],
  ["tiled_gemm.cu", "pair.y * scale", "pair.x * scale", "every_code_is_decoded"],
  ["linear.cpp", "nullptr, gemm.bias, rows", "nullptr, nullptr, rows", "quantized_gemms_agree"],
  [
    "linear.cpp",
    "    cublas_.run(gemm);\n    if",
    "    if (gemm.rows > 0) cublas_.run(gemm);\n    if",
    "dequantizes_by_plans",
  ],
  ["linear.cpp", "gemm.out_format = LB_BF16;", "", "fp8_gemms_agree"],
  ["cublas_gemm.cpp", "gemm.is_fp8 ? kFp8Multiple : 1", "1", "fp8_gemms_agree"],
  ["gemm_scaling.cu", "piece / 8 * 8 + piece % 4 * 2 + piece / 4 % 2", "piece", "fp8_gemms_agree"],
  ["gemm_scaling.cu", "float largest = kLeastFp8Range;", "float largest = 0;", "fp8_gemms_agree"],
])("in %s, a mistake in `%s` fails the kernel tests", async (file, from, to, name) => {
  const { status, stdout } = await testMutant(`native/cuda/${file}`, from, to, name);
  expect(stdout).toMatch(new RegExp(`FAILED \\w*${name}`));
  expect(status).toBe(1);
});
