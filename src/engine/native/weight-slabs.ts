// A checkpoint's weights a slab at a time, so that no second copy of them is ever held.
import { closeSync, openSync, readSync } from "node:fs";
import { InputError } from "../../errors.ts";
import type { StoredTensor } from "../models/safetensors.ts";
import { rowCount } from "../models/tensor-plan.ts";
import type { WeightRows } from "../models/types.ts";
import { type FloatFormat, FORMAT_BYTES, type PackedPiece, type WeightPiece } from "../models/types.ts";
import type { NativePacked } from "./abi.ts";

/** Small enough to be packed while still in the processor's cache, and to add nothing to peak memory. */
export const SLAB_BYTES = 2 * 1024 * 1024;

interface SlabSource extends WeightRows {
  /** For messages. */
  tensor: string;
  format: FloatFormat;
  transposed: boolean;
}

/** Whole rows of a weight. Its bytes are good until the next slab is asked for. */
export type Slab = SlabSource & ({ data: Uint8Array } | { packed: Omit<NativePacked, "packing"> });

/** `read` gives the bytes at an offset. A transposed tensor goes whole, since its rows are not runs of bytes. */
export function* cut(source: SlabSource, read: (offset: number, bytes: number) => Uint8Array): Generator<Slab> {
  const rowBytes = source.columns * FORMAT_BYTES[source.format];
  const rowsPerSlab = source.transposed ? source.rows : Math.ceil(SLAB_BYTES / rowBytes);
  for (let first = 0; first < source.rows; first += rowsPerSlab) {
    const rows = Math.min(rowsPerSlab, source.rows - first);
    yield { ...source, firstRow: source.firstRow + first, rows, data: read(first * rowBytes, rows * rowBytes) };
  }
}

/** Reads into one buffer, again and again. */
function reader(): (extent: Omit<StoredTensor, "dtype" | "shape">) => Uint8Array {
  let buffer = new Uint8Array(0);
  return ({ name, file, byteOffset, byteLength }) => {
    if (buffer.length < byteLength) buffer = new Uint8Array(byteLength);
    const descriptor = openSync(file, "r");
    try {
      if (readSync(descriptor, buffer, 0, byteLength, byteOffset) === byteLength) return buffer.subarray(0, byteLength);
    } finally {
      closeSync(descriptor);
    }
    throw new InputError(`${file} ends inside tensor ${name}. Download the model again.`);
  };
}

export function* checkpointSlabs(pieces: WeightPiece[], packedPieces: PackedPiece[]): Generator<Slab> {
  const [read, readZeros, readScales, readGroups] = [reader(), reader(), reader(), reader()];
  for (const piece of pieces) {
    const { tensor: name, file, byteOffset } = piece;
    yield* cut(piece, (offset, byteLength) => read({ name, file, byteOffset: byteOffset + offset, byteLength }));
  }
  // A packed tensor goes whole too: its lines are inputs.
  for (const { codes, zeros, scales, groups, groupSize, runs, ...place } of packedPieces) {
    const arrays = {
      codes: read(codes),
      zeros: readZeros(zeros),
      scales: readScales(scales),
      groups: groups ? readGroups(groups) : null,
    };
    let firstOutput = 0;
    for (const run of runs) {
      const packed = { ...arrays, groupSize, outputs: rowCount(runs), firstOutput };
      yield { ...place, ...run, tensor: codes.name, format: scales.format, transposed: false, packed };
      firstOutput += run.rows;
    }
  }
}
