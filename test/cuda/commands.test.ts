import { expect, test } from "vitest";
import { scratchFolder } from "../bench/support.ts";
import { Shell } from "../cli/support.ts";
import { MODEL_ID, startMockHub } from "../engine/models/mock-hub.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { shimLibrary } from "./support.ts";

const LLMBENCH_CUDA_LIBRARY = await shimLibrary();
const MODEL = tinyModel("llama3");
/** The shim takes long over a large workspace, and over each graph. */
const SMALL = ["--max-batch-size", "4", "--session-len", "64"];

const machine = (env = {}) => new Shell({ LLMBENCH_CUDA_LIBRARY, LLMBENCH_SHIM_MEMORY: "450000000", ...env });
const generate = (shell, model, ...flags) =>
  shell.run("generate", model, "Hello there", "--raw", "--max-tokens", "6", ...SMALL, ...flags);
const throughput = (shell, ...flags) =>
  shell.run("throughput", "random:in=12,out=8", MODEL, "-n", "6", "--json", "run.json", ...SMALL, ...flags);

test("generate prints what the CPU does, and says what it narrowed and what had no effect", async () => {
  const model = tinyModel("gpt2");
  const cpu = await generate(machine(), model, "--backend", "cpu");
  const cuda = await generate(machine(), model, "--backend", "cuda", "--threads", "2");
  expect(cpu.stdout.trim()).not.toBe("");
  expect(cuda).toMatchObject({ status: 0, stdout: cpu.stdout });
  expect(cuda.stderr).toMatch(/warning: .*--threads\) has no effect on the GPU.*warning: .*run as bf16/s);
});

test("throughput runs on the GPU, with its share of the free memory as the cache", async () => {
  const shell = machine({ LLMBENCH_SHIM_MEMORY: "1000000000" });
  const run = await throughput(shell, "--backend", "cuda", "--cache-max-entry-count", "0.05");
  expect(run).toMatchObject({ status: 0, stdout: expect.stringMatching(/Model .*\(bf16; cuda, \w+\)/) });
  const { requests, tokens, engine } = shell.json("run.json");
  expect({ requests, tokens }).toMatchObject({ requests: { completed: 6, failed: 0 }, tokens: { output: 48 } });
  const { blockCount, blockBytes, blockSize } = engine.info;
  expect(engine.info).toMatchObject({ eager: false, cacheFormat: "bf16", prefixCacheTokens: blockCount * blockSize });
  // cuBLASLt's 32 MiB are most of what is taken first.
  expect((blockCount * blockBytes) / 0.05 / (1e9 - 2 ** 25)).toBeCloseTo(0.997, 2);
});

test("auto takes the GPU, where dummy weights run, a share of 1 fits and --eager is heard", async () => {
  const shell = machine();
  const run = await throughput(shell, "--dummy-weights", "--eager", "--cache-max-entry-count", "1");
  expect(run).toMatchObject({ status: 0, stdout: expect.stringMatching(/Model .*dummy bf16; cuda, \w+, eager/) });
});

test("doctor runs the start-up check", async () => {
  expect((await machine().run("doctor")).stdout).toMatch(/CUDA back end +\w+ kernels pass the start-up check/);
  const { stdout } = await machine({ LLMBENCH_SHIM_WRONG_GEMMS: "1" }).run("doctor");
  expect(stdout).toMatch(/cannot run: the start-up check failed.*in the reference kernels/s);
});

test.each([
  ["wrong GEMMs", { LLMBENCH_SHIM_WRONG_GEMMS: "1" }, /failed its start-up check: .* in the reference kernels/],
  ["no memory to start in", { LLMBENCH_SHIM_MEMORY: "1000000" }, /too little free memory even to start.*nvidia-smi/],
  ["no memory for the model", { LLMBENCH_SHIM_MEMORY: "200000000" }, /does not fit in the GPU's memory.*200\.0 MB/],
])("with %s, cuda is refused, and auto runs on the CPU and says why", async (_, env, message) => {
  const shell = machine(env);
  const refused = await generate(shell, MODEL, "--backend", "cuda");
  expect(refused).toMatchObject({ status: 2, stdout: "", stderr: expect.stringMatching(message) });
  const auto = await throughput(shell);
  expect(auto).toMatchObject({ status: 0, stderr: expect.stringMatching(message) });
  const whyNotCuda = { message: expect.stringMatching(message) };
  expect(shell.json("run.json").engine.info).toMatchObject({ backend: "cpu", whyNotCuda });
});

test("FP8 GEMMs run on Hopper, and if they fail their check the GPU goes on without them", async () => {
  const runOn = async (env) => {
    const shell = machine({ LLMBENCH_SHIM_CAPABILITY: "90", ...env });
    const flags = ["-n", "2", "--json", "run.json", "--backend", "cuda", ...SMALL];
    const { status, stderr } = await shell.run("throughput", "random:in=6,out=3", tinyModel("fp8-tensors"), ...flags);
    expect(status, stderr).toBe(0);
    return { stderr, format: shell.json("run.json").engine.info.weightFormat };
  };
  expect(await runOn({})).toEqual({
    stderr: expect.not.stringContaining("FP8 GEMMs are off"),
    format: "fp8 and bf16, with fp8 activations",
  });
  expect(await runOn({ LLMBENCH_SHIM_WRONG_GEMMS: "8" })).toEqual({
    stderr: expect.stringMatching(/FP8 GEMMs are off.*an FP8 GEMM gave/),
    format: "fp8 and bf16, with activations wider than the checkpoint's",
  });
});

test("cuda is refused before the weights are downloaded", async () => {
  const hub = await startMockHub(MODEL);
  const online = { HF_ENDPOINT: hub.url, HF_HOME: scratchFolder(), HF_HUB_CACHE: undefined, HF_HUB_OFFLINE: undefined };
  const run = await generate(machine({ ...online, LLMBENCH_SHIM_WRONG_GEMMS: "1" }), MODEL_ID, "--backend", "cuda");
  expect(run).toMatchObject({ status: 2, stderr: expect.stringContaining("failed its start-up check") });
  const fetched = hub.requests.map(({ url }) => url.split("/").at(-1));
  expect(fetched).toContain("config.json");
  expect(fetched).not.toContain("model.safetensors");
});

test.each([[[]], [["--eager"]]])(
  "a CUDA error in a step ends running and waiting requests with it %j",
  async (flags) => {
    // The start-up check has a process, and so a count, of its own; it stays below this one.
    const shell = machine({ LLMBENCH_SHIM_FAIL_AFTER: "12" });
    const prompts = ["one", "two", "three", "four", "five", "six"];
    const settings = ["--raw", "--ignore-eos", "--max-tokens", "40", "--json", "out.json", ...SMALL, ...flags];
    expect((await shell.run("generate", MODEL, ...prompts, "--backend", "cuda", ...settings)).status).toBe(1);
    const results = shell.json("out.json");
    const failed = { finishReason: "error", error: expect.stringMatching(/CUDA failed while .*cudaError/) };
    expect(results).toMatchObject(prompts.map(() => failed));
    expect(results.map(({ tokenIds }) => tokenIds.length > 0)).toEqual([true, true, true, true, false, false]);
  },
);

test("two GPUs print what the CPU does, with steps in flight", async () => {
  const model = tinyModel("mixtral");
  const cpu = await generate(machine(), model, "--backend", "cpu");
  expect(cpu.stdout.trim()).not.toBe("");
  expect(await generate(machine(), model, "--backend", "cuda", "--tp", "2")).toMatchObject({
    status: 0,
    stdout: cpu.stdout,
  });
});

test("a GPU that fails ends every request, though the other is waiting for it", async () => {
  const shell = machine({ LLMBENCH_SHIM_FAIL_AFTER: "12", LLMBENCH_SHIM_FAILING_DEVICE: "1" });
  const settings = ["--raw", "--ignore-eos", "--max-tokens", "40", "--json", "out.json", ...SMALL, "--tp", "2"];
  expect((await shell.run("generate", MODEL, "one", "two", "--backend", "cuda", ...settings)).status).toBe(1);
  const failed = { finishReason: "error", error: expect.stringMatching(/rank 1: CUDA failed while .*cudaError/) };
  expect(shell.json("out.json")).toMatchObject([failed, failed]);
});
