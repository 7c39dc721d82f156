import { expect, test } from "vitest";
import { stressOn } from "./findings-support.ts";

const SMALL = "-c 4 -n 8 --max-tokens 20";

test("a healthy server has only few-samples, and its cache is never hit", async () => {
  const { status, codes, messages, mock } = await stressOn({ prefixCache: true, gapMs: 20 }, `${SMALL} --warmup 1`);
  expect([status, codes, mock.stats().cachedTokens]).toEqual([0, [], 0]);
  expect(messages["few-samples"]).toMatch(/\(8\) to estimate p90, p95 and p99.*-n/);
});

test.each([
  ["errors", "error-event", 1, "invalid", /^8 of 8 .*\n8 x server: The mock failed this request on purpose/],
  ["lost-final", "no-finish", 1, "invalid", /^8 streams gave tokens but no finish: 8 closed. 8 had every token/],
  ["short-output", "short", 0, "suspect", /^8 answers ended before the asked length, with 80 of 160 tokens/],
  ["cache-warm", "cached", 0, "suspect", /^1,024 prompt tokens \(100.0%\) came from the prefix cache/],
])("%s, on a mock with the fault %s", async (code, fault, status, verdict, message) => {
  const run = await stressOn({ fault }, SMALL);
  expect(run).toMatchObject({ status, result: { verdict }, messages: { [code]: expect.stringMatching(message) } });
  expect(run.stdout).toContain(`  ${code}: `);
});
