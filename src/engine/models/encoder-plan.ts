// How an encoder runs: in stages, each a slice of rows at a time. llmbench.h counts slices in the same way.
import { type Activation, type Encoder, type Graph, listOperands, type Op, sumSizes } from "./graph.ts";

/** The header's `LB_ENCODER_SLICE_ROWS`. */
export const SLICE_ROWS = 256;

/** Only a stage's first op reads other rows than its own, so a stage can stop after any row. */
function listStages({ ops }: Encoder): Op[][] {
  const stages: Op[][] = [];
  for (const [at, op] of ops.entries()) {
    const starts = op.kind === "encoderAttention" || op.kind === "merge" || ops[at - 1]?.kind === "storeEncoded";
    if (starts || at === 0) stages.push([]);
    stages.at(-1)?.push(op);
  }
  return stages;
}

export interface PieceSize {
  rows: number;
  outputRows: number;
  /** The rows in the longest attention window. Default: all. */
  windowRows?: number | undefined;
}

/** The floating-point operations in each slice of a piece's encoding. */
export function listSliceFlops(encoder: Encoder, { rows, outputRows, windowRows = rows }: PieceSize): number[] {
  const countRowFlops = (op: Op): number => {
    if (op.kind === "linear") return 2 * sumSizes(op.weight.rows) * op.weight.columns.size;
    return op.kind === "encoderAttention" ? 4 * sumSizes(op.out.axes) * (op.windowed ? windowRows : rows) : 0;
  };
  return listStages(encoder).flatMap((stage) => {
    const total = stage[0]?.kind === "merge" ? outputRows : rows;
    const rowFlops = stage.reduce((sum, op) => sum + countRowFlops(op), 0);
    const length = Math.ceil(total / SLICE_ROWS);
    return Array.from({ length }, (_, slice) => rowFlops * Math.min(SLICE_ROWS, total - slice * SLICE_ROWS));
  });
}

/** The values in one slot of the encoder cache. Each rank has its own copy: f32 on the CPU, and 16-bit on a GPU. */
export const countSlotValues = ({ encoder, hiddenSize }: Graph): number =>
  hiddenSize * (encoder?.ops.filter(({ kind }) => kind === "storeEncoded").length ?? 0);

export interface EncoderBuffer {
  activation: Activation;
  /** It carries values from one stage to another, so it has all of a piece's rows. Others have only a few slices'. */
  holdsPiece: boolean;
}

/** Gives each activation a buffer. One is reused, for an activation of the same shape, once nothing will read it. */
export function assignEncoderBuffers(encoder: Encoder): {
  buffers: EncoderBuffer[];
  bufferIndex: Map<Activation, number>;
} {
  const uses = new Map<Activation, { stage: number; op: number }[]>();
  const stages = listStages(encoder);
  for (const [stage, ops] of stages.entries()) {
    for (const [op, each] of ops.entries()) {
      for (const used of listOperands([each], "activation")) uses.set(used, [...(uses.get(used) ?? []), { stage, op }]);
    }
  }
  const buffers: (EncoderBuffer & { lastUse: number })[] = [];
  const bufferIndex = new Map<Activation, number>();
  for (const [activation, places] of uses) {
    const holdsPiece = places.some(({ stage }) => stage !== places[0]?.stage);
    // A stage's ops run once for each slice, so what crosses stages is in use throughout them.
    const times = places.map(({ stage, op }) => (holdsPiece ? stage : stage * encoder.ops.length + op));
    const shape = JSON.stringify(activation);
    const free = buffers.findIndex(
      (old) =>
        old.holdsPiece === holdsPiece && old.lastUse < Math.min(...times) && JSON.stringify(old.activation) === shape,
    );
    const index = free < 0 ? buffers.length : free;
    buffers[index] = { activation, holdsPiece, lastUse: Math.max(...times) };
    bufferIndex.set(activation, index);
  }
  return { buffers, bufferIndex };
}
