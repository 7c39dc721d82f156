import { join } from "node:path";
import type { DecoderSpec, FloatFormat } from "../src/engine/models/types.ts";
import { blockBytes, weightBytes, weightRows } from "../src/engine/native/footprint.ts";
import { packagePath } from "../src/paths.ts";
import type { Case } from "./cases.ts";
import { run } from "./run.ts";

export interface Machine {
  flops: number;
  bytesPerS: number;
}

/** Builds the program that measures the machine, and gives a function that runs it. */
export function machineMeter(threads: number): () => Machine {
  const folder = packagePath("build", "limits");
  run("cmake", ["-S", packagePath("native"), "-B", folder, "-DLLMBENCH_BENCHMARKS=ON"]);
  run("cmake", ["--build", folder, "--target", "limits"]);
  return () => JSON.parse(run(join(folder, "benchmarks", "limits"), [threads]));
}

/** Multiply-adds in the matrices that `counts` picks. */
function products(spec: DecoderSpec, counts: (weight: string, layer: number) => boolean): number {
  const layerMatrices = weightRows(spec).filter(({ weight }) => ["qkv", "attentionOut", "up", "down"].includes(weight));
  return layerMatrices.reduce((sum, part) => sum + (counts(part.weight, part.layer) ? part.rows * part.columns : 0), 0);
}

/**
 * The tokens a second that the slower of arithmetic and memory allows. Only work that no engine can avoid is counted:
 * a prompt token needs no logits, and nothing of the last layer but its keys and values.
 */
export function limitOf(work: Case, spec: DecoderSpec, format: FloatFormat, machine: Machine): number {
  const attention = (keys: number) => 2 * spec.layerCount * spec.headCount * spec.headSize * keys;
  const wholePass = products(spec, () => true) + spec.vocabSize * spec.hiddenSize;
  if (work.phase === "prefill") {
    const cached = products(spec, (weight, layer) => weight === "qkv" || layer < spec.layerCount - 1);
    const perToken = cached + attention((work.input + 1) / 2) + (wholePass - cached) / work.input;
    return machine.flops / (2 * perToken);
  }
  const context = work.input + work.output / 2;
  const lookedUp = spec.tiedHead ? 0 : weightBytes({ ...spec, layerCount: 0, tiedHead: true }, format);
  const stepBytes = weightBytes(spec, format) - lookedUp + work.batch * blockBytes(spec, format, context);
  return Math.min(machine.flops / (2 * (wholePass + attention(context))), (work.batch * machine.bytesPerS) / stepBytes);
}
