// Resizes as Pillow 13 does, bit for bit. Models were trained on its output, and libvips' differs by several levels.
import type { PixelSize } from "../models/vision.ts";

/** Each pixel is one integer, with red in the lowest byte, then green and blue. The top byte is ignored. */
export interface Bitmap extends PixelSize {
  pixels: Int32Array;
}

export interface Rectangle extends PixelSize {
  left: number;
  top: number;
}

const sinc = (x: number) => (x === 0 ? 1 : Math.sin(x * Math.PI) / (x * Math.PI));
const CUBIC_A = -0.5;

/** `weigh` takes a distance from 0 to below `support`. */
const FILTERS = {
  bilinear: { support: 1, weigh: (x: number) => 1 - x },
  bicubic: {
    support: 2,
    weigh: (x: number) =>
      x < 1 ? ((CUBIC_A + 2) * x - (CUBIC_A + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * CUBIC_A,
  },
  lanczos: { support: 3, weigh: (x: number) => sinc(x) * sinc(x / 3) },
};

export type Filter = keyof typeof FILTERS;

/** Weights are fixed-point numbers with this many fraction bits. */
const PRECISION = 22;
const HALF = 1 << (PRECISION - 1);

/** Along one axis, output `i` is the sum of `counts[i]` inputs from `firsts[i]`, with weights from `i * stride`. */
interface Taps {
  firsts: Int32Array;
  counts: Int32Array;
  weights: Int32Array;
  stride: number;
}

/** For `count` of the outputs, from `start`. */
function computeTaps(filter: Filter, inputs: number, outputs: number, start: number, count: number): Taps {
  const { support, weigh } = FILTERS[filter];
  const scale = inputs / outputs;
  const stretch = Math.max(scale, 1);
  const reach = support * stretch;
  const stride = 2 * Math.ceil(reach) + 1;
  const [firsts, counts, weights] = [new Int32Array(count), new Int32Array(count), new Int32Array(count * stride)];
  const exact = new Float64Array(stride);
  for (let at = 0; at < count; at++) {
    const centre = (start + at + 0.5) * scale;
    const first = Math.max(Math.trunc(centre - reach + 0.5), 0);
    const length = Math.min(Math.trunc(centre + reach + 0.5), inputs) - first;
    let total = 0;
    for (let tap = 0; tap < length; tap++) {
      const distance = Math.abs((tap + first - centre + 0.5) * (1 / stretch));
      const weight = distance < support ? weigh(distance) : 0;
      exact[tap] = weight;
      total += weight;
    }
    for (let tap = 0; tap < length; tap++) {
      const weight = (exact[tap] as number) / total;
      weights[at * stride + tap] = Math.trunc(weight * (1 << PRECISION) + (weight < 0 ? -0.5 : 0.5));
    }
    firsts[at] = first;
    counts[at] = length;
  }
  return { firsts, counts, weights, stride };
}

/** The inputs that the taps read. */
function measureReach({ firsts, counts }: Taps): [start: number, length: number] {
  const start = firsts[0] as number;
  return [start, (firsts.at(-1) as number) + (counts.at(-1) as number) - start];
}

function packPixel(red: number, green: number, blue: number): number {
  const r = red >> PRECISION;
  const g = green >> PRECISION;
  const b = blue >> PRECISION;
  if (((r | g | b) & ~255) === 0) return r | (g << 8) | (b << 16);
  return clamp(r) | (clamp(g) << 8) | (clamp(b) << 16);
}

const clamp = (value: number) => Math.max(0, Math.min(value, 255));

/**
 * Computes one output for each of `count` lines of the input. The inputs of a sum are `tapStep` apart, and the lines
 * `lineStep`, so the two passes differ only in these steps. Two lines share each load of a weight.
 */
function convolve(
  input: Int32Array,
  from: number,
  tapStep: number,
  lineStep: number,
  weights: Int32Array,
  output: Int32Array,
  to: number,
  outputStep: number,
  count: number,
): void {
  const taps = weights.length;
  for (let line = 0; line < count; line += 2) {
    // An odd last line is computed twice.
    const second = line + 1 < count ? 1 : 0;
    const gap = second * lineStep;
    let at = (from + line * lineStep) | 0;
    let r0 = HALF;
    let g0 = HALF;
    let b0 = HALF;
    let r1 = HALF;
    let g1 = HALF;
    let b1 = HALF;
    for (let tap = 0; tap < taps; tap++, at = (at + tapStep) | 0) {
      const weight = weights[tap] as number;
      const p0 = input[at] as number;
      const p1 = input[(at + gap) | 0] as number;
      r0 = (r0 + Math.imul(p0 & 255, weight)) | 0;
      g0 = (g0 + Math.imul((p0 >> 8) & 255, weight)) | 0;
      b0 = (b0 + Math.imul((p0 >> 16) & 255, weight)) | 0;
      r1 = (r1 + Math.imul(p1 & 255, weight)) | 0;
      g1 = (g1 + Math.imul((p1 >> 8) & 255, weight)) | 0;
      b1 = (b1 + Math.imul((p1 >> 16) & 255, weight)) | 0;
    }
    output[to + line * outputStep] = packPixel(r0, g0, b0);
    output[to + (line + second) * outputStep] = packPixel(r1, g1, b1);
  }
}

function listWeights({ counts, weights, stride }: Taps): Int32Array[] {
  return Array.from(counts, (count, at) => weights.subarray(at * stride, at * stride + count));
}

/** Rows that the horizontal pass takes together. Their part under the filter stays in the first-level cache. */
const BAND_ROWS = 8;

/** Resamples `height` rows from `top`. The image's first column is the taps' input `origin`. */
function* resampleRows(image: Bitmap, taps: Taps, origin: number, top: number, height: number) {
  const weights = listWeights(taps);
  const width = weights.length;
  const pixels = new Int32Array(width * height);
  for (let y = 0; y < height; y += BAND_ROWS) {
    const rows = Math.min(BAND_ROWS, height - y);
    for (let x = 0; x < width; x++) {
      const from = (top + y) * image.width + (taps.firsts[x] as number) - origin;
      convolve(image.pixels, from, 1, image.width, weights[x] as Int32Array, pixels, y * width + x, width, rows);
    }
    yield;
  }
  return { width, height, pixels };
}

/** Resamples `width` columns from `left`. The image's first row is the taps' input `origin`. */
function* resampleColumns(image: Bitmap, taps: Taps, origin: number, left: number, width: number) {
  const weights = listWeights(taps);
  const height = weights.length;
  const pixels = new Int32Array(width * height);
  for (let y = 0; y < height; y++) {
    const from = ((taps.firsts[y] as number) - origin) * image.width + left;
    convolve(image.pixels, from, image.width, 1, weights[y] as Int32Array, pixels, y * width, 1, width);
    yield;
  }
  return { width, height, pixels };
}

/** Each pass rounds to 8 bits, so their order shows in the result. */
function isVerticalFirst(from: PixelSize, to: PixelSize): boolean {
  return from.height > to.height && from.height - to.height > 2 * (from.width - to.width);
}

/** The most pixels that `resize` allocates. */
export function countResizePixels(from: PixelSize, to: PixelSize, crop: PixelSize = to): number {
  const between = isVerticalFirst(from, to) ? from.width * crop.height : crop.width * from.height;
  return between + crop.width * crop.height;
}

/**
 * Resizes an image and crops the result. Only the cropped part is computed, since a thin image can grow huge before
 * its crop. It yields often, so that its caller can do other work or give up.
 */
export function* resize(
  image: Bitmap,
  size: PixelSize,
  filter: Filter,
  crop: Rectangle = { ...size, left: 0, top: 0 },
): Generator<undefined, Bitmap> {
  const keepsWidth = size.width === image.width && crop.width === size.width;
  const keepsHeight = size.height === image.height && crop.height === size.height;
  if (keepsWidth && keepsHeight) return image;
  const across = computeTaps(filter, image.width, size.width, crop.left, crop.width);
  const down = computeTaps(filter, image.height, size.height, crop.top, crop.height);
  if (keepsHeight) return yield* resampleRows(image, across, 0, 0, image.height);
  if (keepsWidth) return yield* resampleColumns(image, down, 0, 0, image.width);
  if (isVerticalFirst(image, size)) {
    const [left, width] = measureReach(across);
    return yield* resampleRows(yield* resampleColumns(image, down, 0, left, width), across, left, 0, crop.height);
  }
  const [top, height] = measureReach(down);
  return yield* resampleColumns(yield* resampleRows(image, across, 0, top, height), down, top, 0, crop.width);
}

/** Gives a part of the image as three bytes a pixel. */
export function cutRgb(image: Bitmap, { left, top, width, height }: Rectangle): Uint8Array<ArrayBuffer> {
  const { pixels } = image;
  const rgb = new Uint8Array(3 * width * height);
  for (let y = 0, to = 0; y < height; y++) {
    const start = (top + y) * image.width + left;
    for (let at = start; at < start + width; at++) {
      const pixel = pixels[at] as number;
      rgb[to++] = pixel;
      rgb[to++] = pixel >> 8;
      rgb[to++] = pixel >> 16;
    }
  }
  return rgb;
}
