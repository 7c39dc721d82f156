import { expect, test } from "vitest";
import { allPassed, runNativeTests } from "./support.ts";

test("the native tests pass on this processor", { timeout: 600_000 }, async () => {
  expect(await runNativeTests("host", {})).toMatch(allPassed());
});
