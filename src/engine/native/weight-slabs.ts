import { closeSync, openSync, readSync } from "node:fs";
import { InputError } from "../../errors.ts";
import { seededRandom } from "../../random.ts";
import { type DecoderSpec, type FloatFormat, FORMAT_BYTES, type WeightPiece, type Weights } from "../models/types.ts";
import { type WeightRows, weightRows } from "./footprint.ts";

/** Small enough to be packed while still in the processor's cache, and to add nothing to peak memory. */
const SLAB_BYTES = 2 * 1024 * 1024;

/** Whole rows of a weight. `data` is good until the next slab is asked for. */
export interface Slab extends WeightRows {
  format: FloatFormat;
  transposed: boolean;
  data: Uint8Array;
}

/** `read` gives the bytes at an offset. A transposed tensor goes whole, since its rows are not runs of bytes. */
function* cut(source: Omit<Slab, "data">, read: (offset: number, bytes: number) => Uint8Array): Generator<Slab> {
  const rowBytes = source.columns * FORMAT_BYTES[source.format];
  const rowsPerSlab = source.transposed ? source.rows : Math.ceil(SLAB_BYTES / rowBytes);
  for (let first = 0; first < source.rows; first += rowsPerSlab) {
    const rows = Math.min(rowsPerSlab, source.rows - first);
    yield { ...source, firstRow: source.firstRow + first, rows, data: read(first * rowBytes, rows * rowBytes) };
  }
}

function* checkpointSlabs(pieces: WeightPiece[]): Generator<Slab> {
  let buffer = new Uint8Array(0);
  for (const piece of pieces) {
    const file = openSync(piece.file, "r");
    try {
      yield* cut(piece, (offset, bytes) => {
        if (buffer.length < bytes) buffer = new Uint8Array(bytes);
        if (readSync(file, buffer, 0, bytes, piece.byteOffset + offset) < bytes) {
          throw new InputError(`${piece.file} ends inside tensor ${piece.tensor}. Download the model again.`);
        }
        return buffer.subarray(0, bytes);
      });
    } finally {
      closeSync(file);
    }
  }
}

/** Signs and mantissas at random, with sizes from 2^-6 to 2^-5: like a trained model's, and never subnormal. */
function randomValues(format: FloatFormat, count: number): Uint8Array {
  const [fixed, free] = { f32: [0x3c800000, 0x807fffff], f16: [0x2400, 0x83ff], bf16: [0x3c80, 0x807f] }[format] as [
    number,
    number,
  ];
  const random = seededRandom(0);
  const values = format === "f32" ? new Uint32Array(count) : new Uint16Array(count);
  for (let index = 0; index < count; index++) values[index] = fixed | ((random() * 2 ** 32) & free);
  return new Uint8Array(values.buffer);
}

function* dummySlabs(spec: DecoderSpec, format: FloatFormat): Generator<Slab> {
  // Every slab is a window on one pool, which is far quicker than drawing billions of numbers.
  const weights = weightRows(spec);
  const longestRow = weights.reduce((longest, { columns }) => Math.max(longest, columns), 0);
  const valueBytes = FORMAT_BYTES[format];
  const shifts = 65_521;
  const pool = randomValues(format, SLAB_BYTES / valueBytes + longestRow + shifts);
  let shift = 0;
  for (const rows of weights) {
    if (rows.weight.endsWith("Norm")) {
      const ones = (_: number, bytes: number) => new Uint8Array(new Float32Array(bytes / 4).fill(1).buffer);
      yield* cut({ ...rows, format: "f32", transposed: false }, ones);
      continue;
    }
    yield* cut({ ...rows, format, transposed: false }, (_, bytes) => {
      shift = (shift + 7919) % shifts;
      return pool.subarray(shift * valueBytes, shift * valueBytes + bytes);
    });
  }
}

/** All of a model's weights, a slab at a time, so that no second copy of them is ever held. */
export function weightSlabs(spec: DecoderSpec, weights: Weights): Generator<Slab> {
  return weights.kind === "dummy" ? dummySlabs(spec, weights.format) : checkpointSlabs(weights.pieces);
}
