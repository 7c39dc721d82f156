// Turns a model's graph and layout into an `lb_model` for each rank.
import { assignEncoderBuffers } from "../models/encoder-plan.ts";
import { type CacheLayer, isVector, listOperands, type Op, type Rope, sumSizes, type Weight } from "../models/graph.ts";
import { assignBuffers, countRankKvHeads, type Format, type ModelLayout } from "../models/layout.ts";
import { countInSpans, sliceAxis, sliceRows } from "../models/sharding.ts";
import { ACTIVATIONS, FORMATS, NONE, OP_KINDS, type Struct, WEIGHT_KINDS } from "./abi.ts";

export const indexWeights = ({ weightFormats }: ModelLayout): Map<Weight, number> =>
  new Map([...weightFormats.keys()].map((weight, index) => [weight, index]));

function encodeWeight(weight: Weight, format: Format, layout: ModelLayout, rank: number): Struct {
  const shardRows = sliceRows(weight, layout, rank);
  return {
    kind: WEIGHT_KINDS.indexOf(isVector(weight) ? "vector" : weight.gated ? "gatedMatrix" : "matrix"),
    format: FORMATS.indexOf(format),
    groupSize: format === "int4" ? layout.groupSize : 0,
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
  };
}

const encodeRope = ({ frequencies, long, axes, scale }: Rope): Struct => ({
  frequencies: Float32Array.from(frequencies),
  longFrequencies: long ? Float32Array.from(long.frequencies) : null,
  axes: axes ? Int32Array.from(frequencies, (_, pair) => axes[pair] ?? NONE) : null,
  pairCount: frequencies.length,
  scale,
});

/** An op's fields carry over by name, with each operand replaced by its index. */
function encodeOp(op: Op, indices: Map<unknown, number>, cacheLayers: Map<CacheLayer, Struct>): Struct {
  const { kind, ...fields } = op;
  const params = Object.entries(fields).map(([name, value]) => [
    name,
    value === undefined ? NONE : Array.isArray(value) ? value : (indices.get(value) ?? Number(value)),
  ]);
  return {
    kind: OP_KINDS.indexOf(kind),
    params: { [kind]: { ...Object.fromEntries(params), ...("cache" in op && cacheLayers.get(op.cache)) } },
  };
}

export function encodeModels(layout: ModelLayout): Struct[] {
  const { graph } = layout.checkpoint;
  const { encoder = { ops: [], maxRows: 0 } } = graph;
  const [inDecoder, inEncoder] = [assignBuffers(graph), assignEncoderBuffers(encoder)];
  const buffers = [...inDecoder.buffers.map((activation) => ({ activation, holdsPiece: false })), ...inEncoder.buffers];
  const ropes = listOperands([...graph.ops, ...encoder.ops], "rope");
  const indices = new Map<unknown, number>([
    ...inDecoder.bufferIndex,
    ...[...inEncoder.bufferIndex].map(([activation, index]) => [activation, inDecoder.buffers.length + index] as const),
    ...indexWeights(layout),
    ...ropes.map((rope, index) => [rope, index] as const),
    ...ACTIVATIONS.map((name, index) => [name, index] as const),
  ]);
  const cacheLayers = new Map(
    layout.cacheGroups.flatMap((layers, cacheGroup) => layers.map((own, layer) => [own, { cacheGroup, layer }])),
  );
  const [decoderGraph, encoderGraph] = [graph, encoder].map((each) => {
    const ops = each.ops.filter(({ kind }) => kind !== "allReduce" || layout.ranks > 1);
    return { ops: ops.map((op) => encodeOp(op, indices, cacheLayers)), opCount: ops.length };
  });
  return Array.from({ length: layout.ranks }, (_, rank) => ({
    weights: [...layout.weightFormats].map(([weight, format]) => encodeWeight(weight, format, layout, rank)),
    buffers: buffers.map(({ activation: { axes, isResidual }, holdsPiece }) => ({
      width: countInSpans(axes.map((axis) => sliceAxis(axis, layout, rank))),
      isResidual: Number(isResidual),
      holdsPiece: Number(holdsPiece),
    })),
    cacheGroups: layout.cacheGroups.map((layers) => encodeCacheGroup(layers, layout)),
    ropes: ropes.map(encodeRope),
    graphs: [decoderGraph],
    weightCount: layout.weightFormats.size,
    bufferCount: buffers.length,
    cacheGroupCount: layout.cacheGroups.length,
    ropeCount: ropes.length,
    graphCount: 1,
    vocabSize: graph.vocabSize,
    encoder: encoderGraph,
    maxPieceRows: encoder.maxRows,
  }));
}
