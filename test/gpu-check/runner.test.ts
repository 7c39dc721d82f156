import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { CheckLog } from "../../src/gpu-check/log.ts";
import { runPhases, type Stage, type StageResult } from "../../src/gpu-check/runner.ts";
import { scratchFolder } from "../bench/support.ts";

const stage = (name: string, script: string, more: Partial<Stage> = {}): Stage => ({
  name,
  commands: [["sh", "-c", script]],
  budgetS: 100,
  needs: [],
  ...more,
});

/** An orphan that has ended stays a zombie where nothing reaps it. */
function isAlive(pid: number): boolean {
  const status = `/proc/${pid}/stat`;
  return existsSync(status) && !/\) Z/.test(readFileSync(status, "utf8"));
}

async function run(
  phases: Stage[][],
  { stopAfter = "", totalS = 100, onLine = (_stage: Stage, _line: string) => {} } = {},
) {
  const stop = new AbortController();
  const results: Record<string, StageResult> = {};
  await runPhases(phases, {
    env: process.env,
    totalS,
    signal: stop.signal,
    onLine,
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
  const hanging = stage("hanging", `(sleep 1000; true) & echo "{\\"child\\": $!}"; wait`, { budgetS: 2 });
  const results = await run([[hanging], [stage("next", "true")]]);
  expect([results.hanging.status, results.next.status]).toEqual(["out of time", "passed"]);
  await vi.waitFor(() => expect(isAlive(results.hanging.metrics.child)).toBe(false), 30_000);
});

test("at the end of the check, what runs is stopped and nothing more starts", async () => {
  const phases = [[stage("quick", "true"), stage("slow", "sleep 1000")], [stage("later", "true")]];
  expect(await run(phases, { stopAfter: "quick" })).toMatchObject({
    slow: { status: "out of time" },
    later: { status: "not run" },
  });
});

test("a slow stage uses the time that later ones have not reserved, and an essential one uses theirs too", async () => {
  const slow = (more: Partial<Stage>) => [[stage("slow", "sleep 0.3", { budgetS: 0.01, ...more })], [stage("b", "")]];
  expect((await run(slow({}), { totalS: 200 })).slow.status).toBe("passed");
  expect((await run(slow({}), { totalS: 100 })).slow.status).toBe("out of time");
  expect((await run(slow({ essential: true }), { totalS: 100 })).slow.status).toBe("passed");
});

test("the first failure survives a flood of later ones, in the result and in a log of bounded size", async () => {
  const log = new CheckLog(join(scratchFolder(), "result.log"));
  const script = `seq 50; echo 'run attention'; echo 'FAILED attention'; yes 'FAILED later' | head -50000; echo end; false`;
  const { kernels } = await run([[stage("kernels", script)]], { onLine: (...args) => log.addLine(...args) });
  expect(kernels.why.slice(5, 7)).toEqual(["run attention", "FAILED attention"]);
  expect(kernels.why.slice(-22, -20)).toEqual(["FAILED later", "(49967 more lines in the log)"]);
  expect(kernels.why.at(-1)).toBe("end");
  const text = readFileSync(log.path, "utf8");
  expect(text).toContain("[kernels] run attention\n[kernels] FAILED attention\n");
  expect(text.length).toBeLessThan(500_000);
});

test("a tool that refuses the machine is told apart from one that finds a fault", async () => {
  const more = { unsupportedIf: /Device not supported/ };
  const refused = stage("refused", "echo '========= Error: Device not supported.'; seq 100; false", more);
  const results = await run([[refused, stage("fault", "echo '========= Invalid write'; false", more)]]);
  expect([results.refused.status, results.fault.status]).toEqual(["unsupported", "failed"]);
});
