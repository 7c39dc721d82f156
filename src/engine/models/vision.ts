// A vision model's geometry, as plain data: how a piece of an image becomes the encoder's rows, and then tokens.
import { NO_PATCH, type PieceLayout } from "../executor.ts";
import type { PieceSize } from "./encoder-plan.ts";

/** Which of transformers' processors prepares the images and their place in the prompt. */
export type VisionFamily = "idefics3" | "llava" | "internvl" | "qwen2_vl" | "qwen3_vl" | "gemma3" | "gemma4";

export interface Vision {
  family: VisionFamily;
  /** The placeholder, whose embedding an output row of the encoder replaces. */
  imageTokenId: number;
  /** In pixels. Those past the last whole patch are not read. */
  patchSize: number;
  /** A square of this many patches on a side becomes one token. */
  mergeSize: number;
  /** In pixels, the side of every piece. Without it, a piece is a whole image, with sides of whole tokens. */
  tileSize?: number | undefined;
  /** The encoder's first row. If it is kept, it is also the piece's first token. */
  classToken?: "dropped" | "kept" | undefined;
  /**
   * Learned positions for a square of `side` patches, after any class token's, and how other grids look them up. An
   * `axial` table has one for each column and then one for each row, and a patch takes the sum of its two. In
   * `axial-pairs`, those of columns and rows alternate.
   */
  positionTable?: { side: number; lookup: "nearest" | "bilinear" | "axial" | "axial-pairs" } | undefined;
  /** In tokens, the side of an attention window. */
  windowSize?: number | undefined;
  /** The encoder rotates by row and column, and the decoder uses M-RoPE. */
  mrope?: boolean | undefined;
  /** Only the encoder rotates by row and column. */
  encoderRope?: boolean | undefined;
}

export interface Grid {
  rows: number;
  columns: number;
}

export interface PixelSize {
  width: number;
  height: number;
}

/** A piece's tokens, without any class token. They enter the prompt row by row. */
export function measureTokenGrid({ patchSize, mergeSize }: Vision, { width, height }: PixelSize): Grid {
  return { rows: Math.floor(height / patchSize / mergeSize), columns: Math.floor(width / patchSize / mergeSize) };
}

/** `outputRows` is the piece's number of placeholder tokens. */
export function measurePiece(vision: Vision, size: PixelSize): PieceSize {
  const { classToken, mergeSize, windowSize } = vision;
  const { rows, columns } = measureTokenGrid(vision, size);
  return {
    rows: rows * columns * mergeSize ** 2 + (classToken ? 1 : 0),
    outputRows: rows * columns + (classToken === "kept" ? 1 : 0),
    windowRows: windowSize && Math.min(rows, windowSize) * Math.min(columns, windowSize) * mergeSize ** 2,
  };
}

/** Calls `visit` with the corner of each square of `step` on a side, row by row. */
function scan({ rows, columns }: Grid, step: number, visit: (row: number, column: number) => void): void {
  for (let row = 0; row < rows; row += step) for (let column = 0; column < columns; column += step) visit(row, column);
}

/** For one of `count` places along an axis, the table's places that it takes, with their weights. */
function listTaps({ side, lookup }: NonNullable<Vision["positionTable"]>, at: number, count: number) {
  if (lookup === "nearest") return [{ place: Math.floor((at * side) / count), weight: 1 }];
  // The corners are aligned.
  const exact = Math.fround((at * (side - 1)) / Math.max(count - 1, 1));
  const place = Math.floor(exact);
  return [
    { place, weight: 1 - (exact - place) },
    { place: Math.min(place + 1, side - 1), weight: exact - place },
  ];
}

function lookUpPositions(vision: Vision, patches: number[], grid: Grid): PieceLayout["learnedPositions"] {
  const { positionTable: table, classToken } = vision;
  if (!table) return undefined;
  if (table.lookup === "axial" || table.lookup === "axial-pairs") {
    const [stride, firstRow] = table.lookup === "axial" ? [1, table.side] : [2, 1];
    const locate = (patch: number) => [
      stride * (patch % grid.columns),
      firstRow + stride * Math.floor(patch / grid.columns),
    ];
    return { ids: Int32Array.from(patches.flatMap(locate)) };
  }
  const first = classToken ? 1 : 0;
  const downs = Array.from({ length: grid.rows }, (_, row) => listTaps(table, row, grid.rows));
  const acrosses = Array.from({ length: grid.columns }, (_, column) => listTaps(table, column, grid.columns));
  const [ids, weights]: [number[], number[]] = [classToken ? [0] : [], classToken ? [1] : []];
  for (const patch of patches.slice(first)) {
    for (const down of downs[Math.floor(patch / grid.columns)] ?? []) {
      for (const across of acrosses[patch % grid.columns] ?? []) {
        ids.push(first + down.place * table.side + across.place);
        weights.push(down.weight * across.weight);
      }
    }
  }
  return { ids: Int32Array.from(ids), weights: table.lookup === "nearest" ? undefined : Float32Array.from(weights) };
}

/** The encoder's rows go window by window, then token by token, so that each window is one run of rows. */
export function layOutPiece(vision: Vision, size: PixelSize): PieceLayout {
  const { classToken, mergeSize, windowSize, mrope, encoderRope } = vision;
  const tokens = measureTokenGrid(vision, size);
  const grid = { rows: tokens.rows * mergeSize, columns: tokens.columns * mergeSize };
  const window = windowSize ?? Math.max(tokens.rows, tokens.columns);
  const patches = classToken ? [NO_PATCH] : [];
  const windowEnds: number[] = [];
  const kept = classToken === "kept" ? 1 : 0;
  const mergedRows = new Int32Array(kept + grid.rows * grid.columns);
  scan(tokens, window, (top, left) => {
    const inWindow = { rows: Math.min(window, tokens.rows - top), columns: Math.min(window, tokens.columns - left) };
    scan(inWindow, 1, (down, across) => {
      const [row, column] = [top + down, left + across];
      let merged = kept + (row * tokens.columns + column) * mergeSize ** 2;
      scan({ rows: mergeSize, columns: mergeSize }, 1, (y, x) => {
        mergedRows[merged++] = patches.length;
        patches.push((row * mergeSize + y) * grid.columns + column * mergeSize + x);
      });
    });
    windowEnds.push(patches.length);
  });
  const locate = (patch: number) => [Math.floor(patch / grid.columns), patch % grid.columns];
  return {
    patches: Int32Array.from(patches),
    learnedPositions: lookUpPositions(vision, patches, grid),
    ropePositions: mrope || encoderRope ? Int32Array.from(patches.flatMap(locate)) : undefined,
    windowEnds: windowSize ? Int32Array.from(windowEnds) : undefined,
    mergedRows,
  };
}

/** An image's placeholders: `rows * columns` tokens of the prompt, from `start`. */
export interface PlacedGrid extends Grid {
  start: number;
}

/**
 * M-RoPE's time, row and column for each of `length` tokens from `start`. `images` are all of the sequence's, in order.
 * Text has three equal positions, and after an image it goes on from the image's longer side.
 */
export function listMropePositions(images: readonly PlacedGrid[], start: number, length: number): Int32Array {
  const positions = new Int32Array(3 * length);
  let [next, delta] = [0, 0];
  for (let index = start; index < start + length; index++) {
    let image = images[next];
    for (; image && index >= image.start + image.rows * image.columns; image = images[++next]) {
      delta += Math.max(image.rows, image.columns) - image.rows * image.columns;
    }
    const at = 3 * (index - start);
    if (image && index >= image.start) {
      const [time, offset] = [image.start + delta, index - image.start];
      positions.set([time, time + Math.floor(offset / image.columns), time + (offset % image.columns)], at);
    } else positions.fill(index + delta, at, at + 3);
  }
  return positions;
}
