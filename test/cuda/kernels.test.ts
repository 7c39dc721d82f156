import { expect, test } from "vitest";
import { allPassed, buildNative, run } from "../native/support.ts";

test("under the shim and both sanitizers, each kernel agrees with its reference", async () => {
  const folder = await buildNative("shim-asan", { LLMBENCH_BACKEND: "shim", LLMBENCH_SANITIZE: "address,undefined" });
  expect((await run(`${folder}/test/cuda/cuda_tests`, [])).trim().split("\n").at(-1)).toMatch(allPassed());
});
