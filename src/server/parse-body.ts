import type { z } from "zod";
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
