import { existsSync, readFileSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { runPhases, type Stage, type StageResult } from "../../src/gpu-check/runner.ts";

const stage = (name: string, script: string, more: Partial<Stage> = {}): Stage => ({
  name,
  commands: [["sh", "-c", script]],
  limitS: 100,
  needs: [],
  ...more,
});

/** An orphan that has ended stays a zombie where nothing reaps it. */
function isAlive(pid: number): boolean {
  const status = `/proc/${pid}/stat`;
  return existsSync(status) && !/\) Z/.test(readFileSync(status, "utf8"));
}

async function run(phases: Stage[][], stopAfter = "") {
  const stop = new AbortController();
  const results: Record<string, StageResult> = {};
  await runPhases(phases, {
    env: process.env,
    signal: stop.signal,
    onResult({ name }, result) {
      results[name] = result;
      if (name === stopAfter) stop.abort();
    },
  });
  return results;
}

test("a failed stage keeps its metrics and last words, and stops only those that need it", async () => {
  const results = await run([
    [
      stage("broken", `echo '{"first": 1}'; echo 'no such kernel' >&2; exit 3`),
      stage("dependent", "true", { needs: ["broken"] }),
      stage("missing", "", { commands: [["no-such-program"]] }),
    ],
    [stage("later", `echo '{"a": 1}'; echo '{"cut off'; echo '{"b": 2}'`)],
  ]);
  expect(results).toMatchObject({
    broken: { status: "failed", metrics: { first: 1 }, why: [expect.stringMatching(/status 3/), "no such kernel"] },
    dependent: { status: "not run", why: ["it needs broken"] },
    missing: { status: "failed", why: [expect.stringMatching(/no-such-program ENOENT/)] },
    later: { status: "passed", metrics: { a: 1, b: 2 } },
  });
});

test("a stage that hangs is ended at its limit with all that it started, and the next one runs", async () => {
  const hanging = stage("hanging", `(sleep 1000; true) & echo "{\\"child\\": $!}"; wait`, { limitS: 2 });
  const results = await run([[hanging], [stage("next", "true")]]);
  expect([results.hanging.status, results.next.status]).toEqual(["out of time", "passed"]);
  await vi.waitFor(() => expect(isAlive(results.hanging.metrics.child)).toBe(false), 30_000);
});

test("at the end of the check, what runs is stopped and nothing more starts", async () => {
  const phases = [[stage("quick", "true"), stage("slow", "sleep 1000")], [stage("later", "true")]];
  expect(await run(phases, "quick")).toMatchObject({
    slow: { status: "out of time" },
    later: { status: "not run" },
  });
});
