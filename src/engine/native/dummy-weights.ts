import { seededRandom } from "../../random.ts";
import { countRows, listWeights, type Weight } from "../models/graph.ts";
import type { Quantization } from "../models/quantization.ts";
import { type Checkpoint, FORMAT_BYTES } from "../models/types.ts";
import { cutIntoSlabs, SLAB_BYTES, type Slab } from "./slab.ts";

/** Fixed and random bits, for values with sizes from 2^-6 to 2^-5: like a trained model's, and never subnormal. */
const FLOAT_BITS = { f32: [0x3c800000, 0x807fffff], f16: [0x2400, 0x83ff], bf16: [0x3c80, 0x807f] } as const;
const PACKED_SLAB_ROWS = 256;
const HEADER = { tensor: "a dummy weight", transposed: false };

function randomWords(words: Uint16Array | Uint32Array, [fixed, free]: readonly [number, number]): Uint8Array {
  const random = seededRandom(0);
  for (let index = 0; index < words.length; index++) words[index] = fixed | ((random() * 2 ** 32) & free);
  return new Uint8Array(words.buffer);
}

/** Returns shifting views of one random pool, which is far quicker than drawing billions of numbers. */
function createViews(makePool: (spareBytes: number) => Uint8Array): (bytes: number) => Uint8Array {
  const shifts = 65_521;
  const pool = makePool(4 * shifts);
  let shift = 0;
  return (bytes) => {
    shift = (shift + 7919) % shifts;
    return pool.subarray(4 * shift, 4 * shift + bytes);
  };
}

function createQuantizedSlabs(quantization: Quantization, longestRow: number): (weight: Weight) => Generator<Slab> {
  const words = (PACKED_SLAB_ROWS * longestRow) / 8;
  const codes = createViews((spare) => randomWords(new Uint32Array(words + spare / 4), [0, -1]));
  // Zeros of 7 and 8 by turns, since codes average 7.5.
  const zeros = new Uint8Array(words).fill(quantization.method === "gptq" ? 0x76 : 0x87);
  const scales = new Uint8Array(new Float32Array(words / 4).fill(2 ** -8).buffer);
  return function* (weight) {
    const columns = weight.columns.size;
    const groupSize = quantization.groupSize ?? columns;
    for (let first = 0, rows = countRows(weight); first < rows; first += PACKED_SLAB_ROWS) {
      const count = Math.min(PACKED_SLAB_ROWS, rows - first);
      const packed = {
        codes: codes((count * columns) / 2),
        zeros,
        scales,
        groups: null,
        groupSize,
        outputs: count,
        firstOutput: 0,
      };
      yield { ...HEADER, weight, rows: { first, count }, format: "f32", packed };
    }
  };
}

export function* makeDummySlabs({ graph, format, quantization }: Checkpoint): Generator<Slab> {
  const weights = listWeights(graph);
  const longestRow = weights.reduce((longest, { columns }) => Math.max(longest, columns.size), 0);
  const floats = createViews((spare) => {
    const count = (SLAB_BYTES + spare) / FORMAT_BYTES[format] + longestRow;
    return randomWords(format === "f32" ? new Uint32Array(count) : new Uint16Array(count), FLOAT_BITS[format]);
  });
  const quantizedSlabs = quantization && createQuantizedSlabs(quantization, longestRow);
  const ones = (bytes: number) => new Uint8Array(new Float32Array(bytes / 4).fill(1).buffer);
  for (const weight of weights) {
    const header = { ...HEADER, weight, rows: { first: 0, count: countRows(weight) } };
    if (quantizedSlabs && weight.role === "linear") yield* quantizedSlabs(weight);
    else if (weight.role === "norm") yield* cutIntoSlabs({ ...header, format: "f32" }, ones);
    else yield* cutIntoSlabs({ ...header, format }, floats);
  }
}
