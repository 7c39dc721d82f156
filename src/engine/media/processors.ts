// Each family's processor in transformers, as a function of an image's size: how it is cut, and how it enters the prompt.
import { InputError } from "../../errors.ts";
import { FieldError } from "../field-error.ts";
import { readGemma4MaxTokens } from "../models/architectures/gemma4-vision.ts";
import { QWEN_MAX_ASPECT_RATIO, readQwenAreaLimits } from "../models/architectures/qwen2-vl.ts";
import type { Config } from "../models/config.ts";
import { measurePiece, type PixelSize, type Vision, type VisionFamily } from "../models/vision.ts";
import type { ImageText } from "../text/image-text.ts";
import type { Filter, Rectangle } from "./types.ts";

/** One resize of an image. */
export interface Stage {
  source: "original" | "previous";
  size: PixelSize;
  crop?: Rectangle;
  /** The parts of the result, after any crop, that go to the encoder. */
  pieces: Rectangle[];
}

export interface ImagePlan {
  filter: Filter;
  stages: Stage[];
  /** It has one run of placeholders for each piece. */
  text: ImageText;
  /** What the chat template writes for an image, if that is not the placeholder. */
  marker?: string;
}

/** Throws an `InputError` for a size that the model cannot take. Its message is put after the image's name. */
export type ImageProcessor = (size: PixelSize) => ImagePlan;

type Layout = (size: PixelSize) => Omit<ImagePlan, "filter">;

const square = (side: number): PixelSize => ({ width: side, height: side });
const roundUp = (value: number, step: number) => Math.ceil(value / step) * step;
const countTokens = (vision: Vision, size: PixelSize) => measurePiece(vision, size).outputRows;

function wholeStage(source: Stage["source"], size: PixelSize): Stage {
  return { source, size, pieces: [{ ...size, left: 0, top: 0 }] };
}

function tiledStage(source: Stage["source"], size: PixelSize, side: number): Stage {
  const pieces: Rectangle[] = [];
  for (let top = 0; top < size.height; top += side) {
    for (let left = 0; left < size.width; left += side) pieces.push({ ...square(side), left, top });
  }
  return { source, size, pieces };
}

/** Gives the longer side a new length, and passes the other side's through `adjust`. */
function scaleLongerSide({ width, height }: PixelSize, length: number, adjust: (side: number) => number): PixelSize {
  const ratio = width / height;
  return width >= height
    ? { width: length, height: adjust(Math.trunc(length / ratio)) }
    : { width: adjust(Math.trunc(length * ratio)), height: length };
}

/** Older configs have a plain number in place of an object of sizes. */
function readSize(config: Config, key: string, name: string, fallback: number): number {
  return config.is(key, fallback) ? fallback : (config.section(key)?.size(name, fallback) ?? fallback);
}

function requireSquare(config: Config, key: string, side: number): void {
  if (config.is(key, side)) return;
  for (const name of ["width", "height"]) config.section(key)?.require(name, side);
}

const IDEFICS_MAX_SIDE = 4096;
const IDEFICS_BORDER = "<fake_token_around_image>";

/** A grid of tiles, and then the whole image as one more. */
function layOutIdefics(vision: Vision, config: Config): Layout {
  const side = vision.tileSize as number;
  const tokens = countTokens(vision, square(side));
  config.section("max_image_size")?.require("longest_edge", side);
  config.require("image_seq_len", tokens);
  const longest = config.section("size")?.size("longest_edge") ?? 4 * side;
  if (longest > IDEFICS_MAX_SIDE) throw config.refusal("size", `its longest_edge must be at most ${IDEFICS_MAX_SIDE}`);
  const splits = config.flag("do_image_splitting", true);
  const overview = [`${IDEFICS_BORDER}<global-img>`, tokens, IDEFICS_BORDER];
  return (original) => {
    const size = scaleLongerSide(original, longest, (other) => Math.max(other + (other % 2), 1));
    const scaled: Stage = { source: "original", size, pieces: [] };
    const last = wholeStage("previous", square(side));
    const length = roundUp(Math.max(size.width, size.height), side);
    if (!splits || length === side) return { stages: [scaled, last], text: overview };
    const canvas = scaleLongerSide(size, length, (other) => roundUp(other, side));
    const tiled = tiledStage("previous", canvas, side);
    const grid = tiled.pieces.flatMap(({ left, top }) => [
      `${IDEFICS_BORDER}<row_${top / side + 1}_col_${left / side + 1}>`,
      tokens,
      left + side === canvas.width ? "\n" : "",
    ]);
    return { stages: [scaled, tiled, last], text: [...grid, "\n", ...overview] };
  };
}

/** The square in the centre. */
function layOutLlava(vision: Vision, config: Config): Layout {
  const side = vision.tileSize as number;
  config.require("do_pad", false);
  const crop = square(side);
  const text = [countTokens(vision, crop)];
  if (!config.is("size", side) && config.section("size")?.has("height")) {
    requireSquare(config, "size", side);
    return () => ({ stages: [wholeStage("original", crop)], text });
  }
  config.require("do_center_crop", true);
  requireSquare(config, "crop_size", side);
  const shortest = readSize(config, "size", "shortest_edge", side);
  if (shortest < side) throw config.refusal("size", `its shortest_edge must be at least the crop's ${side}`);
  return ({ width, height }) => {
    const longer = Math.trunc((shortest * Math.max(width, height)) / Math.min(width, height));
    const size = width <= height ? { width: shortest, height: longer } : { width: longer, height: shortest };
    const corner = { left: Math.floor((size.width - side) / 2), top: Math.floor((size.height - side) / 2) };
    return { stages: [{ ...wholeStage("original", crop), size, crop: { ...crop, ...corner } }], text };
  };
}

const INTERNVL_MAX_TILES = 1024;

/** The grid of tiles that is closest to the image's shape, and then a thumbnail. */
function layOutInternVl(vision: Vision, config: Config): Layout {
  const side = vision.tileSize as number;
  const tokens = countTokens(vision, square(side));
  requireSquare(config, "size", side);
  config.require("image_seq_length", tokens);
  // transformers' processor tiles whatever `crop_to_patches` says.
  const [fewest, most] = [config.size("min_patches", 1), config.size("max_patches", 12)];
  if (most < fewest || most > INTERNVL_MAX_TILES) {
    throw config.refusal("max_patches", `it must be from min_patches to ${INTERNVL_MAX_TILES}`);
  }
  const grids: PixelSize[] = [];
  for (let count = fewest; count <= most; count++) {
    for (let columns = 1; columns <= count; columns++) {
      if (count % columns === 0) grids.push({ width: columns * side, height: (count / columns) * side });
    }
  }
  return ({ width, height }) => {
    const mismatch = (grid: PixelSize) => Math.abs(width / height - grid.width / grid.height);
    // Of grids with the same shape, it takes the largest that the image would more than half fill.
    const isBetter = (grid: PixelSize, best: PixelSize) =>
      mismatch(grid) === mismatch(best)
        ? 2 * width * height > grid.width * grid.height
        : mismatch(grid) < mismatch(best);
    const canvas = grids.reduce((best, grid) => (isBetter(grid, best) ? grid : best));
    const tiled = tiledStage("original", canvas, side);
    const stages = tiled.pieces.length > 1 ? [tiled, wholeStage("original", square(side))] : [tiled];
    return { stages, text: ["<img>", ...stages.flatMap(({ pieces }) => pieces.map(() => tokens)), "</img>"] };
  };
}

/** Python's `round`. */
function roundHalfToEven(value: number): number {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/** The whole image, with sides of whole tokens and an area within the config's limits. */
function layOutQwen(vision: Vision, config: Config): Layout {
  config.require("patch_size", vision.patchSize);
  config.require("merge_size", vision.mergeSize);
  const step = vision.patchSize * vision.mergeSize;
  const { minArea, maxArea } = readQwenAreaLimits(config);
  return ({ width, height }) => {
    if (Math.max(width, height) / Math.min(width, height) > QWEN_MAX_ASPECT_RATIO) {
      throw new InputError(
        `is ${width}x${height}, and this model takes no side over ${QWEN_MAX_ASPECT_RATIO} times the other. Crop or pad it`,
      );
    }
    const fit = (countSteps: (side: number) => number) => ({
      width: countSteps(width) * step,
      height: countSteps(height) * step,
    });
    let size = fit((side) => roundHalfToEven(side / step));
    if (size.width * size.height > maxArea) {
      const shrink = Math.sqrt((width * height) / maxArea);
      size = fit((side) => Math.max(1, Math.floor(side / shrink / step)));
    } else if (size.width * size.height < minArea) {
      const growth = Math.sqrt(minArea / (width * height));
      size = fit((side) => Math.ceil((side * growth) / step));
    }
    return { stages: [wholeStage("original", size)], text: [countTokens(vision, size)] };
  };
}

/** The whole image, stretched to a square. */
function layOutGemma3(vision: Vision, config: Config): Layout {
  const side = vision.tileSize as number;
  const tokens = countTokens(vision, square(side));
  config.require("do_pan_and_scan", false);
  requireSquare(config, "size", side);
  config.require("image_seq_length", tokens);
  const marker = "<start_of_image>";
  const text = [`\n\n${marker}`, tokens, "<end_of_image>\n\n"];
  return () => ({ stages: [wholeStage("original", square(side))], text, marker });
}

/** The whole image, scaled up or down to as many tokens as the config allows. */
function layOutGemma4(vision: Vision, config: Config): Layout {
  const step = vision.patchSize * vision.mergeSize;
  const maxTokens = readGemma4MaxTokens(config);
  return ({ width, height }) => {
    const factor = Math.sqrt((maxTokens * step ** 2) / (width * height));
    const fit = (side: number) => step * Math.floor((factor * side) / step);
    // A thin image becomes one row or column of tokens.
    const isThin = fit(Math.min(width, height)) === 0;
    const size = isThin
      ? scaleLongerSide({ width, height }, maxTokens * step, () => step)
      : { width: fit(width), height: fit(height) };
    return { stages: [wholeStage("original", size)], text: ["<|image>", countTokens(vision, size), "<image|>"] };
  };
}

/** By Pillow's numbers for them. */
const RESAMPLE: Record<number, Filter> = { 1: "lanczos", 2: "bilinear", 3: "bicubic" };

const FAMILIES: Record<VisionFamily, { layOut(vision: Vision, config: Config): Layout; resample: number }> = {
  idefics3: { layOut: layOutIdefics, resample: 1 },
  llava: { layOut: layOutLlava, resample: 3 },
  internvl: { layOut: layOutInternVl, resample: 3 },
  qwen2_vl: { layOut: layOutQwen, resample: 3 },
  qwen3_vl: { layOut: layOutQwen, resample: 3 },
  gemma3: { layOut: layOutGemma3, resample: 2 },
  gemma4: { layOut: layOutGemma4, resample: 3 },
};

/** Refuses a processor's config that it cannot follow. `maxRows` is the largest piece that the encoder takes. */
export function createImageProcessor(vision: Vision, config: Config, maxRows: number): ImageProcessor {
  const family = FAMILIES[vision.family];
  config.require("do_resize", true);
  const filter = RESAMPLE[config.index("resample", family.resample)];
  if (!filter) throw config.refusal("resample", "only 1 (Lanczos), 2 (bilinear) and 3 (bicubic) are supported");
  const layOut = family.layOut(vision, config);
  return (size) => {
    const layout = layOut(size);
    const pieces = layout.stages.flatMap((stage) => stage.pieces);
    const tooLarge = pieces.find((piece) => measurePiece(vision, piece).rows > maxRows);
    if (!tooLarge) return { filter, ...layout };
    const limit = Math.floor(maxRows / vision.mergeSize ** 2);
    throw new FieldError(
      "messages",
      ({ option }) =>
        `is ${size.width}x${size.height}, which takes ${countTokens(vision, tooLarge)} tokens, and the limit is ${limit}. ` +
        `Scale it down, or raise ${option("sessionLen")}`,
    );
  };
}
