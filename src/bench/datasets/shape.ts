import { InputError } from "../../errors.ts";

/** Synthetic requests of exact lengths, in tokens. */
export interface Shape {
  kind: "shape";
  name: string;
  inputTokens: number;
  outputTokens: number;
}

const PREFIX = "random:";

export function isShape(source: string): boolean {
  return source.startsWith(PREFIX);
}

export function parseShape(source: string): Shape {
  const refuse = (cause: string) =>
    new InputError(`Bad shape "${source}": ${cause}. Write it like random:in=512,out=128.`);
  const lengths = new Map<string, number>();
  for (const part of source.slice(PREFIX.length).split(",")) {
    const [, key, digits] = /^\s*(in|out)=([1-9]\d{0,8})\s*$/.exec(part) ?? [];
    if (!key) throw refuse(`"${part}" is not in=N or out=N, with N a whole number of at least 1`);
    if (lengths.has(key)) throw refuse(`"${key}" is given twice`);
    lengths.set(key, Number(digits));
  }
  const inputTokens = lengths.get("in");
  const outputTokens = lengths.get("out");
  if (!inputTokens || !outputTokens) throw refuse(`"${inputTokens ? "out" : "in"}" is missing`);
  return { kind: "shape", name: source, inputTokens, outputTokens };
}
