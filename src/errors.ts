import { inspect } from "node:util";

/** Bad usage or input. The message names the cause and the fix. Commands print only the message, and exit with 2. */
export class InputError extends Error {
  override readonly name = "InputError";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

const MAX_VALUE_LENGTH = 100;

/** Formats a caller's value on one short line, for an error message. */
export function describeValue(value: unknown): string {
  const line = inspect(value, {
    depth: 1,
    maxArrayLength: 4,
    maxStringLength: 40,
    breakLength: Number.POSITIVE_INFINITY,
  });
  return line.length > MAX_VALUE_LENGTH ? `${line.slice(0, MAX_VALUE_LENGTH)}…` : line;
}
