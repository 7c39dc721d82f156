import { describeValue, InputError } from "../errors.ts";

/** The check of one option or setting. Importing a schema library for these would double the library's import time. */
export interface FieldRule {
  /** Completes the sentence "FIELD must be ...". */
  expected: string;
  accepts(value: unknown): boolean;
}

export function number(expected: string, inRange: (value: number) => boolean): FieldRule {
  return { expected, accepts: (value) => typeof value === "number" && Number.isFinite(value) && inRange(value) };
}

export function wholeNumber(min: number, max?: number): FieldRule {
  return number(
    max === undefined ? `a whole number of at least ${min}` : `a whole number from ${min} to ${max}`,
    (value) => Number.isSafeInteger(value) && value >= min && value <= (max ?? value),
  );
}

export const BOOLEAN: FieldRule = { expected: "true or false", accepts: (value) => typeof value === "boolean" };

/**
 * Throws if `input` has an unknown field, or a field that breaks its rule. Any field may be undefined.
 * `createError` gets the field and the rest of the sentence, such as "must be true or false, not 1".
 */
export function checkFields<Fields>(
  noun: string,
  input: unknown,
  rules: Record<keyof Fields, FieldRule>,
  createError: (key: keyof Fields, problem: string) => InputError,
): asserts input is Fields {
  if (typeof input !== "object" || input === null) {
    throw new InputError(`The ${noun}s must be an object, not ${describeValue(input)}.`);
  }
  for (const [name, value] of Object.entries(input)) {
    if (!Object.hasOwn(rules, name)) {
      throw new InputError(`Unknown ${noun} ${name}. The ${noun}s are ${Object.keys(rules).join(", ")}.`);
    }
    const key = name as keyof Fields;
    if (value === undefined || rules[key].accepts(value)) continue;
    throw createError(key, `must be ${rules[key].expected}, not ${describeValue(value)}`);
  }
}
