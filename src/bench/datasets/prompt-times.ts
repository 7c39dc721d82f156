// Whether a file's prompts are sent at recorded times, and what those times count.
import type { Turn } from "./conversation.ts";
import { numberIn, UNIT_MS } from "./fields.ts";
import { refuseUnsureUnit, TIME_UNITS, type TimeUnit, timeIn } from "./times.ts";

type Time = NonNullable<Turn["time"]>;

/** A number this large counts from 1970: in seconds, or from the second limit in milliseconds. */
const EPOCH = { seconds: 1e9, milliseconds: 1e11 };

const isDate = ({ value }: Time) => Number.isNaN(numberIn(value)) && timeIn(value, 0) > 0;

export class PromptTimes {
  field: Time["field"] | undefined;
  readonly #givenUnitMs: number | undefined;
  readonly #seen = { count: 0, first: Infinity, last: -Infinity, hasFractions: false };
  #hasDates = false;
  #isLog = false;

  constructor(unit: TimeUnit | undefined) {
    this.#givenUnitMs = unit && TIME_UNITS[unit];
  }

  /** Returns a number to order the records by, or NaN. `isLog` says that the record wraps a whole request. */
  add(time: Time, isLog: boolean): number {
    this.field ??= time.field;
    const value = timeIn(time.value, 1);
    if (!Number.isFinite(value)) return Number.NaN;
    const seen = this.#seen;
    seen.count++;
    seen.first = Math.min(seen.first, value);
    seen.last = Math.max(seen.last, value);
    seen.hasFractions ||= !Number.isInteger(value);
    this.#hasDates ||= isDate(time);
    this.#isLog ||= isLog;
    return value;
  }

  /** Corpora such as C4 and WildChat date their records, and replaying those dates would take years. */
  get areLabels(): boolean {
    const isDated = this.#hasDates || this.#seen.first >= EPOCH.seconds;
    return this.field === "timestamp" && isDated && !this.#isLog && this.#givenUnitMs === undefined;
  }

  /** Throws if the times are bare numbers under `timestamp` that look like seconds. evalscope's logs do count those. */
  checkUnit(path: string): void {
    const isKnown = this.#hasDates || this.#isLog || this.#givenUnitMs !== undefined;
    if (this.field === "timestamp" && !isKnown) refuseUnsureUnit(path, this.field, this.#seen);
  }

  /** From the first arrival to the last. */
  get spanMs(): number {
    const { first, last } = this.#seen;
    return (last - first) * (this.#hasDates ? 1 : this.toMs({ field: this.field ?? "timestamp", value: 1 }));
  }

  toMs({ field, value }: Time): number {
    return timeIn(value, this.#findUnitMs(field));
  }

  #findUnitMs(field: Time["field"]): number {
    if (this.#givenUnitMs && field !== "timestamp_ms") return this.#givenUnitMs;
    const { first } = this.#seen;
    if (first >= EPOCH.seconds) return first >= EPOCH.milliseconds ? 1 : 1000;
    return field === "timestamp" && this.#isLog ? 1000 : UNIT_MS[field];
  }
}
