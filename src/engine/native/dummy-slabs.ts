import { seededRandom } from "../../random.ts";
import { isLayerMatrix } from "../models/tensor-plan.ts";
import { type DecoderSpec, type FloatFormat, FORMAT_BYTES, type Packing, type WeightRows } from "../models/types.ts";
import { weightRows } from "./footprint.ts";
import { cut, SLAB_BYTES, type Slab } from "./weight-slabs.ts";

/** Signs and mantissas at random, with sizes from 2^-6 to 2^-5: like a trained model's, and never subnormal. */
const FLOAT_BITS = { f32: [0x3c800000, 0x807fffff], f16: [0x2400, 0x83ff], bf16: [0x3c80, 0x807f] } as const;
const PACKED_SLAB_ROWS = 256;

function randomWords(words: Uint16Array | Uint32Array, [fixed, free]: readonly [number, number]): Uint8Array {
  const random = seededRandom(0);
  for (let index = 0; index < words.length; index++) words[index] = fixed | ((random() * 2 ** 32) & free);
  return new Uint8Array(words.buffer);
}

/** Windows on one pool, which is far quicker than drawing billions of numbers. */
function windowsOn(makePool: (spareBytes: number) => Uint8Array): (bytes: number) => Uint8Array {
  const shifts = 65_521;
  const pool = makePool(4 * shifts);
  let shift = 0;
  return (bytes) => {
    shift = (shift + 7919) % shifts;
    return pool.subarray(4 * shift, 4 * shift + bytes);
  };
}

function packedSlabs(packing: Packing, longestRow: number): (matrix: WeightRows) => Generator<Slab> {
  const words = (PACKED_SLAB_ROWS * longestRow) / 8;
  const codes = windowsOn((spare) => randomWords(new Uint32Array(words + spare / 4), [0, -1]));
  // Zeros of 7 and 8 by turns, since codes average 7.5.
  const zeros = new Uint8Array(words).fill(packing.layout === "gptq" ? 0x76 : 0x87);
  const scales = new Uint8Array(new Float32Array(words / 4).fill(2 ** -8).buffer);
  return function* (matrix) {
    const groupSize = packing.groupSize ?? matrix.columns;
    for (let first = 0; first < matrix.rows; first += PACKED_SLAB_ROWS) {
      const rows = Math.min(PACKED_SLAB_ROWS, matrix.rows - first);
      const packed = {
        codes: codes((rows * matrix.columns) / 2),
        zeros,
        scales,
        groups: null,
        groupSize,
        outputs: rows,
        firstOutput: 0,
      };
      yield {
        ...matrix,
        tensor: "a dummy weight",
        firstRow: matrix.firstRow + first,
        rows,
        format: "f32",
        transposed: false,
        packed,
      };
    }
  };
}

export function* dummySlabs(spec: DecoderSpec, format: FloatFormat): Generator<Slab> {
  const weights = weightRows(spec);
  const longestRow = weights.reduce((longest, { columns }) => Math.max(longest, columns), 0);
  const floats = windowsOn((spare) => {
    const count = (SLAB_BYTES + spare) / FORMAT_BYTES[format] + longestRow;
    return randomWords(format === "f32" ? new Uint32Array(count) : new Uint16Array(count), FLOAT_BITS[format]);
  });
  const packed = spec.packing && packedSlabs(spec.packing, longestRow);
  const ones = (_: number, bytes: number) => new Uint8Array(new Float32Array(bytes / 4).fill(1).buffer);
  for (const rows of weights) {
    const source = { ...rows, tensor: "a dummy weight", transposed: false };
    if (packed && isLayerMatrix(rows.weight)) yield* packed(rows);
    else if (rows.weight.endsWith("Norm")) yield* cut({ ...source, format: "f32" }, ones);
    else yield* cut({ ...source, format }, (_, bytes) => floats(bytes));
  }
}
