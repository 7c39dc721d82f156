import type { ExpertNames, TensorNames } from "./architectures/architecture.ts";
import type { DecoderSpec, Experts, Run, WeightName } from "./types.ts";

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

const LAYER_MATRICES = ["qkv", "attentionOut", "up", "down"] as const;

type Linear = (typeof LAYER_MATRICES)[number];
type Norm = "attentionNorm" | "mlpNorm" | "finalNorm";

const whole = (rows: number, firstRow = 0): Run[] => [{ firstRow, rows }];
export const rowCount = (runs: Run[]) => runs.reduce((sum, run) => sum + run.rows, 0);

/** Those that a quantised model keeps in fewer bits. */
export const isLayerMatrix = (weight: WeightName) => LAYER_MATRICES.includes(weight as Linear);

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
  const feedForward = (
    modules: Pick<TensorNames, "gate" | "up" | "down">,
    under: string,
    width: number,
    expert = 0,
  ) => {
    const ups = [modules.gate, modules.up].filter((module) => module !== undefined);
    return [
      ...ups.flatMap((module, place) =>
        linear(under + module, "up", whole(width, (expert * ups.length + place) * width), hiddenSize, spec.mlpBias),
      ),
      ...linear(under + modules.down, "down", whole(hiddenSize, expert * hiddenSize), width, spec.mlpBias),
    ];
  };
  const mixture = (modules: ExpertNames, { count, size }: Experts) => [
    { ...table(modules.router, "router", count, hiddenSize), layer },
    ...Array.from({ length: count }, (_, expert) =>
      feedForward(modules, `${modules.list}.${expert}.`, size, expert),
    ).flat(),
  ];
  return [
    ...norm(spec, names.attentionNorm, "attentionNorm", layer),
    ...qkvModules(spec, names.qkv).flatMap(([module, runs]) => linear(module, "qkv", runs, hiddenSize, spec.qkvBias)),
    ...headNorms.map((weight) => vector(`${names[weight]}.weight`, weight, layer, whole(headSize))),
    ...linear(names.attentionOut, "attentionOut", whole(hiddenSize), spec.headCount * headSize, spec.attentionOutBias),
    ...norm(spec, names.mlpNorm, "mlpNorm", layer),
    ...(names.experts && spec.experts?.layers[layer]
      ? mixture(names.experts, spec.experts)
      : feedForward(names, "", intermediateSize)),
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
