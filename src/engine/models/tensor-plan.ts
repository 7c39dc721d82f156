import type { TensorNames } from "./architectures/architecture.ts";
import type { DecoderSpec, WeightName } from "./types.ts";

/** Consecutive rows of a tensor, and the row of the weight where they start. */
interface Run {
  firstRow: number;
  rows: number;
}

/** A tensor that the checkpoint must have. */
export interface PlannedTensor {
  name: string;
  /** As stored. */
  shape: number[];
  weight: WeightName;
  layer: number;
  columns: number;
  transposed: boolean;
  /** They cover the tensor, in the order stored. */
  runs: Run[];
}

type Linear = "qkv" | "attentionOut" | "up" | "down";
type Norm = "attentionNorm" | "mlpNorm" | "finalNorm";

const whole = (rows: number, firstRow = 0): Run[] => [{ firstRow, rows }];
const rowCount = (runs: Run[]) => runs.reduce((sum, run) => sum + run.rows, 0);

function vector(name: string, weight: WeightName, layer: number, runs: Run[]): PlannedTensor {
  return { name, shape: [rowCount(runs)], weight, layer, columns: 1, transposed: false, runs };
}

function table(module: string, weight: WeightName, rows: number, columns: number): PlannedTensor {
  return { ...vector(`${module}.weight`, weight, 0, whole(rows)), shape: [rows, columns], columns };
}

function norm(spec: DecoderSpec, module: string, weight: Norm, layer: number): PlannedTensor[] {
  const runs = whole(spec.hiddenSize);
  const gain = vector(`${module}.weight`, weight, layer, runs);
  return spec.norm === "layer" ? [gain, vector(`${module}.bias`, `${weight}Bias`, layer, runs)] : [gain];
}

function qkvModules({ headCount, kvHeadCount, headSize }: DecoderSpec, qkv: TensorNames["qkv"]): [string, Run[]][] {
  const queryRows = headCount * headSize;
  const keyRows = kvHeadCount * headSize;
  if ("fused" in qkv) return [[qkv.fused, whole(queryRows + 2 * keyRows)]];
  if ("grouped" in qkv) {
    const groupRows = queryRows / kvHeadCount;
    const groups = Array.from({ length: kvHeadCount }, (_, head) => [
      { firstRow: head * groupRows, rows: groupRows },
      { firstRow: queryRows + head * headSize, rows: headSize },
      { firstRow: queryRows + keyRows + head * headSize, rows: headSize },
    ]);
    return [[qkv.grouped, groups.flat()]];
  }
  return [
    [qkv.query, whole(queryRows)],
    [qkv.key, whole(keyRows, queryRows)],
    [qkv.value, whole(keyRows, queryRows + keyRows)],
  ];
}

function planLayer(spec: DecoderSpec, names: TensorNames, layer: number): PlannedTensor[] {
  const { hiddenSize, intermediateSize, headSize } = spec;
  const { transposed } = names;
  const linear = (module: string, weight: Linear, runs: Run[], columns: number, biased: boolean): PlannedTensor[] => {
    const shape = transposed ? [columns, rowCount(runs)] : [rowCount(runs), columns];
    const matrix = { name: `${module}.weight`, shape, weight, layer, columns, transposed, runs };
    return biased ? [matrix, vector(`${module}.bias`, `${weight}Bias`, layer, runs)] : [matrix];
  };
  const headNorms = (["queryNorm", "keyNorm"] as const).filter((weight) => names[weight] !== undefined);
  const upModules = names.gate === undefined ? [names.up] : [names.gate, names.up];
  return [
    ...norm(spec, names.attentionNorm, "attentionNorm", layer),
    ...qkvModules(spec, names.qkv).flatMap(([module, runs]) => linear(module, "qkv", runs, hiddenSize, spec.qkvBias)),
    ...headNorms.map((weight) => vector(`${names[weight]}.weight`, weight, layer, whole(headSize))),
    ...linear(names.attentionOut, "attentionOut", whole(hiddenSize), spec.headCount * headSize, spec.attentionOutBias),
    ...norm(spec, names.mlpNorm, "mlpNorm", layer),
    ...upModules.flatMap((module, place) =>
      linear(module, "up", whole(intermediateSize, place * intermediateSize), hiddenSize, spec.mlpBias),
    ),
    ...linear(names.down, "down", whole(hiddenSize), intermediateSize, spec.mlpBias),
  ].map((tensor) => ({ ...tensor, name: `${names.prefix}${names.layers}.${layer}.${tensor.name}` }));
}

/** Every tensor that a checkpoint of this shape must have, and where its rows go. */
export function planTensors(spec: DecoderSpec, names: TensorNames): PlannedTensor[] {
  const { vocabSize, hiddenSize, positions } = spec;
  const plan = [table(names.prefix + names.embedding, "embedding", vocabSize, hiddenSize)];
  if (positions.kind === "learned") {
    plan.push(table(names.prefix + names.positionEmbedding, "positionEmbedding", positions.count, hiddenSize));
  }
  for (let layer = 0; layer < spec.layerCount; layer++) plan.push(...planLayer(spec, names, layer));
  plan.push(...norm(spec, names.prefix + names.finalNorm, "finalNorm", 0));
  if (!spec.tiedHead) plan.push(table(names.head, "head", vocabSize, hiddenSize));
  return plan;
}
