// Turns a model's graph and layout into an `lb_model` for each rank.
import { assignEncoderBuffers } from "../models/encoder-plan.ts";
import {
  type CacheLayer,
  isVector,
  listOperands,
  type Op,
  type Rope,
  type StateLayer,
  sumSizes,
  type Weight,
} from "../models/graph.ts";
import { assignBuffers, countRankKvHeads, type ModelLayout } from "../models/layout.ts";
import { countColumns, sliceAxis, sliceRows } from "../models/sharding.ts";
import type { Format } from "../models/weight-formats.ts";
import { ACTIVATIONS, FORMATS, NONE, OP_KINDS, PROJECTIONS, SCORINGS, type Struct, WEIGHT_KINDS } from "./abi.ts";

export const indexWeights = ({ weightFormats }: ModelLayout): Map<Weight, number> =>
  new Map([...weightFormats.keys()].map((weight, index) => [weight, index]));

function findKind(weight: Weight): (typeof WEIGHT_KINDS)[number] {
  if (isVector(weight)) return "vector";
  if (weight.role === "plain") return "plainMatrix";
  return weight.gated ? "gatedMatrix" : "matrix";
}

function encodeWeight(weight: Weight, format: Format, layout: ModelLayout, rank: number): Struct {
  const shardRows = sliceRows(weight, layout, rank);
  const { groupSize = 0, hasZeros = false, fp8Inputs = false } = layout.packedFormats.get(weight) ?? {};
  return {
    kind: WEIGHT_KINDS.indexOf(findKind(weight)),
    format: FORMATS.indexOf(format),
    groupSize,
    hasZeros: Number(hasZeros),
    fp8Inputs: Number(fp8Inputs),
    experts: weight.experts ?? 0,
    rows: sumSizes(weight.rows),
    columns: weight.columns.size,
    shardRows,
    shardRowCount: shardRows.length,
    shardColumns: sliceAxis(weight.columns, layout, rank),
  };
}

function encodeCacheGroup(layers: CacheLayer[], { ranks, cacheFormat }: ModelLayout): Struct {
  const layer = layers[0] as CacheLayer;
  return {
    layerCount: layers.length,
    headCount: layer.heads / ranks,
    kvHeadCount: countRankKvHeads(layer, ranks),
    headSize: layer.headSize,
    window: layer.window ?? NONE,
    format: FORMATS.indexOf(cacheFormat),
    latentSize: layer.latentSize ?? 0,
    bidirectional: Number(layer.bidirectional ?? false),
  };
}

function encodeStateShape(layers: StateLayer[], ranks: number): Struct {
  if (new Set(layers.map((layer) => JSON.stringify(layer))).size > 1)
    throw new TypeError("state layers differ in shape");
  const { keyHeads = 0, valueHeads = 0, keySize = 0, valueSize = 0, convSize = 0 } = layers[0] ?? {};
  const [keyHeadCount, valueHeadCount] = [keyHeads / ranks, valueHeads / ranks];
  return { layerCount: layers.length, keyHeadCount, valueHeadCount, keySize, valueSize, convSize };
}

const encodeRope = ({ frequencies, long, axes, scale, pairDistance = 0 }: Rope): Struct => ({
  frequencies: Float32Array.from(frequencies),
  longFrequencies: long ? Float32Array.from(long.frequencies) : null,
  axes: axes ? Int32Array.from(frequencies, (_, pair) => axes[pair] ?? NONE) : null,
  pairCount: frequencies.length,
  scale,
  pairDistance,
});

/** As transformers rounds an embedding's scale, and as the models were trained. */
function roundTo(dtype: ModelLayout["dtype"], value: number): number {
  const unit = 2 ** (Math.floor(Math.log2(value)) - { f32: 23, f16: 10, bf16: 7 }[dtype]);
  return Math.round(value / unit) * unit;
}

/** The fields that name a member of one of the header's enums. */
const ENUMS: Record<string, readonly unknown[]> = {
  activation: ACTIVATIONS,
  scoring: SCORINGS,
  projections: PROJECTIONS,
};

/** An op's fields carry over by name, with each operand replaced by its index. */
function encodeOp({ kind, ...fields }: Op, indices: Map<unknown, number>, derived: Struct): Struct {
  const params = Object.entries(fields).map(([name, value]) => {
    if (value === undefined) return [name, NONE];
    return [name, Array.isArray(value) ? value : (ENUMS[name]?.indexOf(value) ?? indices.get(value) ?? Number(value))];
  });
  return { kind: OP_KINDS.indexOf(kind), params: { [kind]: { ...Object.fromEntries(params), ...derived } } };
}

export function encodeModels(layout: ModelLayout): Struct[] {
  const { graph } = layout.checkpoint;
  const { encoder = { ops: [], maxRows: 0 } } = graph;
  const [inDecoder, inEncoder] = [assignBuffers(graph), assignEncoderBuffers(encoder)];
  const buffers = [...inDecoder.buffers.map((activation) => ({ activation, holdsPiece: false })), ...inEncoder.buffers];
  const ropes = listOperands([...graph.ops, ...encoder.ops], "rope");
  const stateLayers = listOperands(graph.ops, "state-layer");
  const indices = new Map<unknown, number>([
    ...inDecoder.bufferIndex,
    ...[...inEncoder.bufferIndex].map(([activation, index]) => [activation, inDecoder.buffers.length + index] as const),
    ...indexWeights(layout),
    ...ropes.map((rope, index) => [rope, index] as const),
    ...stateLayers.map((layer, index) => [layer, index] as const),
  ]);
  const cacheLayers = new Map(
    layout.cacheGroups.flatMap((layers, cacheGroup) => layers.map((own, layer) => [own, { cacheGroup, layer }])),
  );
  const encodeGraph = (all: Op[], rank: number) => {
    const ops = all
      .filter(({ kind }) => kind !== "allReduce" || layout.ranks > 1)
      .map((op) =>
        encodeOp(op, indices, {
          ...("cache" in op && cacheLayers.get(op.cache)),
          ...(op.kind === "embed" && { tokenScale: roundTo(layout.dtype, op.tokenScale) }),
          ...("after" in op && { firstColumn: countColumns(op.after, layout, rank) }),
        }),
      );
    return { ops, opCount: ops.length };
  };
  return Array.from({ length: layout.ranks }, (_, rank) => ({
    weights: [...layout.weightFormats].map(([weight, format]) => encodeWeight(weight, format, layout, rank)),
    buffers: buffers.map(({ activation: { axes, isResidual }, holdsPiece }) => ({
      width: countColumns(axes, layout, rank),
      isResidual: Number(isResidual),
      holdsPiece: Number(holdsPiece),
    })),
    cacheGroups: layout.cacheGroups.map((layers) => encodeCacheGroup(layers, layout)),
    ropes: ropes.map(encodeRope),
    weightCount: layout.weightFormats.size,
    bufferCount: buffers.length,
    cacheGroupCount: layout.cacheGroups.length,
    ropeCount: ropes.length,
    vocabSize: graph.vocabSize,
    decoder: encodeGraph(graph.ops, rank),
    encoder: encodeGraph(encoder.ops, rank),
    state: encodeStateShape(stateLayers, layout.ranks),
    maxPieceRows: encoder.maxRows,
  }));
}
