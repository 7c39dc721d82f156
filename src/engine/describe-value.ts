import { inspect } from "node:util";

/** A caller's value on one short line, for a message that refuses it. */
export function describeValue(value: unknown): string {
  return inspect(value, { depth: 1, maxArrayLength: 4, maxStringLength: 40, breakLength: Number.POSITIVE_INFINITY });
}
