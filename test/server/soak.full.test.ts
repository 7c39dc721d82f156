import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";

test("a short soak at 1,000 concurrency loses no request, and leaves the server idle", async () => {
  const args = ["--import", "tsx", "benchmarks/serve/soak.ts", "--requests", "4000"];
  const { stdout } = await promisify(execFile)(process.execPath, args, { cwd: packagePath() });
  expect(stdout).toMatch(/^4000 of 4000 requests answered whole in \d+ s; [1-9]\d+ more hung up/);
});
