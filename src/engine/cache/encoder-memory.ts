// What a vision encoder takes in each rank, beside its weights.
import { assignEncoderBuffers, countSlotValues, SLICE_ROWS } from "../models/encoder-plan.ts";
import type { Axis } from "../models/graph.ts";
import type { ModelLayout } from "../models/layout.ts";
import { countColumns } from "../models/sharding.ts";

/** The rows that the CPU takes through a stage at once. */
const CPU_ROWS = 4 * SLICE_ROWS;

export interface EncoderMemory {
  /** For the largest piece. */
  workspaceBytes: number;
  cacheBytes: number;
}

/** `gpuRows` is the most tokens in a GPU's step. Without it, the encoder runs on the CPU. */
export function estimateEncoderMemory(layout: ModelLayout, slots: number, gpuRows?: number): EncoderMemory {
  const { graph } = layout.checkpoint;
  const { encoder } = graph;
  if (!encoder) return { workspaceBytes: 0, cacheBytes: 0 };
  const valueBytes = gpuRows === undefined ? 4 : 2;
  const rowsAtOnce = Math.max(Math.min(gpuRows ?? CPU_ROWS, encoder.maxRows), SLICE_ROWS);
  const width = (axes: Axis[]) => countColumns(axes, layout);
  let workspaceBytes = 0;
  for (const { activation, holdsPiece } of assignEncoderBuffers(encoder).buffers) {
    const rows = holdsPiece ? encoder.maxRows : rowsAtOnce;
    workspaceBytes += rows * width(activation.axes) * (activation.isResidual ? 4 : valueBytes);
  }
  // A GPU keeps a gated GEMM's two halves, and the CPU packs the whole piece's keys and values for attention.
  const scratch = encoder.ops.map((op) => {
    if (gpuRows === undefined) return op.kind === "encoderAttention" ? 2 * width(op.out.axes) * encoder.maxRows : 0;
    return op.kind === "linear" && op.weight.gated ? width(op.weight.rows) * rowsAtOnce : 0;
  });
  workspaceBytes += Math.max(...scratch) * valueBytes;
  return { workspaceBytes, cacheBytes: slots * countSlotValues(graph) * valueBytes };
}
