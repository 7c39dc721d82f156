import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { fieldsOf } from "./fields.ts";
import { readSource } from "./formats.ts";
import type { CheckedFile, FileIndexer } from "./indexer.ts";
import { readLayout } from "./layouts.ts";
import { createPromptIndexer, type PromptFile } from "./prompt-file.ts";
import { openSessionFolder } from "./session-folder.ts";
import { countSkip, type SkipCounts, type SkipReason } from "./skips.ts";
import type { ReadingOptions, RecordSource } from "./source.ts";
import { type Arrival, arrivalReader, checkTimeUnit, detectTraceLayout, type TraceLayout } from "./trace.ts";
import { TraceSummary } from "./trace-summary.ts";

export interface TraceFile extends CheckedFile {
  kind: "trace";
  summary: TraceSummary;
  /** The first record's fields that the replay leaves out. */
  unused: string[];
  read(record: unknown): Arrival | SkipReason;
}

export type DatasetFile = PromptFile | TraceFile;

const HEAD_RECORDS = 100;

function createTraceIndexer(path: string, layout: TraceLayout): FileIndexer<TraceFile> {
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
      checkTimeUnit(path, layout, summary.starts);
      return { ...file, kind: "trace", layout: layout.name, skipped, summary, unused: layout.unused, read };
    },
  };
}

/** The first record with a prompt, or with a trace's columns, says which the file holds. */
async function chooseIndexer(source: RecordSource, options: ReadingOptions): Promise<FileIndexer<DatasetFile>> {
  const { name: path, field: column } = source;
  const head: unknown[] = [];
  for await (const { value } of source.records()) {
    if (head.push(value) > HEAD_RECORDS || column !== undefined || readLayout(value)) break;
    const trace = detectTraceLayout(Object.keys(fieldsOf(value)), options.timeUnit);
    if (trace?.missing.length === 0) return createTraceIndexer(path, trace.layout);
  }
  if (head.length === 0) throw new InputError(`${path} holds no records.`);
  return createPromptIndexer(source, head[0], options);
}

async function indexSource(
  source: RecordSource,
  options: ReadingOptions,
  onProgress?: ProgressListener,
): Promise<DatasetFile> {
  const progress = { label: "Reading the dataset", total: source.bytes, unit: "bytes" } as const;
  const indexer = await chooseIndexer(source, options);
  let records = 0;
  for await (const record of source.records()) {
    records++;
    indexer.add(record);
    onProgress?.({ ...progress, done: record.start, finished: false });
  }
  onProgress?.({ ...progress, done: progress.total, finished: true });
  return indexer.finish({ name: source.name, source, records });
}

export async function indexFile(
  name: string,
  onProgress?: ProgressListener,
  options: ReadingOptions = {},
): Promise<DatasetFile> {
  const index = (source: RecordSource) => indexSource(source, options, onProgress);
  const folder = options.column === undefined ? await openSessionFolder(name) : undefined;
  return folder ? index(folder) : readSource(name, options, onProgress, index);
}

/** The rows that are requests, in the file's order. */
export async function* readArrivals(file: TraceFile): AsyncGenerator<Arrival> {
  for await (const { value } of file.source.records()) {
    const arrival = file.read(value);
    if (typeof arrival !== "string") yield arrival;
  }
}
