// Synthetic images are written straight as JPEG data, with seeded DCT coefficients. Encoding pixels would cost a
// sending thread tens of milliseconds an image. The Huffman tables give each coefficient exactly one byte, so the scan
// is random bytes under a mask.
import { createHash } from "node:crypto";

const MCU_SIDE = 16;
/** An MCU has four luma and two chroma blocks. So many AC coefficients give 2.5 bits a pixel, as in a camera's JPEG. */
const COEFFICIENTS = [15, 15, 15, 15, 4, 4];
const END_OF_BLOCK = 0x80;
const END_OF_IMAGE = [0xff, 0xd9];

/** One MCU's bytes, four to a word. A block is a DC byte of zero, its AC coefficients and a last byte. */
function layOutMcu(coefficient: number, last: number): Int32Array {
  const bytes = COEFFICIENTS.flatMap((count) => [0, ...Array<number>(count).fill(coefficient), last]);
  return new Int32Array(Uint8Array.from(bytes).buffer);
}

const RANDOM_BITS = layOutMcu(0x7f, 0);
const FIXED_BITS = layOutMcu(0, END_OF_BLOCK);

const uint16 = (value: number) => [value >> 8, value & 0xff];
const segment = (marker: number, data: number[]) => [0xff, marker, ...uint16(data.length + 2), ...data];
/** How many Huffman codes there are of each length from 1 to 16 bits. */
const codeCounts = (...lengths: number[]) => Array.from({ length: 16 }, (_, at) => Number(lengths.includes(at + 1)));

function writeHeader(width: number, height: number): number[] {
  return [
    ...[0xff, 0xd8],
    ...segment(0xe0, [...Buffer.from("JFIF\0"), 1, 1, 0, 0, 1, 0, 1, 0, 0]),
    // One quantization table.
    ...segment(0xdb, [0, ...Array<number>(64).fill(1)]),
    // Baseline, YCbCr 4:2:0.
    ...segment(0xc0, [8, ...uint16(height), ...uint16(width), 3, 1, 0x22, 0, 2, 0x11, 0, 3, 0x11, 0]),
    // DC: the code 00000000 keeps the block's mean at grey.
    ...segment(0xc4, [0x00, ...codeCounts(8), 0]),
    // AC: the code 0 announces a value of seven bits, and 10000000 ends the block.
    ...segment(0xc4, [0x10, ...codeCounts(1, 8), 7, 0]),
    ...segment(0xda, [3, 1, 0, 2, 0, 3, 0, 0, 63, 0]),
  ];
}

/** A sending thread reads its sockets between steps. */
const MCUS_PER_STEP = 1024;

/** The generator is xorshift128, inlined since it runs 250,000 times for each megabyte. */
function fillScan(scan: Int32Array, state: Int32Array): void {
  let x = state[0] as number;
  let y = state[1] as number;
  let z = state[2] as number;
  let w = state[3] as number;
  for (let mcu = 0; mcu < scan.length; mcu += RANDOM_BITS.length) {
    for (let word = 0; word < RANDOM_BITS.length; word++) {
      const mixed = x ^ (x << 11);
      x = y;
      y = z;
      z = w;
      w ^= (w >>> 19) ^ mixed ^ (mixed >>> 8);
      scan[mcu + word] = (w & (RANDOM_BITS[word] as number)) | (FIXED_BITS[word] as number);
    }
  }
  state.set([x, y, z, w]);
}

/** The file, in `spare` if it fits. It is whole once every step has been called, in order. */
export function planJpeg(width: number, height: number, seed: number, spare?: ArrayBufferLike) {
  const header = writeHeader(width, height);
  const scanWords = Math.ceil(width / MCU_SIDE) * Math.ceil(height / MCU_SIDE) * RANDOM_BITS.length;
  // The file starts late in its buffer, so that the scan starts on a word.
  const scanStart = 4 * Math.ceil(header.length / 4);
  const [start, end] = [scanStart - header.length, scanStart + 4 * scanWords + END_OF_IMAGE.length];
  const buffer = spare && spare.byteLength >= end ? spare : Buffer.allocUnsafeSlow(end).buffer;
  const jpeg = Buffer.from(buffer, start, end - start);
  jpeg.set(header);
  jpeg.set(END_OF_IMAGE, jpeg.length - END_OF_IMAGE.length);
  const scan = new Int32Array(buffer, scanStart, scanWords);
  const digest = createHash("sha256").update(String(seed)).digest();
  const state = Int32Array.from([0, 4, 8, 12], (at) => digest.readInt32LE(at));
  const stepWords = MCUS_PER_STEP * RANDOM_BITS.length;
  const steps = Array.from(
    { length: Math.ceil(scanWords / stepWords) },
    (_, step) => () => fillScan(scan.subarray(step * stepWords, (step + 1) * stepWords), state),
  );
  return { jpeg, steps };
}

/** A JPEG of coloured noise. Each seed gives other pixels. */
export function drawJpeg(width: number, height: number, seed: number): Buffer {
  const { jpeg, steps } = planJpeg(width, height, seed);
  for (const step of steps) step();
  return jpeg;
}
