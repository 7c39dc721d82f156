import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { startMock } from "../../src/mock/mock.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { Shell } from "../cli/support.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { peerProgram } from "./install.ts";
import { runPeer } from "./run.ts";

test("the documented workflow passes actionlint and ShellCheck, alone and with its history step", async () => {
  const page = readFileSync(packagePath("docs/ci.md"), "utf8");
  const [workflow, historyStep] = [...page.matchAll(/```yaml\n(.*?)```/gs)].map(([, yaml]) => yaml);
  const actionlint = await peerProgram("actionlint", "actionlint");
  const shellcheck = ["-shellcheck", join(dirname(actionlint), "shellcheck")];
  const lint = (input) =>
    execFileSync(actionlint, [...shellcheck, "-"], { input, cwd: scratchFolder(), encoding: "utf8" });
  expect(lint(workflow)).toBe("");
  expect(lint(workflow + historyStep.replace(/^(?=.)/gm, "      "))).toBe("");
  expect(() => lint(workflow.replace("runs-on", "run-on"))).toThrow();
  expect(() => lint(workflow.replace('"$GITHUB_STEP_SUMMARY"', "$GITHUB_STEP_SUMMARY"))).toThrow();
});

test("--vllm-json has the keys, types and counts that vllm bench serve saves of the same run", async () => {
  const mock = await startMock({ ttftMs: 5, gapMs: 1 });
  onTestFinished(mock.close);
  const shell = new Shell();
  const tokenizer = tinyModel("llama3");
  const theirFlags =
    `--base-url ${mock.url} --model mock --random-input-len 16 --random-output-len 8 --num-prompts 6 ` +
    "--max-concurrency 2 --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 90,95,99 " +
    "--save-result --result-filename theirs.json";
  const theirArgs = [packagePath("test/peers/vllm_bench.py"), "--tokenizer", tokenizer, ...theirFlags.split(" ")];
  await runPeer("vllm", "python", theirArgs, { cwd: shell.folder });
  const ourFlags = `--url ${mock.url}/v1/completions --dataset random:in=16,out=8 -n 6 -c 2 --json run.json`;
  await shell.run("stress", "--tokenizer", tokenizer, ...ourFlags.split(" "));
  await shell.run("compare", "run.json", "--vllm-json", "ours.json");

  const [ours, theirs] = [shell.json("ours.json"), shell.json("theirs.json")];
  const typesIn = (result) => Object.keys(ours).map((key) => `${key}: ${typeof result[key]}`);
  expect(typesIn(ours)).toEqual(typesIn(theirs));
  const timed = /_ms$|_throughput$|^(date|duration|total_input_tokens|max_concurrent_requests)$/;
  expect(theirs).toMatchObject(Object.fromEntries(Object.entries(ours).filter(([key]) => !timed.test(key))));
  expect(
    Object.keys(theirs)
      .filter((key) => !(key in ours))
      .sort(),
  ).toEqual(["latencies", "max_output_tokens_per_s", "queue_times", "rtfx"]);
});
