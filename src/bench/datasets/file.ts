import { stat } from "node:fs/promises";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import type { Conversation } from "./conversation.ts";
import { fieldsOf, isObject } from "./fields.ts";
import { openSource } from "./formats.ts";
import { readLayout } from "./layouts.ts";
import { isShareGpt, readShareGpt } from "./sharegpt.ts";
import { countSkip, type SkipCounts, type SkipReason } from "./skips.ts";
import type { PlacedRecord, RecordSource, Span } from "./source.ts";
import { type Arrival, arrivalReader, type TraceLayout, traceLayoutOf } from "./trace.ts";

/** A file that has been checked from end to end. Its content stays on disk until a workload needs it. */
interface CheckedFile {
  name: string;
  source: RecordSource;
  layout: string;
  records: number;
  skipped: SkipCounts;
}

export interface PromptFile extends CheckedFile {
  kind: "file";
  /** The records that hold a prompt, whatever its length in tokens. */
  prompts: Span[];
  read(record: unknown): Conversation | SkipReason;
}

export interface TraceFile extends CheckedFile {
  kind: "trace";
  /** No row has an earlier time than the row before it. */
  isOrdered: boolean;
  read(record: unknown): Arrival | SkipReason;
}

export type DatasetFile = PromptFile | TraceFile;

export interface ReadingOptions {
  /** The column, or the JSON field, that holds the prompts. */
  column?: string | undefined;
}

export const SHAREGPT = "ShareGPT";

/** Takes a file's records one by one, and then says what the file is. */
interface Tally {
  add(record: PlacedRecord): void;
  finish(file: Pick<CheckedFile, "name" | "source" | "records">): DatasetFile;
}

function otherLayout(path: string, first: unknown, column: string | undefined): InputError {
  const keys = isObject(first) ? Object.keys(first) : undefined;
  const found = keys ? `has the keys ${JSON.stringify(keys.slice(0, 8))}` : "is not an object";
  if (column !== undefined)
    return new InputError(`No record of ${path} has the field "${column}": the first ${found}.`);
  const trace = traceLayoutOf(Object.keys(fieldsOf(first)));
  const fix = trace
    ? `A trace also needs "${trace.missing}".`
    : 'Records need "conversations", "messages", "turns", "prompt", "instruction" or "input", and must be the ' +
      "top-level list or one a line. If another field holds the prompt, name it with --column.";
  return new InputError(
    `${path} has a layout that is not supported: no record has a prompt, and the first ${found}. ${fix}`,
  );
}

function promptTally(first: unknown, column: string | undefined): Tally {
  const layouts = new Set<string>();
  let prompts: Span[] = [];
  let skipped: SkipCounts = {};
  let records = 0;
  const read = (record: unknown) => {
    if (layouts.has(SHAREGPT)) return readShareGpt(record);
    const found = readLayout(record, column);
    if (found) layouts.add(found.layout);
    return found?.reading ?? "no-prompt";
  };
  return {
    add({ value, start, length }) {
      // One such record makes it a ShareGPT file, in which no other layout counts.
      if (column === undefined && !layouts.has(SHAREGPT) && isShareGpt(value)) {
        layouts.clear();
        layouts.add(SHAREGPT);
        prompts = [];
        skipped = records > 0 ? { "no-conversation": records } : {};
      }
      records++;
      const reading = read(value);
      if (typeof reading === "string") countSkip(skipped, reading);
      else prompts.push({ start, length });
    },
    finish(file) {
      if (layouts.size === 0) throw otherLayout(file.name, first, column);
      return { ...file, kind: "file", layout: [...layouts].join(" and "), skipped, prompts, read };
    },
  };
}

function traceTally(path: string, layout: TraceLayout): Tally {
  const read = arrivalReader(path, layout);
  const skipped: SkipCounts = {};
  let isOrdered = true;
  let lastMs = Number.NEGATIVE_INFINITY;
  return {
    add({ value }) {
      const arrival = read(value);
      if (typeof arrival === "string") return countSkip(skipped, arrival);
      isOrdered &&= arrival.timeMs >= lastMs;
      lastMs = arrival.timeMs;
    },
    finish: (file) => ({ ...file, kind: "trace", layout: layout.name, skipped, isOrdered, read }),
  };
}

function tallyFor(path: string, first: unknown, column: string | undefined): Tally {
  const hasText = column !== undefined || readLayout(first) !== undefined;
  const trace = hasText ? undefined : traceLayoutOf(Object.keys(fieldsOf(first)));
  return trace?.missing.length === 0 ? traceTally(path, trace.layout) : promptTally(first, column);
}

export async function indexFile(
  path: string,
  onProgress?: ProgressListener,
  { column }: ReadingOptions = {},
): Promise<DatasetFile> {
  const source = await openSource(path, column);
  // A table has already put its chosen column under `prompt`.
  const field = source.format.startsWith("JSON") ? column : undefined;
  const progress = { label: "Reading the dataset", total: (await stat(path)).size, unit: "bytes" } as const;
  let tally: Tally | undefined;
  let records = 0;
  for await (const record of source.records()) {
    records++;
    tally ??= tallyFor(path, record.value, field);
    tally.add(record);
    onProgress?.({ ...progress, done: record.start, finished: false });
  }
  onProgress?.({ ...progress, done: progress.total, finished: true });
  if (!tally) throw new InputError(`${path} holds no records.`);
  return tally.finish({ name: path, source, records });
}

export async function* readConversations(file: PromptFile, spans: Iterable<Span>): AsyncGenerator<Conversation> {
  for await (const record of file.source.recordsAt(spans)) {
    const reading = file.read(record);
    if (typeof reading === "string") throw new InputError(`${file.name} changed while it was being read. Run again.`);
    yield reading;
  }
}

/** The rows that are requests, in the file's order. */
export async function* readArrivals(file: TraceFile): AsyncGenerator<Arrival> {
  for await (const { value } of file.source.records()) {
    const arrival = file.read(value);
    if (typeof arrival !== "string") yield arrival;
  }
}
