import { InputError } from "../../errors.ts";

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
  output: Lengths;
  /** Tokens that every conversation starts with, on top of `input`. */
  prefix: number;
}

const SCHEME = "random:";
const MAX_DEVIATIONS = 3;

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

export function parseSyntheticDataset(source: string): SyntheticDataset {
  const refuse = (cause: string) =>
    new InputError(
      `Bad synthetic dataset "${source}": ${cause}. Write it like random:in=512,out=128, with an optional prefix=N. ` +
        "A length may be uniform, as 256..1024, or normal, as 512~100.",
    );
  const lengths = new Map<string, Lengths>();
  for (const part of source.slice(SCHEME.length).split(",")) {
    const [, key, text = ""] = /^\s*(in|out|prefix)=(\S*)\s*$/.exec(part) ?? [];
    if (!key)
      throw refuse(`"${part}" is not in=, out= or prefix=${/turns/.test(part) ? "; turns are set by --turns" : ""}`);
    if (lengths.has(key)) throw refuse(`"${key}" is given twice`);
    const parsed = part.trim() === "prefix=0" ? { min: 0, max: 0 } : parseLengths(text);
    if (!parsed) throw refuse(`"${part}" is not a length, in whole numbers from 1 to 9,999,999`);
    if (key === "prefix" && parsed.min !== parsed.max) throw refuse("the prefix has one length");
    lengths.set(key, parsed);
  }
  const input = lengths.get("in");
  const output = lengths.get("out");
  if (!input || !output) throw refuse(`"${input ? "out" : "in"}" is missing`);
  return { kind: "synthetic", name: source, input, output, prefix: lengths.get("prefix")?.max ?? 0 };
}
