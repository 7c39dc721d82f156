import { z } from "zod";
import { describeValue } from "../errors.ts";
import { ApiError } from "./api-error.ts";

const KINDS: Record<string, string> = {
  string: "a string",
  number: "a number",
  int: "a whole number",
  boolean: "true or false",
  array: "an array",
  object: "an object",
  record: "an object",
};

// `z.array` checks every item and reports every bad one, which for a million items would block all streams for seconds.
// These three take its place.

export const anyArray = (error: string) => z.custom<unknown[]>(Array.isArray, { error });

export const stringArray = (error: string) =>
  z.custom<string[]>((value) => Array.isArray(value) && value.every((item) => typeof item === "string"), { error });

/** The items are checked only if there are at most `max`. */
export function shortArray<Item extends z.ZodType>(item: Item, max: number, unit: string) {
  return anyArray("an array")
    .refine(({ length }) => length <= max, { error: `at most ${max} ${unit}` })
    .pipe(z.array(item));
}

/**
 * Parses a body against a schema, and throws an `ApiError` that names the bad field. If `body` is only part of the
 * request, `at` is its path. A schema's own messages must complete the sentence "FIELD must be ...".
 */
export function parseBody<Schema extends z.ZodType>(schema: Schema, body: unknown, at = ""): z.output<Schema> {
  const parsed = schema.safeParse(body, {
    reportInput: true,
    error: (issue) => (issue.code === "invalid_type" ? KINDS[issue.expected] : undefined),
  });
  if (parsed.success) return parsed.data;
  const { path, message, input } = parsed.error.issues[0] as z.core.$ZodIssue;
  const steps = path.map((key) => (typeof key === "number" ? `[${key}]` : `.${String(key)}`));
  const field = (at + steps.join("")).replace(/^\./, "");
  const found = input === undefined ? "and is missing" : `not ${describeValue(input)}`;
  throw new ApiError("invalid", `${field || "The body"} must be ${message}, ${found}.`, field || undefined);
}
