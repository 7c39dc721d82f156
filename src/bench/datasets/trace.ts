import { InputError } from "../../errors.ts";
import { fieldsOf, lengthIn, plainName } from "./fields.ts";
import type { SkipReason } from "./skips.ts";
import { timeIn } from "./times.ts";

export interface TraceLayout {
  name: string;
  /** The time, the input's length and the output's, as the trace spells them. */
  columns: [string, string, string];
  /** What a time that is a bare number counts. */
  unitMs: number;
  /** Its times are dates, as published. */
  isDated?: boolean;
}

export interface Arrival {
  timeMs: number;
  inputTokens: number;
  outputTokens: number;
  /** One for each block of the prompt. Equal ids stand for equal blocks. */
  blockIds: unknown[];
}

const LAYOUTS: TraceLayout[] = [
  { name: "Azure trace", columns: ["TIMESTAMP", "ContextTokens", "GeneratedTokens"], unitMs: 1000, isDated: true },
  { name: "BurstGPT trace", columns: ["Timestamp", "Request tokens", "Response tokens"], unitMs: 1000 },
  { name: "Mooncake trace", columns: ["timestamp", "input_length", "output_length"], unitMs: 1 },
];

/** The trace that has most of its columns among these plain names, and those that it lacks. */
export function detectTraceLayout(names: string[]): { layout: TraceLayout; missing: string[] } | undefined {
  return LAYOUTS.map((layout) => ({
    layout,
    missing: layout.columns.filter((column) => !names.includes(plainName(column))),
  })).find(({ missing }) => missing.length <= 1);
}

export function arrivalReader(path: string, { columns, unitMs }: TraceLayout) {
  const [time, input, output] = columns.map(plainName) as TraceLayout["columns"];
  return (record: unknown): Arrival | SkipReason => {
    const fields = fieldsOf(record);
    const cell = fields[time];
    const timeMs = timeIn(cell, unitMs);
    if (!Number.isFinite(timeMs)) {
      // A row of totals or of units has no digits here. One that has would be a request lost.
      if (typeof cell !== "string" || !/^\d|\d:\d\d/.test(cell)) return "no-time";
      throw new InputError(
        `${path} has a time that can't be read for certain: ${JSON.stringify(cell)}. Write ${columns[0]} like ` +
          `2024-01-31 18:17:03.98, or as ${unitMs === 1 ? "milliseconds" : "seconds"} like 1234.5.`,
      );
    }
    const inputTokens = lengthIn(fields[input]);
    const outputTokens = lengthIn(fields[output]);
    if (inputTokens === undefined || outputTokens === undefined) return "bad-length";
    if (inputTokens === 0 || outputTokens === 0) return "no-tokens";
    return { timeMs, inputTokens, outputTokens, blockIds: Array.isArray(fields.hashids) ? fields.hashids : [] };
  };
}

/** The years 2000 to 2099, as a spreadsheet counts their days. */
const DAY_NUMBERS = { from: 36_526, to: 73_051 };

/** A spreadsheet writes a date that has lost its format as a number of days, which would be replayed as seconds. */
export function refuseDayNumbers(path: string, layout: TraceLayout, firstMs: number, lastMs: number): void {
  const [first, last] = [firstMs / layout.unitMs, lastMs / layout.unitMs];
  if (!layout.isDated || !(DAY_NUMBERS.from <= first && first <= last && last < DAY_NUMBERS.to)) return;
  throw new InputError(
    `${path} has times such as ${Number(first.toFixed(5))}, which may be seconds or a spreadsheet's count of days. ` +
      `Format ${layout.columns[0]} like 2024-01-31 18:17:03.98, or count the seconds from 0.`,
  );
}
