import { textTable } from "../../bench/text-table.ts";
import { counted, grouped } from "../../bench/words.ts";
import { type Fit, fitOf, type Memory, remedies } from "../../engine/fit.ts";
import { availableMemory, formatBytes } from "../../engine/memory-plan.ts";
import { openModel } from "../../engine/models/open.ts";
import type { Model } from "../../engine/models/types.ts";
import { probeCard } from "../../engine/native/cuda/driver.ts";
import { CudaProblem } from "../../engine/native/cuda/problem.ts";
import { formatNames, parameterCount } from "../../engine/native/footprint.ts";
import { checkOptions, flagName } from "../../engine/options.ts";
import { fitToOptions } from "../../engine/plan.ts";
import type { PipelineOptions } from "../../engine/types.ts";
import { InputError } from "../../errors.ts";
import type { DoctorFlags } from "../doctor.ts";
import { EXIT } from "../exit.ts";
import { pipelineOptionsOf } from "../flags/engine.ts";

function memoryOf({ backend }: PipelineOptions, given: number | undefined): Memory {
  if (backend === "cpu") return { onGpu: false, bytes: given ?? availableMemory() };
  if (given !== undefined) return { onGpu: true, bytes: given };
  try {
    return { onGpu: true, bytes: probeCard().totalBytes };
  } catch (error) {
    if (!(error instanceof CudaProblem)) throw error;
    if (backend === "cuda")
      throw new InputError(`There is no GPU here to plan for (${error.summary}). Give --memory, such as 80GB.`);
    return { onGpu: false, bytes: availableMemory() };
  }
}

function rowsOf(
  { name, architecture, spec }: Model,
  fit: Fit,
  { onGpu, bytes }: Memory,
  sessionLen: number,
): string[][] {
  const { ranks } = fit.storage;
  const formats = formatNames(spec, fit.format, fit.storage, onGpu);
  const parameters = parameterCount(spec);
  const size =
    parameters < 1e9 ? `${Math.round(parameters / 1e6)} million` : `${(parameters / 1e9).toFixed(1)} billion`;
  const each = ranks > 1 ? " a rank" : "";
  const sessions = counted(Math.floor(fit.tokens / sessionLen), "whole session");
  return [
    ["Model", `${name} (${architecture}, ${size} parameters)`],
    [
      "Memory",
      onGpu
        ? `${counted(ranks, "GPU")} of ${formatBytes(bytes)}`
        : `${formatBytes(bytes)} on the CPU, for ${counted(ranks, "rank")}`,
    ],
    ["Weights", `${formatBytes(fit.weightBytes)}${each}, in ${formats.weightFormat}`],
    ["Workspace", `about ${formatBytes(fit.workspaceBytes)}${each}`],
    [
      "Cache",
      `${formatBytes(fit.tokens * fit.bytesPerToken)}${each}, in ${formats.cacheFormat}, at ${grouped(fit.bytesPerToken)} bytes a token`,
    ],
    ["Tokens", `${grouped(fit.tokens)}: ${sessions} of ${grouped(sessionLen)}`],
  ];
}

function shortfallOf(fit: Fit, { onGpu, bytes }: Memory, { cacheBlocks }: PipelineOptions): string {
  const needed = (fit.weightBytes + fit.workspaceBytes) * (onGpu ? 1 : fit.storage.ranks);
  if (needed >= bytes) {
    return `It does not fit: with no cache at all, it needs ${formatBytes(needed)} of the ${formatBytes(bytes)}.`;
  }
  const size = flagName(cacheBlocks === undefined ? "cacheMaxEntryCount" : "cacheBlocks");
  return fit.refusal ?? `The weights fit, but a whole session does not. Lower --session-len, or raise ${size}.`;
}

/** The status is 1 unless the weights and at least one whole session fit. */
export async function runFit(name: string, flags: DoctorFlags): Promise<number> {
  const given = { ...pipelineOptionsOf(flags), dummyWeights: true };
  checkOptions(given);
  const { model, options } = fitToOptions(await openModel(name, { dummyWeights: true, skipTokenizer: true }), given);
  const memory = memoryOf(options, flags.memory);
  const { format } = await model.fetchWeights();
  const fit = fitOf(model.spec, format, options, memory);
  console.log(textTable(rowsOf(model, fit, memory, options.sessionLen)));
  if (fit.tokens >= options.sessionLen) {
    console.log("\nIt fits.");
    return EXIT.done;
  }
  console.log(`\n${shortfallOf(fit, memory, options)}`);
  for (const { change, tokens } of remedies(model.spec, format, options, memory)) {
    const asFlags = Object.entries(change).map(([key, value]) => `${flagName(key)} ${value}`);
    const release = change.modelFormat ? " That takes a 4-bit release of the model." : "";
    console.log(`With ${asFlags.join(" ")}, ${grouped(tokens)} tokens would fit.${release}`);
  }
  return EXIT.failed;
}
