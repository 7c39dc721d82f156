import { join } from "node:path";
import { extent, sum } from "simple-statistics";
import { countParameters, type Op } from "../src/engine/models/graph.ts";
import { countBlockBytes, layOutModel, type ModelLayout } from "../src/engine/models/layout.ts";
import { openModel } from "../src/engine/models/open.ts";
import { countWeightBytes } from "../src/engine/models/weight-formats.ts";
import { packagePath } from "../src/paths.ts";
import type { Case, Phase } from "./cases.ts";
import type { ModelUnderTest } from "./engines/engine.ts";
import { run } from "./run.ts";

export interface Machine {
  flops: number;
  /** With the 16-bit integers that GEMMs and attention multiply in, where the processor has them. */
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

/** The multiply-adds of these ops' GEMMs, for one token. */
function countGemmWork(ops: Op[]): number {
  const inOp = (op: Op) => {
    if (op.kind === "linear") return countParameters([op.weight]);
    if (op.kind === "sample") return countParameters([op.head]);
    return op.kind === "moe" ? (countParameters([op.gateUp, op.down]) * op.topK) / (op.down.experts ?? 1) : 0;
  };
  return ops.reduce((sum, op) => sum + inOp(op), 0);
}

/** The multiply-adds of these ops' attention, for one token that follows `keys` others. */
function countAttentionWork(ops: Op[], keys: number): number {
  const layers = ops.flatMap((op) => (op.kind === "attention" ? op.cache : []));
  return layers.reduce(
    (sum, { heads, headSize, window }) => sum + 2 * heads * headSize * Math.min(keys, window ?? keys),
    0,
  );
}

/** For each token, the multiply-adds of a prefill that no engine can avoid. */
function countPrefillWork(ops: Op[], tokens: number): [gemms: number, attention: number] {
  const untilCached = ops.slice(
    0,
    ops.findLastIndex(({ kind }) => kind === "attention"),
  );
  const cached = countGemmWork(untilCached);
  return [cached + (countGemmWork(ops) - cached) / tokens, countAttentionWork(untilCached, (tokens + 1) / 2)];
}

export const countPrefillFlops = (ops: Op[], tokens: number) => 2 * tokens * sum(countPrefillWork(ops, tokens));

/**
 * The tokens a second that the slower of arithmetic and memory allows. Only work that no engine can avoid is counted:
 * a prompt token needs no logits, and nothing of the last layer but its keys and values.
 */
function limitOf(work: Case, phase: Phase, layout: ModelLayout, machine: Machine): number {
  const { ops, tiedHead } = layout.checkpoint.graph;
  const byArithmetic = (gemms: number, attention: number) => machine.shortFlops / (2 * (gemms + attention));
  if (phase === "prefill") return byArithmetic(...countPrefillWork(ops, work.input));
  const context = work.input + work.output / 2;
  const lookedUp = ops.flatMap((op) => (op.kind === "embed" && !tiedHead ? op.table : []));
  // The bytes of the experts that no token of the step is routed to, if routing is even.
  const unchosen = ops.flatMap((op) =>
    op.kind === "moe"
      ? countWeightBytes(layout, [op.gateUp, op.down]) * (1 - op.topK / (op.down.experts ?? 1)) ** work.batch
      : [],
  );
  const cacheBytes = work.batch * layout.cacheGroups.length * countBlockBytes(layout, context);
  const stepBytes = countWeightBytes(layout) - countWeightBytes(layout, lookedUp) - sum(unchosen) + cacheBytes;
  return Math.min(
    byArithmetic(countGemmWork(ops), countAttentionWork(ops, context)),
    (work.batch * machine.bytesPerS) / stepBytes,
  );
}

export async function limitsOf({ folder, threads }: ModelUnderTest) {
  const model = await openModel(folder);
  const layout = layOutModel(await model.fetchCheckpoint());
  const meter = machineMeter(threads);
  const measured: Machine[] = [];
  return {
    measure(): Machine {
      measured.push(meter());
      return measured.at(-1) as Machine;
    },

    /** The highest that any of `machines` allows, and the same for an engine that multiplies in f32. */
    of(work: Case, phase: Phase, machines: Machine[]) {
      const highest = (all: Machine[]) => Math.max(...all.map((each) => limitOf(work, phase, layout, each)));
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
