import { inspect } from "node:util";

const LONGEST = 100;

/** A caller's value on one short line, for a message that refuses it. */
export function describeValue(value: unknown): string {
  const line = inspect(value, {
    depth: 1,
    maxArrayLength: 4,
    maxStringLength: 40,
    breakLength: Number.POSITIVE_INFINITY,
  });
  return line.length > LONGEST ? `${line.slice(0, LONGEST)}…` : line;
}
