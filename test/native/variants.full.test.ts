import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { allPassed, buildNativeTests, runNativeTests } from "./support.ts";

const runs = (command, args, input = "") => spawnSync(command, args, { input }).status === 0;
const onX86 = test.runIf(process.arch === "x64");
/** With a sanitizer, optimising further takes longer than it saves. */
const QUICK_BUILD = { CMAKE_CXX_FLAGS_RELEASE: "-O1" };

test("the native tests pass on this processor", async () => {
  expect(await runNativeTests("host", {})).toMatch(allPassed());
});

test("AddressSanitizer and UndefinedBehaviorSanitizer find nothing", async () => {
  // Only Zen 4 and 5 use Winograd's product, so this build makes any x86 test it.
  const settings = { ...QUICK_BUILD, LLMBENCH_SANITIZE: "address,undefined", CMAKE_CXX_FLAGS: "-DLB_FORCE_WINOGRAD" };
  expect(await runNativeTests("asan", settings)).toMatch(allPassed());
});

test("ThreadSanitizer finds nothing", async () => {
  // Older runtimes cannot map their shadow memory where the kernel randomises addresses widely.
  const launcher = runs("setarch", ["-R", "true"]) ? ["setarch", "-R"] : [];
  expect(await runNativeTests("tsan", { ...QUICK_BUILD, LLMBENCH_SANITIZE: "thread" }, launcher)).toMatch(allPassed());
});

onX86("the portable kernels pass on a baseline processor", async () => {
  expect(await runNativeTests("portable", { LLMBENCH_TARGET: "-march=x86-64" })).toMatch(allPassed("portable"));
});

// Each has its own way to multiply bytes.
onX86.for([
  ["avx2", "x86-64-v3", "avx2"],
  ["avx512", "x86-64-v4", "avx512bw"],
])("the %s kernels pass without VNNI", async ([kernels, level, flag], context) => {
  const flags = readFileSync("/proc/cpuinfo", "utf8");
  context.skip(!flags.includes(` ${flag}`), `this processor has no ${flag}`);
  context.skip(!flags.includes("vnni"), "this processor's own build is the same");
  expect(await runNativeTests(level, { LLMBENCH_TARGET: `-march=${level}` })).toMatch(allPassed(kernels));
});

onX86("the AVX-512 kernels compile for the real instructions, and pass under SIMDe", async (context) => {
  context.skip(!runs("c++", ["-E", "-xc++", "-"], "#include <simde/simde-common.h>"), "needs libsimde-dev");
  context.skip(readFileSync("/proc/cpuinfo", "utf8").includes(" avx512f"), "they run on this processor itself");
  await buildNativeTests("avx512", { LLMBENCH_TARGET: "-march=icelake-server", LLMBENCH_TESTS: "OFF" });
  const emulated = { LLMBENCH_TARGET: "-march=native -DLB_EMULATE_AVX512 -Wno-psabi" };
  expect(await runNativeTests("simde", emulated)).toMatch(allPassed("avx512"));
});

onX86("the NEON kernels pass under qemu", async (context) => {
  const present = ["aarch64-linux-gnu-g++", "qemu-aarch64"].every((tool) => runs(tool, ["--version"]));
  context.skip(!present, "needs g++-aarch64-linux-gnu and qemu-user");
  const cross = {
    CMAKE_SYSTEM_NAME: "Linux",
    CMAKE_CXX_COMPILER: "aarch64-linux-gnu-g++",
    LLMBENCH_TARGET: "-march=armv8.2-a+dotprod",
  };
  const launcher = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"];
  expect(await runNativeTests("neon", cross, launcher)).toMatch(allPassed("neon"));
});
