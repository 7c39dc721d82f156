// EBNF for JSON numbers within bounds.
import { EMPTY, literal, type Rules } from "./ebnf.ts";

/** Digits are limited, like whitespace, so that a model cannot pad until its token limit. An int64 holds 18. */
const INTEGER_DIGITS = 18;
const FRACTION_DIGITS = 17;
/** A double keeps this many digits. With more, a multiple would no longer be one once it is parsed. */
const EXACT_DIGITS = 15;
const MAX_RULES = 2000;

export interface Bounds {
  minimum?: number;
  maximum?: number;
  exclusiveMinimum?: number;
  exclusiveMaximum?: number;
  multipleOf?: number;
}

/** The smallest double above `value`. */
function nextUp(value: number): number {
  if (value === 0) return Number.MIN_VALUE;
  const bits = new BigInt64Array(Float64Array.of(value).buffer);
  return new Float64Array(BigInt64Array.of((bits[0] as bigint) + (value > 0 ? 1n : -1n)).buffer)[0] as number;
}

/** The least integer that is at least `value` times 10 to the `decimals`. */
function scaleUp(value: number, decimals: number): bigint {
  const [mantissa = "", exponent] = value.toExponential().split("e");
  const shift = Number(exponent) + decimals - (mantissa.split(".")[1]?.length ?? 0);
  const digits = BigInt(mantissa.replace(".", ""));
  if (shift >= 0) return digits * 10n ** BigInt(shift);
  const divisor = 10n ** BigInt(-shift);
  return digits / divisor + (digits % divisor > 0n ? 1n : 0n);
}

/** Numbers are counted in units of the last of `decimals` places, and must be a multiple of `step` units. */
interface Grid {
  decimals: number;
  step: bigint;
}

const gcd = (a: bigint, b: bigint): bigint => (b === 0n ? a : gcd(b, a % b));

function findGrid(type: "integer" | "number", multipleOf: number | undefined): Grid {
  if (multipleOf === undefined) return { decimals: type === "integer" ? 0 : FRACTION_DIGITS, step: 1n };
  const [mantissa = "", exponent] = multipleOf.toExponential().split("e");
  const decimals = Math.max(0, (mantissa.split(".")[1]?.length ?? 0) - Number(exponent));
  const step = scaleUp(multipleOf, decimals);
  return type === "number" ? { decimals, step } : { decimals: 0, step: step / gcd(step, 10n ** BigInt(decimals)) };
}

/** Numbers from `low` to `high`, which are not negative. Gives undefined if they take too many rules. */
function writeMagnitudes(rules: Rules, low: bigint, high: bigint, { decimals, step }: Grid): string[] | undefined {
  // `from` and `to` bound the digits that remain, and `remainder` is that of the number so far. Digits left out at the
  // end of a fraction count as zeros.
  const known = new Map<string, string>();
  const writeDigits = (from: string, to: string, remainder: bigint): string | undefined => {
    const toNextMultiple = (step - ((remainder + BigInt(from)) % step)) % step;
    if (BigInt(from) + toNextMultiple > BigInt(to) || known.size > MAX_RULES) return undefined;
    if (from === "") return "";
    const key = `${from} ${to} ${remainder}`;
    if (!known.has(key)) {
      const [first, last] = [Number(from[0]), Number(to[0])];
      const [zeros, nines] = ["0".repeat(from.length - 1), "9".repeat(from.length - 1)];
      const digitsByRest = new Map<string, string>();
      for (let digit = first; digit <= last; digit++) {
        const rest = writeDigits(
          digit === first ? from.slice(1) : zeros,
          digit === last ? to.slice(1) : nines,
          (remainder + BigInt(digit + zeros)) % step,
        );
        if (rest !== undefined) digitsByRest.set(rest, `${digitsByRest.get(rest) ?? ""}${digit}`);
      }
      const point = from.length === decimals ? literal(".") : "";
      const mayEnd = from.length <= decimals && Number(from) === 0 && remainder === 0n;
      const longer = [...digitsByRest].map(([rest, digits]) => `${point} [${digits}] ${rest}`);
      known.set(key, rules.add(...longer, ...(mayEnd ? [EMPTY] : [])));
    }
    return known.get(key);
  };
  const alternatives = Array.from({ length: INTEGER_DIGITS }, (_, index) => decimals + index + 1).flatMap((length) => {
    const least = length === decimals + 1 ? 0n : 10n ** BigInt(length - 1);
    const most = 10n ** BigInt(length) - 1n;
    const [from, to] = [low > least ? low : least, high < most ? high : most];
    if (from > to) return [];
    return writeDigits(String(from).padStart(length, "0"), String(to).padStart(length, "0"), 0n) ?? [];
  });
  return known.size > MAX_RULES ? undefined : alternatives;
}

function writeUnbounded(rules: Rules, type: "integer" | "number"): string[] {
  const digits = (min: number, max: number) => rules.repeat(["[0-9]"], min, max);
  const positive = `[1-9] ${digits(0, INTEGER_DIGITS - 1)}`;
  if (type === "integer") return ['"0"', positive, `"-" ${positive}`];
  const fraction = rules.add(EMPTY, `"." ${digits(1, FRACTION_DIGITS)}`);
  const exponent = rules.add(EMPTY, `[eE] ${digits(1, 2)}`, `[eE] [+\\-] ${digits(1, 2)}`);
  return [`${rules.add('"0"', '"-0"', positive, `"-" ${positive}`)} ${fraction} ${exponent}`];
}

/**
 * Gives the alternatives of a number's rule: none if no number fits, and undefined if `multipleOf` takes too many rules.
 * A bounded number has no exponent.
 */
export function writeNumber(rules: Rules, type: "integer" | "number", bounds: Bounds): string[] | undefined {
  const { minimum = -1e19, maximum = 1e19, exclusiveMinimum = -1e19, exclusiveMaximum = 1e19, multipleOf } = bounds;
  const grid = findGrid(type, multipleOf);
  const limit = multipleOf === undefined ? 1e19 : (10 ** EXACT_DIGITS - 1) / 10 ** grid.decimals;
  const least = Math.max(minimum, nextUp(exclusiveMinimum), -limit);
  const most = Math.min(maximum, -nextUp(-exclusiveMaximum), limit);
  if (least < -1e18 && most > 1e18) return writeUnbounded(rules, type);
  const [low, high] = [scaleUp(least, grid.decimals), -scaleUp(-most, grid.decimals)];
  const positives = writeMagnitudes(rules, low, high, grid);
  const negatives = writeMagnitudes(rules, high < 0n ? -high : 1n, -low, grid);
  return positives && negatives && [...positives, ...negatives.map((digits) => `"-" ${digits}`)];
}
