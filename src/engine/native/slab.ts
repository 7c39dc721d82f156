// Weights cross the ABI a slab at a time, so that no second copy of them is ever held.
import type { Weight } from "../models/graph.ts";
import { type FloatFormat, FORMAT_BYTES, type Span } from "../models/types.ts";

/** Small enough to be repacked while still in the processor's cache, and to add nothing to peak memory. */
export const SLAB_BYTES = 2 * 1024 * 1024;

export interface SlabHeader {
  weight: Weight;
  rows: Span;
  /** For messages. */
  tensor: string;
  /** Of the data, or of a quantized slab's scales. */
  format: FloatFormat;
  transposed: boolean;
}

/** An `lb_packed`, but for its packing. */
interface PackedArrays {
  codes: Uint8Array;
  zeros: Uint8Array;
  scales: Uint8Array;
  groups: Uint8Array | null;
  groupSize: number;
  outputs: number;
  firstOutput: number;
}

/** Whole rows of a weight. Its bytes are valid until the next slab is asked for. */
export type Slab = SlabHeader & ({ data: Uint8Array } | { packed: PackedArrays });

/** `read` gives the next bytes. A transposed tensor goes whole, since its rows are not contiguous. */
export function* cutIntoSlabs(header: SlabHeader, read: (bytes: number) => Uint8Array): Generator<Slab> {
  const { weight, rows, format, transposed } = header;
  const rowBytes = weight.columns.size * FORMAT_BYTES[format];
  const rowsPerSlab = transposed ? rows.count : Math.ceil(SLAB_BYTES / rowBytes);
  for (let done = 0; done < rows.count; done += rowsPerSlab) {
    const count = Math.min(rowsPerSlab, rows.count - done);
    yield { ...header, rows: { first: rows.first + done, count }, data: read(count * rowBytes) };
  }
}
