// What must work however the package was installed.
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { packagePath } from "../../src/paths.ts";
import type { Stranger } from "./stranger.ts";

const CONSUMER = `import { InputError, pipeline, type Result } from "llmbench";

const pipe = await pipeline("./model", { threads: 1 });
const results: Result[] = await pipe.generate(["Hello"], { maxTokens: 3, ignoreEos: true });
// @ts-expect-error: it would compile if the types were any.
const refusal = await pipe.generate(["Hello"], { maxTokens: "three" }).catch((error) => error);
console.log(results[0]?.tokenIds.length, refusal instanceof InputError);
await pipe.close();
`;

/** Gives what it printed on stderr. */
export async function expectThroughput(stranger: Stranger, name: string): Promise<string> {
  const { stdout, stderr } = await stranger.llmbench(
    `throughput node_modules/llmbench/datasets/sample.json ./model -n 4 --max-tokens 8 --threads 1 --csv ${name}.csv`,
  );
  expect(stdout).toMatch(/4 completed, 0 failed\nTokens .* 32 out/);
  expect(stranger.read(`${name}.csv`)).toMatch(/^batch,num_promts,.*\n256,4,/);
  return stderr;
}

/** The package's own declarations are checked too. */
export async function expectTypedImport(stranger: Stranger): Promise<void> {
  writeFileSync(join(stranger.project, "consumer.ts"), CONSUMER);
  const flags = "--strict --skipLibCheck false --module nodenext --target es2022 consumer.ts".split(" ");
  execFileSync(packagePath("node_modules/.bin/tsc"), flags, {
    cwd: stranger.project,
    stdio: "inherit",
  });
  expect((await stranger.run(process.execPath, ["consumer.js"])).stdout).toBe("3 true\n");
}
