import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import type { ProgressListener } from "../../progress.ts";
import type { Conversation } from "./conversation.ts";
import { fieldsOf } from "./fields.ts";
import { type ReadingOptions, readSource } from "./formats.ts";
import { readLayout } from "./layouts.ts";
import { isShareGpt, readShareGpt } from "./sharegpt.ts";
import { countSkip, type SkipCounts, type SkipReason } from "./skips.ts";
import type { PlacedRecord, RecordSource, Span } from "./source.ts";
import { PromptSummary } from "./summary.ts";
import { type Arrival, arrivalReader, detectTraceLayout, refuseDayNumbers, type TraceLayout } from "./trace.ts";
import { TraceSummary } from "./trace-summary.ts";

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
  summary: PromptSummary;
  read(record: unknown): Conversation | SkipReason;
}

export interface TraceFile extends CheckedFile {
  kind: "trace";
  summary: TraceSummary;
  read(record: unknown): Arrival | SkipReason;
}

export type DatasetFile = PromptFile | TraceFile;

export type { ReadingOptions };

export const SHAREGPT = "ShareGPT";
const HEAD_RECORDS = 100;

/** Takes a file's records one by one, and then says what the file is. */
interface FileIndexer {
  add(record: PlacedRecord): void;
  finish(file: Pick<CheckedFile, "name" | "source" | "records">): DatasetFile;
}

function otherLayout(path: string, first: unknown, column: string | undefined): InputError {
  const keys = isObject(first) ? Object.keys(first) : undefined;
  const found = keys ? `has the keys ${JSON.stringify(keys.slice(0, 8))}` : "is not an object";
  if (column !== undefined)
    return new InputError(`No record of ${path} has the field "${column}": the first ${found}.`);
  const trace = detectTraceLayout(Object.keys(fieldsOf(first)));
  const fix = trace
    ? `A trace also needs "${trace.missing}".`
    : 'Records need "conversations", "messages", "turns", "prompt", "instruction" or "input", and must be the ' +
      "top-level list or one a line. If another field holds the prompt, name it with --column.";
  return new InputError(
    `${path} has a layout that is not supported: no record has a prompt, and the first ${found}. ${fix}`,
  );
}

function createPromptIndexer(first: unknown, column: string | undefined): FileIndexer {
  const layouts = new Set<string>();
  let prompts: Span[] = [];
  let summary = new PromptSummary();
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
        summary = new PromptSummary();
        skipped = records > 0 ? { "no-conversation": records } : {};
      }
      records++;
      const reading = read(value);
      if (typeof reading === "string") return countSkip(skipped, reading);
      prompts.push({ start, length });
      summary.add(reading);
    },
    finish(file) {
      if (layouts.size === 0) throw otherLayout(file.name, first, column);
      return { ...file, kind: "file", layout: [...layouts].join(" and "), skipped, prompts, summary, read };
    },
  };
}

function createTraceIndexer(path: string, layout: TraceLayout): FileIndexer {
  const read = arrivalReader(path, layout);
  const skipped: SkipCounts = {};
  const summary = new TraceSummary();
  return {
    add({ value }) {
      const arrival = read(value);
      if (typeof arrival === "string") countSkip(skipped, arrival);
      else summary.add(arrival);
    },
    finish(file) {
      refuseDayNumbers(path, layout, summary.firstMs, summary.lastMs);
      return { ...file, kind: "trace", layout: layout.name, skipped, summary, read };
    },
  };
}

/** The first record with a prompt, or with a trace's columns, says which the file holds. */
async function chooseIndexer(path: string, source: RecordSource, column: string | undefined): Promise<FileIndexer> {
  const head: unknown[] = [];
  for await (const { value } of source.records()) {
    if (head.push(value) > HEAD_RECORDS || column !== undefined || readLayout(value)) break;
    const trace = detectTraceLayout(Object.keys(fieldsOf(value)));
    if (trace?.missing.length === 0) return createTraceIndexer(path, trace.layout);
  }
  if (head.length === 0) throw new InputError(`${path} holds no records.`);
  return createPromptIndexer(head[0], column);
}

async function indexSource(source: RecordSource, onProgress?: ProgressListener): Promise<DatasetFile> {
  const progress = { label: "Reading the dataset", total: source.bytes, unit: "bytes" } as const;
  const indexer = await chooseIndexer(source.name, source, source.field);
  let records = 0;
  for await (const record of source.records()) {
    records++;
    indexer.add(record);
    onProgress?.({ ...progress, done: record.start, finished: false });
  }
  onProgress?.({ ...progress, done: progress.total, finished: true });
  return indexer.finish({ name: source.name, source, records });
}

export function indexFile(
  name: string,
  onProgress?: ProgressListener,
  options: ReadingOptions = {},
): Promise<DatasetFile> {
  return readSource(name, options, onProgress, (source) => indexSource(source, onProgress));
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
