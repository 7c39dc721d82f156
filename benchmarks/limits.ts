import { join } from "node:path";
import { extent } from "simple-statistics";
import { openModel } from "../src/engine/models/open.ts";
import type { DecoderSpec, FloatFormat } from "../src/engine/models/types.ts";
import { blockBytes, weightBytes, weightRows } from "../src/engine/native/footprint.ts";
import { packagePath } from "../src/paths.ts";
import type { Case, Phase } from "./cases.ts";
import type { ModelUnderTest } from "./engines/engine.ts";
import { run } from "./run.ts";

export interface Machine {
  flops: number;
  /** With the 16-bit integers that weights are multiplied in, where the processor has them. */
  shortFlops: number;
  bytesPerS: number;
}

/** Builds the program that measures the machine, and gives a function that runs it. */
function machineMeter(threads: number): () => Machine {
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
function limitOf(work: Case, phase: Phase, spec: DecoderSpec, format: FloatFormat, machine: Machine): number {
  const attention = (keys: number) => 2 * spec.headCount * spec.headSize * keys;
  const byArithmetic = (weights: number, attended: number) =>
    1 / (2 * (weights / machine.shortFlops + attended / machine.flops));
  const wholePass = products(spec, () => true) + spec.vocabSize * spec.hiddenSize;
  if (phase === "prefill") {
    const cached = products(spec, (weight, layer) => weight === "qkv" || layer < spec.layerCount - 1);
    return byArithmetic(
      cached + (wholePass - cached) / work.input,
      (spec.layerCount - 1) * attention((work.input + 1) / 2),
    );
  }
  const context = work.input + work.output / 2;
  const lookedUp = spec.tiedHead ? 0 : weightBytes({ ...spec, layerCount: 0, tiedHead: true }, format);
  const stepBytes = weightBytes(spec, format) - lookedUp + work.batch * blockBytes(spec, format, context);
  return Math.min(
    byArithmetic(wholePass, spec.layerCount * attention(context)),
    (work.batch * machine.bytesPerS) / stepBytes,
  );
}

export async function limitsOf({ folder, threads }: ModelUnderTest) {
  const model = await openModel(folder);
  const { format } = await model.fetchWeights();
  const meter = machineMeter(threads);
  const measured: Machine[] = [];
  return {
    measure(): Machine {
      measured.push(meter());
      return measured.at(-1) as Machine;
    },

    /** The highest that any of `machines` allows, and the same for an engine that multiplies in f32. */
    of(work: Case, phase: Phase, machines: Machine[]) {
      const highest = (all: Machine[]) =>
        Math.max(...all.map((each) => limitOf(work, phase, model.spec, format, each)));
      const inFloats = machines.map((machine) => ({ ...machine, shortFlops: machine.flops }));
      return { limit: highest(machines), floatLimit: highest(inFloats) };
    },

    describe(): string {
      const range = (key: keyof Machine) => extent(measured.map((each) => Math.round(each[key] / 1e9))).join(" to ");
      return `${range("flops")} GFLOP/s in f32, ${range("shortFlops")} in 16-bit integers, ${range("bytesPerS")} GB/s.`;
    },
  };
}

export type Limits = Awaited<ReturnType<typeof limitsOf>>;
