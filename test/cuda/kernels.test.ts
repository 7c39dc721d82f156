import { expect, test } from "vitest";
import { allPassed, run } from "../native/support.ts";
import { buildKernelTests } from "./support.ts";

test("under the shim and both sanitizers, each kernel agrees with its reference", async () => {
  const printed = await run(`${await buildKernelTests()}/test/cuda/cuda_tests`, []);
  expect(printed.trim().split("\n").at(-1)).toMatch(allPassed());
});
