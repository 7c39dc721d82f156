import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";

/** A rule for one field. Two flat tables of them need no schema library, which would double the time to import. */
export interface FieldRule {
  /** Completes "X must be". */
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

/** Refuses unknown fields, and those that break their rule. Any field may be undefined. */
export function checkFields<Fields>(
  noun: string,
  input: unknown,
  rules: Record<keyof Fields, FieldRule>,
  nameOf: (key: keyof Fields) => string = String,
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
    throw new InputError(`${nameOf(key)} must be ${rules[key].expected}, not ${describeValue(value)}.`);
  }
}
