import { existsSync } from "node:fs";
import { InvalidArgumentError } from "commander";

/** `Number` alone would take "", "0x10" and "Infinity". */
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const MAX_INTEGER = 2 ** 31 - 1;

export function numberWhere(expected: string, accepts: (value: number) => boolean = () => true) {
  return (text: string): number => {
    const value = Number(text);
    if (DECIMAL.test(text) && Number.isFinite(value) && accepts(value)) return value;
    throw new InvalidArgumentError(`It must be ${expected}.`);
  };
}

export function integer(min: number, max = MAX_INTEGER) {
  return (text: string): number => {
    const expected = Number(text) > max ? `a whole number from ${min} to ${max}` : `a whole number of at least ${min}`;
    return numberWhere(expected, (value) => Number.isInteger(value) && value >= min && value <= max)(text);
  };
}

export const anyNumber = numberWhere("a number");
export const share = numberWhere("a number from 0 to 1", (value) => value >= 0 && value <= 1);
export const positiveShare = numberWhere("a number above 0 and at most 1", (value) => value > 0 && value <= 1);
export const seed = integer(0, 2 ** 48);
export const seconds = numberWhere("a number of seconds above 0", (value) => value > 0);

export function someText(text: string): string {
  if (text === "") throw new InvalidArgumentError("It must not be empty.");
  return text;
}

export function oneOf<Name extends string>(names: readonly Name[]) {
  return (text: string): Name => {
    const name = names.find((each) => each === text.toLowerCase());
    if (name === undefined) throw new InvalidArgumentError(`It must be one of ${names.join(", ")}.`);
    return name;
  };
}

/** For a flag that may be given several times. */
export function collected<T>(parse: (text: string) => T) {
  return (text: string, earlier: T[] = []): T[] => [...earlier, parse(text)];
}

/** A URL, or what `--url` takes for one: a host and port, such as `localhost:8000`. */
export function namesServer(text: string): boolean {
  return /^[a-z]+:\/\//i.test(text) || (/^([\w.-]+|\[[\da-f:]+\]):\d+(\/|$)/i.test(text) && !existsSync(text));
}
