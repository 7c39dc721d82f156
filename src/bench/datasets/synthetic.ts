import { InputError } from "../../errors.ts";
import { MAX_IMAGE_SIDE } from "./image-files.ts";

/** Lengths in tokens, from `min` to `max`: uniform, or normal and cut off there. */
export interface Lengths {
  min: number;
  max: number;
  normal?: { mean: number; deviation: number };
}

/** Synthetic requests. */
export interface SyntheticDataset {
  kind: "synthetic";
  name: string;
  input: Lengths;
  /** Embeddings and rerank need none. */
  output: Lengths | undefined;
  /** Tokens that every conversation starts with, on top of `input`. */
  prefix: number;
  /** How many different prefixes there are. */
  prefixes: number;
  /** The images of each turn, with their size in pixels. */
  images?: { count: number; width: number; height: number };
}

const SCHEME = "random:";
const MAX_DEVIATIONS = 3;
const KEYS = ["in", "out", "prefix", "prefixes", "images", "image-size"];
const MAX_IMAGES = 100;
const DEFAULT_IMAGE_SIZE = "512x512";

export function isSyntheticDataset(source: string): boolean {
  return source.startsWith(SCHEME);
}

function parseLengths(text: string): Lengths | undefined {
  const [, first, mark, second] = /^([1-9]\d{0,6})(?:(\.\.|-|~)(\d{1,7}))?$/.exec(text) ?? [];
  if (first === undefined) return undefined;
  const [a, b] = [Number(first), Number(second ?? first)];
  if (mark !== "~") return a <= b ? { min: a, max: b } : undefined;
  // As far below the mean as above it, so that the mean holds.
  const reach = Math.min(MAX_DEVIATIONS * b, a - 1);
  return { min: a - reach, max: a + reach, normal: { mean: a, deviation: b } };
}

export function badSyntheticDataset(source: string, cause: string): InputError {
  return new InputError(
    `Bad synthetic dataset "${source}": ${cause}. Write it like random:in=512,out=128, and add ` +
      "prefix=1000,prefixes=8 or images=2,image-size=512x512 if wanted. " +
      "A length may be uniform, as 256..1024, or normal, as 512~100.",
  );
}

export function parseSyntheticDataset(source: string): SyntheticDataset {
  const refuse = (cause: string): never => {
    throw badSyntheticDataset(source, cause);
  };
  const given = new Map<string, string>();
  for (const part of source.slice(SCHEME.length).split(",")) {
    const [, key = "", text = ""] = /^\s*([\w-]+)=(\S*)\s*$/.exec(part) ?? [];
    const hint = /turns/.test(part) ? "; turns are set by --turns" : "";
    if (!KEYS.includes(key)) refuse(`"${part}" is not one of ${KEYS.join("=, ")}=${hint}`);
    if (given.has(key)) refuse(`"${key}" is given twice`);
    given.set(key, text);
  }
  const refuseValue = (key: string, expected: string) => refuse(`"${key}=${given.get(key)}" is not ${expected}`);
  const lengths = (key: string) => {
    const text = given.get(key);
    if (text === undefined || (key === "prefix" && text === "0")) return undefined;
    return parseLengths(text) ?? refuseValue(key, "a length, in whole numbers from 1 to 9,999,999");
  };
  const whole = (key: string, least: number, most: number) => {
    const count = /^\d+$/.test(given.get(key) ?? `${least}`) ? Number(given.get(key) ?? least) : Number.NaN;
    return count >= least && count <= most ? count : refuseValue(key, `a whole number from ${least} to ${most}`);
  };
  const [input, output, prefix] = ["in", "out", "prefix"].map(lengths);
  if (prefix && prefix.min !== prefix.max) refuse("the prefix has one length");
  if (given.has("prefixes") && !prefix) refuse("prefixes= needs their length, as prefix=");
  if (given.has("image-size") && !given.has("images")) refuse("image-size= needs their number, as images=");
  const count = whole("images", 0, MAX_IMAGES);
  const size = /^(\d+)x(\d+)$/i.exec(given.get("image-size") ?? DEFAULT_IMAGE_SIZE) ?? [];
  const [width, height] = [Number(size[1]), Number(size[2])];
  if (![width, height].every((side) => side >= 1 && side <= MAX_IMAGE_SIDE)) {
    refuseValue("image-size", `a width and a height like 640x480, each of up to ${MAX_IMAGE_SIDE} pixels`);
  }
  return {
    kind: "synthetic",
    name: source,
    input: input ?? refuse('"in" is missing'),
    output,
    prefix: prefix?.max ?? 0,
    prefixes: whole("prefixes", 1, 1e6),
    ...(count > 0 && { images: { count, width, height } }),
  };
}
