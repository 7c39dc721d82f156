import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { summarizeGpus } from "../../src/bench/gpu-use.ts";
import { gpuRows } from "../../src/bench/report/gpu.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { parseDcgmPage } from "../../src/bench/run/gpu/dcgm.ts";
import { openNvml } from "../../src/bench/run/gpu/nvml.ts";
import { openGpuSampler } from "../../src/bench/run/gpu/sampler.ts";
import { startMock } from "../../src/mock/mock.ts";
import { packagePath } from "../../src/paths.ts";
import { Shell } from "../cli/support.ts";
import { record, scratchFolder } from "./support.ts";

const GIB = 2 ** 30;

/** A line as dcgm-exporter writes it. */
function series(field, gpu, value, more = "") {
  const labels = `gpu="${gpu}",UUID="GPU-a${gpu}",pci_bus_id="00000000:1${gpu}:00.0",device="nvidia${gpu}"`;
  return `DCGM_FI_DEV_${field}{${labels},modelName="NVIDIA H100 80GB HBM3"${more},hostname="node"} ${value}\n`;
}

/** GPU 0 draws 300 W, by a counter that its gauge disagrees with. GPU 1 is idle. */
async function startExporter() {
  const headers = [];
  const server = createServer((request, response) => {
    headers.push(request.headers);
    const lines = [300, 70].flatMap((watts, gpu) => [
      series("TOTAL_ENERGY_CONSUMPTION", gpu, Math.round(watts * performance.now())),
      series("POWER_USAGE", gpu, 1),
      series("GPU_UTIL", gpu, gpu ? 0 : 90),
      series("FB_USED", gpu, gpu ? 0 : 2048),
    ]);
    response.end(request.url === "/metrics" ? lines.join("") : "vllm:num_requests_running 0\n");
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  onTestFinished(() => void server.close());
  return { url: `http://127.0.0.1:${server.address().port}`, headers };
}

/** Samples of one or more GPUs, four a second, from a second before a run of `seconds` until one after it. */
function summarize(seconds, read, options = {}) {
  const samples = Array.from({ length: 4 * (seconds + 2) + 1 }, (_, at) => ({
    atMs: 250 * at - 1000,
    gpus: [read(at / 4 - 1)].flat().map((gpu, index) => ({ index: String(index), ...gpu })),
  }));
  const window = { source: "a source", isLive: false, isChosen: false, fromMs: 0, toMs: 1000 * seconds };
  const { count, telemetry } = summarizeGpus(samples, { ...window, ...options });
  return { count, ...telemetry };
}

test("an exporter's units are converted, and a value that DCGM marks as missing is dropped", () => {
  const page = [
    "# HELP DCGM_FI_DEV_POWER_USAGE Power draw (in W).\n",
    series("POWER_USAGE", 0, "312.500000"),
    series("TOTAL_ENERGY_CONSUMPTION", 0, "1.5e+06"),
    series("GPU_UTIL", 0, 50),
    series("FB_USED", 0, 1024),
    series("POWER_USAGE", 1, 140737488355328),
    series("GPU_UTIL", 1, 2147483632),
  ];
  const model = "NVIDIA H100 80GB HBM3";
  expect(parseDcgmPage(page.join(""))).toEqual([
    { index: "0", uuid: "GPU-a0", model, powerW: 312.5, energyJ: 1500, utilization: 0.5, memoryBytes: GIB },
    { index: "1", uuid: "GPU-a1", model },
  ]);
});

test("rows for MIG instances and for pods count a GPU's power once, and each instance's memory once", () => {
  const rows = [1, 1, 2].flatMap((instance, pod) => {
    const more = `,GPU_I_PROFILE="1g.10gb",GPU_I_ID="${instance}",pod="p${pod}"`;
    return [series("POWER_USAGE", 0, 200, more), series("FB_USED", 0, 1024 * instance, more)];
  });
  expect(parseDcgmPage(rows.join(""))).toMatchObject([{ powerW: 200, memoryBytes: 3 * GIB, isMig: true }]);
});

test("only the timed run counts, and the counter is preferred to the gauge", () => {
  const inRun = (s) => Math.max(0, Math.min(10, s));
  const read = (s) => ({ energyJ: 9000 + 50 * s + 250 * inRun(s), powerW: 1, utilization: s === inRun(s) ? 0.8 : 0 });
  expect(summarize(10, read, { isLive: true })).toMatchObject({
    powerW: expect.closeTo(300),
    powerFrom: "energy counter",
    utilization: expect.closeTo(0.8),
    peakMemoryBytes: null,
    notes: [],
  });
});

test("a counter's reset loses no more than its own interval, and without a counter the gauge is used", () => {
  expect(summarize(10, (s) => ({ energyJ: s < 5 ? 1e6 + 300 * s : 300 * (s - 4.9) })).powerW).toBeCloseTo(300);
  expect(summarize(10, (s) => ({ powerW: s < 0 ? 50 : 200 }))).toMatchObject({
    powerW: 200,
    powerFrom: "power readings",
  });
  expect(summarize(10, () => ({ powerW: 200 })).notes).toEqual([expect.stringContaining("never changed")]);
});

test("an exporter that collects every 30 s gives the run's own power, or none", () => {
  const read = (s) => {
    const collectedS = 30 * Math.floor((s - 5) / 30) + 5;
    const powerW = collectedS < 0 ? 50 : 300;
    return { energyJ: 9000 + powerW * collectedS, powerW, utilization: collectedS < 0 ? 0 : 1 };
  };
  expect(summarize(100, read)).toMatchObject({ powerW: expect.closeTo(300), utilization: 1, notes: [] });
  expect(summarize(60, read).notes).toEqual([expect.stringContaining("cover only 50.0%")]);
  for (const seconds of [3, 20]) {
    const notes = [expect.stringContaining("--collect-interval 1000")];
    expect(summarize(seconds, read)).toMatchObject({ powerW: null, utilization: null, notes });
  }
});

test("idle, empty GPUs count only if they were chosen, and a sum that lacks a GPU is not given", () => {
  const busy = { powerW: 300, utilization: 1, memoryBytes: 9 * GIB };
  const read = () => [busy, { ...busy, utilization: 0 }, { powerW: 70, utilization: 0, memoryBytes: GIB / 2 }];
  expect(summarize(5, read, { isLive: true })).toMatchObject({ count: 2, powerW: 600, utilization: 0.5 });
  expect(summarize(5, read, { isLive: true, isChosen: true })).toMatchObject({ count: 3, powerW: 670 });
  expect(summarize(5, () => [busy, { utilization: 1 }], { isLive: true })).toMatchObject({
    powerW: null,
    notes: ["GPU 1 gave neither energy nor power."],
  });
});

test("a report divides by the GPUs and the tokens, unless it has only one shard's tokens", () => {
  const { count, ...telemetry } = summarize(5, () => [{ powerW: 100 }, { powerW: 200 }], { isLive: true });
  const options = { maxErrorRate: 0, gpu: { count, telemetry } };
  // Ten tokens in and two out, in 20 ms.
  expect(gpuRows(buildReport([record()], options).gpu)).toEqual([
    ["Per GPU", "50.0 output tokens/s, 300.0 total tokens/s, on 2 GPUs"],
    ["GPUs", "0 and 1, read from a source"],
    ["GPU power", "300.0 W in all on average, from the power readings"],
    ["GPU energy", "6 J, 3 J per output token, 0.5 J per total token"],
  ]);
  const shard = record({ run: { ...record().run, shard: { index: 0, count: 2 } } });
  expect(buildReport([shard], options).gpu).toMatchObject({ outputTokensPerSPerGpu: null, joulesPerOutputToken: null });
});

test("wrong GPU flags are refused before a run", async () => {
  const { url } = await startExporter();
  const refusals = [
    [{ gpuIds: ["0"] }, "Add that"],
    [{ gpuTelemetry: "dcgm" }, "must be nvml, or"],
    [{ gpuTelemetry: `${url}/other?key=secret` }, /other has no field such as/],
    [{ gpuTelemetry: url, gpuIds: ["GPU-A1", "2"] }, /names 2, but .* has GPU 0 and 1/],
    [{ gpuTelemetry: url, gpus: 1 }, "Name the server's own with --gpu-ids"],
    [{ gpuTelemetry: url, gpus: 2, gpuIds: ["1"] }, "names 1 GPU"],
  ];
  for (const [options, cause] of refusals) await expect(openGpuSampler(options)).rejects.toThrow(cause);
});

test("NVML is read through its C interface", async () => {
  const library = join(scratchFolder(), "libnvidia-ml.so.1");
  execFileSync("cc", ["-shared", "-fPIC", "-o", library, packagePath("test/fixtures/nvml.c")]);
  const nvml = openNvml(library);
  expect(await nvml.read()).toEqual([
    {
      index: "0",
      uuid: "GPU-0",
      model: "Stand-in",
      energyJ: expect.any(Number),
      powerW: 250.5,
      utilization: 0.9,
      memoryBytes: 60 * GIB,
    },
    { index: "2", uuid: "GPU-2", model: "Stand-in", powerW: 250.5, memoryBytes: 60 * GIB },
  ]);
  expect((await nvml.read())[0].energyJ).toBeGreaterThan(5e9);
  await nvml.close();

  const absent = openNvml(`${library}.absent`);
  await expect(absent.read()).rejects.toThrow("It needs NVIDIA's driver on this machine");
  await absent.close();
});

test("a run reads an exporter without the server's key, and its records give the same figures again", async () => {
  const [exporter, mock, shell] = [await startExporter(), await startMock({ ttftMs: 1500, tokens: 2 }), new Shell()];
  onTestFinished(mock.close);
  const flags = `--url ${mock.url} --api-key secret -n 2 --max-tokens 2 --gpu-telemetry ${exporter.url} --json run.json`;
  const { stdout } = await shell.run("stress", ...flags.split(" "), "--records", "run.jsonl");
  const { gpu, outputTokensPerS } = shell.json("run.json");
  expect(gpu).toMatchObject({ count: 1, telemetry: { indices: ["0"], utilization: expect.closeTo(0.9) } });
  // A busy machine blurs when each reading was taken.
  expect(gpu.telemetry.powerW).toSatisfy((watts) => watts > 200 && watts < 450);
  expect(gpu.joulesPerOutputToken).toBeCloseTo(gpu.telemetry.powerW / outputTokensPerS);
  expect(JSON.stringify(exporter.headers)).not.toContain("secret");
  const rows = (text) => text.split("\n").filter((line) => line.includes("GPU"));
  expect(rows(stdout)).toHaveLength(6);
  expect(rows((await shell.run("report", "run.jsonl")).stdout)).toEqual(rows(stdout));
});
