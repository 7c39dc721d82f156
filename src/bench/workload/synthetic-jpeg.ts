// Synthetic images are written straight as JPEG data, with seeded DCT coefficients. Encoding pixels would cost a
// sending thread tens of milliseconds an image. The Huffman tables give each coefficient exactly one byte, below 0x80,
// so the scan is random bytes with their top bits cleared.
import { createCipheriv, createHash } from "node:crypto";

/** A 16x16 MCU has four luma and two chroma blocks. These sizes give 2.5 bits a pixel, as in a camera's JPEG. */
const BLOCKS = [
  { component: 0, bytes: 17 },
  { component: 0, bytes: 17 },
  { component: 0, bytes: 17 },
  { component: 0, bytes: 17 },
  { component: 1, bytes: 6 },
  { component: 2, bytes: 6 },
];
const MCU_BYTES = BLOCKS.reduce((sum, { bytes }) => sum + bytes, 0);
const MCU_SIDE = 16;
const MCUS_PER_PIECE = 2048;
const END_OF_BLOCK = 0x80;
/** A coefficient's seven bits give 64 to 127 if this one is set, and -127 to -64 if not. */
const POSITIVE = 0x40;
const END_OF_IMAGE = Buffer.from([0xff, 0xd9]);

const uint16 = (value: number) => [value >> 8, value & 0xff];
const segment = (marker: number, data: number[]) => [0xff, marker, ...uint16(data.length + 2), ...data];
/** How many Huffman codes there are of each length from 1 to 16 bits. */
const codeCounts = (...lengths: number[]) => Array.from({ length: 16 }, (_, at) => Number(lengths.includes(at + 1)));

function writeHeader(width: number, height: number): Buffer {
  return Buffer.from([
    ...[0xff, 0xd8],
    ...segment(0xe0, [...Buffer.from("JFIF\0"), 1, 1, 0, 0, 1, 0, 1, 0, 0]),
    // One quantization table.
    ...segment(0xdb, [0, 4, ...Array<number>(63).fill(1)]),
    // Baseline, YCbCr 4:2:0.
    ...segment(0xc0, [8, ...uint16(height), ...uint16(width), 3, 1, 0x22, 0, 2, 0x11, 0, 3, 0x11, 0]),
    // In both Huffman tables, the code 0 announces a value of seven bits. For AC, 10000000 ends the block.
    ...segment(0xc4, [0x00, ...codeCounts(1), 7]),
    ...segment(0xc4, [0x10, ...codeCounts(1, 8), 7, 0]),
    ...segment(0xda, [3, 1, 0, 2, 0, 3, 0, 0, 63, 0]),
  ]);
}

/** Turns random bytes into whole MCUs. `levels` holds each component's DC value so far. */
function shapeScan(scan: Buffer, levels: Int32Array): void {
  const words = new Uint32Array(scan.buffer, scan.byteOffset, scan.length / 4);
  for (let at = 0; at < words.length; at++) words[at] = (words[at] as number) & 0x7f7f7f7f;
  for (let at = 0; at < scan.length; ) {
    for (const { component, bytes } of BLOCKS) {
      // DC is coded as a difference. Each steps towards grey, so that the sum stays in range.
      const level = levels[component] as number;
      const bits = level > 0 ? (scan[at] as number) & ~POSITIVE : (scan[at] as number) | POSITIVE;
      levels[component] = level + (level > 0 ? bits - 127 : bits);
      scan[at] = bits;
      at += bytes;
      scan[at - 1] = END_OF_BLOCK;
    }
  }
}

/** A JPEG of coloured noise, in pieces that each take a fraction of a millisecond. Each seed gives other pixels. */
export function drawJpeg(width: number, height: number, seed: number): { bytes: number; pieces: Iterable<Buffer> } {
  const header = writeHeader(width, height);
  const mcus = Math.ceil(width / MCU_SIDE) * Math.ceil(height / MCU_SIDE);
  function* pieces() {
    // A stream cipher is the fastest seeded source of bytes in Node.
    const random = createCipheriv("aes-256-ctr", createHash("sha256").update(String(seed)).digest(), Buffer.alloc(16));
    const levels = new Int32Array(3);
    for (let done = 0; done < mcus; done += MCUS_PER_PIECE) {
      const scan = random.update(Buffer.alloc(MCU_BYTES * Math.min(MCUS_PER_PIECE, mcus - done)));
      shapeScan(scan, levels);
      const isLast = done + MCUS_PER_PIECE >= mcus;
      yield Buffer.concat([...(done === 0 ? [header] : []), scan, ...(isLast ? [END_OF_IMAGE] : [])]);
    }
  }
  return { bytes: header.length + mcus * MCU_BYTES + END_OF_IMAGE.length, pieces: pieces() };
}
