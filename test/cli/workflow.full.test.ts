// The shell steps of the workflow in docs/ci.md, with this checkout on both sides.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { parse } from "yaml";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { tinyModel } from "../support/tiny-model.ts";

async function runSteps(model) {
  const [, workflow] = /```yaml\n(.*?)```/s.exec(readFileSync(packagePath("docs/ci.md"), "utf8"));
  const steps = parse(workflow)
    .jobs.gate.steps.flatMap(({ run }) => run ?? [])
    .join("\n")
    .replace("--max-time 3m", "--max-time 10s");
  const cwd = scratchFolder();
  for (const side of ["baseline", "candidate"]) symlinkSync(packagePath("."), join(cwd, side));
  const summary = join(cwd, "summary.md");
  // The checkout is installed already.
  const script = `npm() { :; }; exec 2>&1\n${steps}`;
  const child = spawn("bash", ["-ec", script], {
    cwd,
    env: { ...process.env, MODEL: model, GITHUB_STEP_SUMMARY: summary },
  });
  onTestFinished(() => void child.kill());
  const [output, [status]] = await Promise.all([child.stdout.setEncoding("utf8").toArray(), once(child, "close")]);
  return { status, output: output.join(""), summary };
}

test("the workflow serves both sides, and its status is that of its summary", async () => {
  const { status, output, summary } = await runSteps(tinyModel("llama3"));
  expect(output).toContain("Baseline   node baseline/bin/llmbench.js serve");
  const markdown = readFileSync(summary, "utf8");
  expect(markdown).toMatch(/^### llmbench: .*Output throughput.*Slices: [\d,]+ pairs/s);
  expect(status).toBe({ pass: 0, regression: 1, inconclusive: 3 }[/llmbench: (\w+)/.exec(markdown)[1]]);
});

test("a server that can't start ends the job at once, with its log", async () => {
  expect(await runSteps("./absent")).toMatchObject({
    status: 1,
    output: expect.stringMatching(/Its log.*error: .*absent/s),
  });
});
