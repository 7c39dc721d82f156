import { type FileHandle, open, stat } from "node:fs/promises";
import { InputError, messageOf } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { type JsonFormat, JsonRecordReader, readRecordAt, type Span } from "./json-records.ts";
import { type Exchange, firstExchange } from "./sharegpt.ts";
import { countSkip, type SkipCounts } from "./skips.ts";

/** A file that has been checked from end to end. Its text stays on disk until it is sampled. */
export interface DatasetFile {
  kind: "file";
  name: string;
  format: JsonFormat;
  records: number;
  /** The records that hold an exchange, whatever its length in tokens. */
  exchanges: Span[];
  skipped: SkipCounts;
}

const LAYOUT =
  "Datasets are ShareGPT records, in a UTF-8 JSON list or one a line: " +
  '{"conversations": [{"from": "human", "value": "..."}, {"from": "gpt", "value": "..."}]}';

async function openRegularFile(path: string): Promise<FileHandle> {
  try {
    const stats = await stat(path);
    if (stats.isDirectory()) throw new Error("it is a folder; name the file in it");
    if (!stats.isFile()) throw new Error("sampling reads it twice, so it can't be a pipe; save it to a file first");
    return await open(path);
  } catch (error) {
    const missing = (error as NodeJS.ErrnoException).code === "ENOENT";
    const cause = missing
      ? "no such file. Give a ShareGPT file, or a shape like random:in=512,out=128"
      : messageOf(error);
    throw new InputError(`Can't read the dataset ${path}: ${cause}.`);
  }
}

async function notJson(file: FileHandle, path: string): Promise<InputError> {
  const { buffer } = await file.read(Buffer.alloc(64), 0, 64, 0);
  if (buffer.toString().startsWith("version https://git-lfs")) {
    return new InputError(`${path} is a Git LFS pointer, not the dataset. Run "git lfs pull" in its repository.`);
  }
  return new InputError(`${path} is not JSON or JSON Lines: it does not start with [ or {. ${LAYOUT}`);
}

function otherLayout(path: string, first: unknown): InputError {
  const isObject = typeof first === "object" && first !== null && !Array.isArray(first);
  const found = isObject ? `has the keys ${JSON.stringify(Object.keys(first).slice(0, 8))}` : "is not an object";
  return new InputError(
    `${path} has a layout that is not supported: no record has a conversation, and the first ${found}. ${LAYOUT}`,
  );
}

export async function indexFile(path: string, onProgress?: ProgressListener): Promise<DatasetFile> {
  const file = await openRegularFile(path);
  try {
    const reader = new JsonRecordReader(file, path);
    const format = await reader.format();
    if (!format) throw await notJson(file, path);

    const dataset: DatasetFile = { kind: "file", name: path, format, records: 0, exchanges: [], skipped: {} };
    const progress = { label: "Reading the dataset", total: (await file.stat()).size, unit: "bytes" } as const;
    let first: unknown;
    for await (const { value, start, length } of reader.records(format)) {
      if (dataset.records++ === 0) first = value;
      const exchange = firstExchange(value);
      if (typeof exchange === "string") countSkip(dataset.skipped, exchange);
      else dataset.exchanges.push({ start, length });
      onProgress?.({ ...progress, done: start, finished: false });
    }
    onProgress?.({ ...progress, done: progress.total, finished: true });

    if (dataset.records === 0) throw new InputError(`${path} holds no records.`);
    if (dataset.skipped["no-conversation"] === dataset.records) throw otherLayout(path, first);
    return dataset;
  } finally {
    await file.close();
  }
}

export async function* readExchanges(path: string, spans: Iterable<Span>): AsyncGenerator<Exchange> {
  const file = await openRegularFile(path);
  try {
    for (const span of spans) {
      const exchange = firstExchange(await readRecordAt(file, span).catch(() => undefined));
      if (typeof exchange === "string") throw new InputError(`${path} changed while it was being read. Run again.`);
      yield exchange;
    }
  } finally {
    await file.close();
  }
}
