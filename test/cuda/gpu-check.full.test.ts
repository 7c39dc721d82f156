import { spawnSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { REHEARSAL_JOB } from "../../src/gpu-check/job.ts";
import { packagePath } from "../../src/paths.ts";
import { run } from "../native/support.ts";
import { peerProgram } from "../peers/install.ts";

const ARCHIVE = packagePath("build/gpu-check.tar.gz");
// Outside the project, where Node cannot find a package that the archive lacks.
const UNPACKED = join(mkdtempSync(join(tmpdir(), "llmbench-")), "gpu-check");
const HOME = join(UNPACKED, "build/gpu-rehearsal");
const WORK = join(HOME, "work");
const python = await peerProgram("transformers");

beforeAll(async () => {
  await run(packagePath("scripts/pack-gpu-check.sh"), []);
  await run("tar", ["-xzf", ARCHIVE, "-C", dirname(UNPACKED)]);
  return () => rmSync(dirname(UNPACKED), { recursive: true });
});

/** As on a machine that has only the archive. */
function gpuCheck(...flags: string[]) {
  const env = { ...process.env, LLMBENCH_PYTHON: python };
  return spawnSync("./node", ["dist/gpu-check/main.js", ...flags], { cwd: UNPACKED, env, encoding: "utf8" });
}

const runTorchStage = (folder: string, task: string) =>
  spawnSync(python, [join(UNPACKED, "scripts/gpu_check.py"), folder, task], { encoding: "utf8" });

test("the archive is small enough to upload beside the sources", () => {
  expect(statSync(ARCHIVE).size).toBeLessThan(52e6);
});

test("with no GPU it says so at once", () => {
  expect(gpuCheck()).toMatchObject({ status: 2, stderr: expect.stringMatching(/^error: .*NVIDIA driver/) });
});

test("the rehearsal runs every stage under the shim, and gives no metric", () => {
  // The limits are meant for a GPU and many cores.
  const { status, stdout, stderr } = gpuCheck("--rehearse", "--minutes", "80");
  expect(status, stderr).toBe(0);
  expect(stdout).toContain("Rehearsal, on no GPU: passed");
  const result = JSON.parse(readFileSync(join(HOME, "result.json"), "utf8"));
  expect(result).toMatchObject({
    rehearsal: true,
    targets: Array(5).fill({ measured: "withheld", outcome: "rehearsed" }),
    comparisons: Array(16).fill({ measured: "withheld" }),
  });
  expect(new Set(result.stages.flatMap(({ metrics }) => Object.values(metrics)))).toEqual(new Set(["withheld"]));
  expect(readFileSync(join(HOME, "result.log"), "utf8")).toMatch(/^\[kernels\] run \w+$/m);
});

test("the comparison with transformers fails a wrong model, a NaN, loops that differ and a token from outside the top k", () => {
  const change = (path: string, edit: (value) => void) => {
    const value = JSON.parse(readFileSync(join(WORK, path), "utf8"));
    edit(value);
    writeFileSync(join(WORK, path), JSON.stringify(value).replace('"NaN"', "NaN"));
  };
  change("mistral/config.json", (config) => config.sliding_window++);
  change("qwen2.generated.json", ({ eager }) => Object.assign(eager[2].steps[1].top[5], { logprob: "NaN" }));
  change("qwen3.generated.json", ({ overlapped }) => overlapped[0].steps[0].top[0].logprob--);
  change("gpt2.generated.json", ({ eager }) => eager[0].steps[3].logprob--);
  // One that transformers cannot load must not hide the later ones.
  rmSync(join(WORK, "gemma4/model.safetensors"));
  const { status, stderr } = runTorchStage(WORK, "compare");
  expect(status).toBe(1);
  for (const fault of [
    "gemma4: it was not compared",
    "mistral: overlapped is off",
    "qwen2: eager is off by nan",
    "qwen3: betweenLoops is off",
    "gpt2: a token was chosen from outside",
  ]) {
    expect(stderr).toContain(fault);
  }
  expect(stderr).not.toContain("llama:");
});

test("a model that transformers lacks costs only its own checkpoint", () => {
  const folder = mkdtempSync(join(UNPACKED, "work-"));
  const { llama } = REHEARSAL_JOB.logits.checkpoints;
  const checkpoints = { unknown: { ...llama, model_type: "unknown" }, llama };
  writeFileSync(join(folder, "job.json"), JSON.stringify({ ...REHEARSAL_JOB, logits: { checkpoints } }));
  expect(runTorchStage(folder, "checkpoints")).toMatchObject({
    status: 0,
    stderr: expect.stringContaining("unknown was not made"),
  });
  expect(existsSync(join(folder, "llama/model.safetensors"))).toBe(true);
});
