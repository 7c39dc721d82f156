// Checks and measures the CUDA back end on a GPU. It needs no development dependency and no network.
import { mkdirSync, rmSync, writeFileSync } from "node:fs";
import { delimiter, dirname, join, resolve } from "node:path";
import { Command } from "commander";
import { environment } from "../bench/report/environment.ts";
import { EXIT } from "../cli/exit.ts";
import { collected, integer, oneOf } from "../cli/flags/values.ts";
import { handleInterrupts, interruptible } from "../cli/interrupt.ts";
import { jsonText, OutputFile, readerStream } from "../cli/output/file.ts";
import { probeDevice } from "../engine/native/cuda/driver.ts";
import { architectureOf, chooseToolkit, findToolkits } from "../engine/native/cuda/toolkit.ts";
import { outputOf } from "../engine/native/toolchain.ts";
import { InputError, messageOf } from "../errors.ts";
import { packagePath } from "../paths.ts";
import { forOneGpu, GPU_JOB, REHEARSAL_JOB } from "./job.ts";
import { CheckLog } from "./log.ts";
import { buildResult, formatSummary, type Progress } from "./result.ts";
import { runPhases } from "./runner.ts";
import { DEFAULT_MINUTES, PARTS, type Part, planPhases, SPARE_S } from "./stages.ts";

interface Flags {
  rehearse?: boolean;
  only?: Part[];
  minutes: number;
  json?: string;
}

async function findGpu() {
  if (process.env.LLMBENCH_CUDA_LIBRARY) {
    throw new InputError("The check builds the library that it measures. Unset LLMBENCH_CUDA_LIBRARY.");
  }
  const device = probeDevice();
  const { nvcc, release } = chooseToolkit(device, await findToolkits());
  return { device, release, toolkit: { nvcc, architecture: architectureOf(device) } };
}

/** CMake defaults to Make, and some GPU images have only Ninja. */
async function chooseGenerator(): Promise<NodeJS.ProcessEnv> {
  const useNinja = !process.env.CMAKE_GENERATOR && (await outputOf("make", "--version")) === undefined;
  return useNinja ? { CMAKE_GENERATOR: "Ninja" } : {};
}

async function check({ rehearse: rehearsal = false, only: parts = [...PARTS], minutes, json }: Flags): Promise<number> {
  const gpu = rehearsal ? undefined : await findGpu();
  const job = gpu ? (gpu.device.deviceCount > 1 ? GPU_JOB : forOneGpu(GPU_JOB)) : REHEARSAL_JOB;
  const home = packagePath("build", rehearsal ? "gpu-rehearsal" : "gpu-check");
  const [folder, buildFolder] = [join(home, "work"), join(home, "native")];
  mkdirSync(home, { recursive: true });
  const resultPath = json ?? join(home, "result.json");
  const output = new OutputFile("--json", resultPath);
  const log = new CheckLog(output.isRegular ? `${resultPath.replace(/\.json$/, "")}.log` : join(home, "result.log"));
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder);
  writeFileSync(join(folder, "job.json"), JSON.stringify(job));

  const python = process.env.LLMBENCH_PYTHON || "python3";
  const phases = planPhases({ job, parts, folder, buildFolder, python, toolkit: gpu?.toolkit });
  const progress: Progress = { rehearsal, stages: phases.flat(), results: new Map() };
  const context = {
    schema: 2,
    started: new Date().toISOString(),
    environment: { ...environment(), device: gpu?.device ?? null, nvcc: gpu?.release ?? null },
  };
  const save = () => output.replace(jsonText({ ...buildResult(progress), ...context }));
  save();

  // compute-sanitizer is beside nvcc.
  const overrides = gpu
    ? { PATH: [process.env.PATH, dirname(gpu.toolkit.nvcc)].join(delimiter) }
    : { LLMBENCH_CUDA_LIBRARY: join(buildFolder, "libllmbench.so"), LLMBENCH_SHIM_CAPABILITY: "90" };
  const interrupt = interruptible();
  await runPhases(phases, {
    env: { ...process.env, ...overrides, ...(await chooseGenerator()), HF_HUB_OFFLINE: "1", PYTHONUNBUFFERED: "1" },
    totalS: 60 * minutes - SPARE_S,
    signal: interrupt,
    onLine: (stage, line) => log.addLine(stage, line),
    onResult(stage, result) {
      progress.results.set(stage.name, result);
      save();
      log.addResult(stage, result);
      console.error([`${stage.name}: ${result.status}, ${result.seconds} s`, ...(result.why ?? [])].join("\n  "));
    },
  });

  const result = buildResult(progress);
  readerStream([output]).write(
    `${formatSummary(result)}\nThe result is in ${resolve(resultPath)}, and the log in ${resolve(log.path)}\n`,
  );
  if (interrupt.aborted) return EXIT.interrupted;
  return result.verdict === "passed" ? EXIT.done : EXIT.failed;
}

const program = new Command("gpu:check")
  .description("Build the CUDA back end, check it and measure it. LLMBENCH_PYTHON names a Python with transformers.")
  .option("--only <part>", `${PARTS.join(", ")}; may be repeated (default: all)`, collected(oneOf(PARTS)))
  .option("--minutes <n>", "the whole run's time limit", integer(1, 1440), DEFAULT_MINUTES)
  .option("--json <file>", "the result, with the log beside it (default: build/gpu-check/result.json)")
  .option("--rehearse", "run at a small shape under the CPU shim, withholding every metric")
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? EXIT.done : EXIT.badInput));

handleInterrupts();
try {
  process.exitCode = await check(program.parse().opts());
} catch (error) {
  console.error(`error: ${messageOf(error)}`);
  process.exitCode = error instanceof InputError ? EXIT.badInput : EXIT.failed;
}
