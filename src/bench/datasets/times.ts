import { InputError } from "../../errors.ts";
import { counted } from "../words.ts";
import { numberIn } from "./fields.ts";

const DATE_TIME = /^(.+?)[T ](\d\d?)(:\d\d:\d\d)(?:[.,](\d+))? ?(AM|PM)? ?(Z|UTC|[+-]\d\d:?\d\d)?$/i;
const MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split(" ");

/** Numbers as spreadsheets spell them. 1,234 fits none, since its comma may be either mark. */
const SPELLINGS: [pattern: RegExp, decimalMark: string][] = [
  [/^\d{1,3}(([,\s']\d{3})+\.\d+|(,\d{3}){2,})$/, "."],
  [/^\d{1,3}(([.\s']\d{3})+,\d+|(\.\d{3}){2,}|([\s']\d{3})+)$/, ","],
  [/^(?![1-9]\d{0,2},\d{3}$)\d+,\d+$/, ","],
];

function amountIn(text: string): number {
  const mark = SPELLINGS.find(([pattern]) => pattern.test(text))?.[1];
  if (mark === undefined) return numberIn(text);
  const [whole = "", fraction = "0"] = text.split(mark);
  return Number(`${whole.replace(/\D/g, "")}.${fraction}`);
}

/** Year, month and day. Undefined for 01/02/2024, which is two dates. */
function dateIn(text: string): unknown[] | undefined {
  const [a = "", b = "", c = ""] = text.toLowerCase().split(/[-/., ]+/);
  const named = (part: string) => MONTHS.indexOf(part.slice(0, 3)) + 1;
  if (a.length === 4 && !named(a)) return [a, b, c];
  if (named(a)) return [c, named(a), b];
  if (named(b) || text.includes(".") || Number(a) > 12) return [c, named(b) || b, a];
  return Number(b) > 12 || Number(a) === Number(b) ? [c, a, b] : undefined;
}

/** NaN unless it can be read for certain. Only differences matter, so a time with no zone is read as UTC. */
export function timeIn(value: unknown, unitMs: number): number {
  if (value instanceof Date) return value.getTime();
  if (typeof value !== "string") return numberIn(value) * unitMs;
  const text = value.normalize("NFKC").trim();
  const parts = DATE_TIME.exec(text);
  if (!parts) return amountIn(text) * unitMs;
  const [, dateText = "", hourText, rest, fraction = "0", half, zone = "Z"] = parts;
  const [year, month, day] = dateIn(dateText) ?? [];
  if (!/^\d{4}$/.test(`${year}`)) return Number.NaN;
  const hour = half ? (Number(hourText) % 12) + (/p/i.test(half) ? 12 : 0) : hourText;
  const two = (part: unknown) => `${part}`.padStart(2, "0");
  const whole = Date.parse(`${year}-${two(month)}-${two(day)}T${two(hour)}${rest}${/\d/.test(zone) ? zone : "Z"}`);
  return whole + 1000 * Number(`0.${fraction}`);
}

/** What `--time-unit` takes, in milliseconds. */
export const TIME_UNITS = { s: 1000, ms: 1 } as const;
export type TimeUnit = keyof typeof TIME_UNITS;

/** A file's times, as the bare numbers that it has. */
export interface BareTimes {
  count: number;
  first: number;
  last: number;
  hasFractions: boolean;
}

/** Unix time from 2001 to 2286. */
const UNIX_SECONDS = { from: 1e9, to: 1e10 };
/** Read as milliseconds, mean gaps under these would be 10 and 200 requests a second. Fractions hint at seconds. */
const SHORT_GAP = { withFractions: 100, whole: 5 };
/** Fewer whole numbers than this may be close together by chance. */
const MIN_WHOLE_TIMES = 50;

/** Tools count `timestamp` in seconds or in milliseconds. It is read as milliseconds unless it looks like seconds. */
export function refuseUnsureUnit(path: string, column: string, { count, first, last, hasFractions }: BareTimes): void {
  if (!(first < last)) return;
  const gap = (last - first) / (count - 1);
  const isDense = hasFractions ? gap < SHORT_GAP.withFractions : gap < SHORT_GAP.whole && count >= MIN_WHOLE_TIMES;
  if (!isDense && !(first >= UNIX_SECONDS.from && last < UNIX_SECONDS.to)) return;
  throw new InputError(
    `${path} has ${counted(count, "time")} from ${first} to ${last} in "${column}", which may be seconds or ` +
      "milliseconds. Add --time-unit s or --time-unit ms.",
  );
}
