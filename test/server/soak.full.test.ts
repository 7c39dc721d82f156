import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";

function soak(options: string, env = process.env) {
  const args = ["--import", "tsx", "benchmarks/serve/soak.ts", ...options.split(" ")];
  return promisify(execFile)(process.execPath, args, { cwd: packagePath(), env });
}

test("a short soak at 1,000 concurrency loses no request, and leaves the server idle and no larger", async () => {
  const { stdout } = await soak("--requests 4000");
  expect(stdout).toMatch(/^4000 of 4000 requests answered whole in \d+ s; [1-9]\d+ more hung up/);
});

test("a server that keeps 16 kB of each request fails the soak", async () => {
  const leak = `import { subscribe } from "node:diagnostics_channel"; const kept = [];
    subscribe("http.server.request.start", () => kept.push(Array(2000).fill(0.5)));`;
  const env = { ...process.env, NODE_OPTIONS: `--import data:text/javascript,${encodeURIComponent(leak)}` };
  await expect(soak("--requests 400 --concurrency 20", env)).rejects.toThrow(/Live memory grew by more than/);
});
