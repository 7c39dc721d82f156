import { open } from "node:fs/promises";
import type { TimeUnit } from "./times.ts";

/** Where a record lies in its file: in bytes, or for a workbook in rows. */
export interface Span {
  start: number;
  length: number;
}

export interface PlacedRecord extends Span {
  value: unknown;
}

/** A plain file. Its `path` may be a temporary one, so messages use its `name`. */
export interface LocalFile {
  name: string;
  path: string;
}

/** The flags that say how a file is read. */
export interface ReadingOptions {
  /** The column, or the JSON field, that holds the prompts. */
  column?: string | undefined;
  /** A folder of images, beside the dataset's own. */
  imageDir?: string | undefined;
  /** What a time that is a bare number counts. */
  timeUnit?: TimeUnit | undefined;
  /** The run sets every output's length, so a ShareGPT prompt needs no answer. */
  maxTokens?: number | undefined;
}

/** A file of any format, as records. */
export interface RecordReader {
  format: string;
  /** Choices made in reading it that the user should hear of. */
  notes: string[];
  records(): AsyncIterable<PlacedRecord>;
  /** Reads again records that `records` found. One that no longer parses is undefined. */
  recordsAt(spans: Iterable<Span>): AsyncIterable<unknown>;
}

export interface RecordSource extends RecordReader {
  name: string;
  /** Once unpacked. */
  bytes: number;
  /** The field that holds the prompts, if one was chosen. A table has already put its chosen column under `prompt`. */
  field: string | undefined;
  /** Real paths: the folders in which its images are looked for, and may lie. */
  imageFolders: string[];
}

/** Bounds the memory that an unclosed bracket or quote, or one object around the whole file, can take. */
export const MAX_RECORD_BYTES = 2 ** 24;
/** An agent session in a Weka trace is one record, with the block hashes of every request. */
const MAX_SESSION_BYTES = 2 ** 27;

/** The limit for the JSON record that starts with these bytes. */
export function maxJsonRecordBytes(start: Buffer): number {
  return start.subarray(0, 1024).includes('"block_size"') ? MAX_SESSION_BYTES : MAX_RECORD_BYTES;
}

export async function* readSpans<T>(path: string, spans: Iterable<Span>, parse: (bytes: Buffer) => T) {
  const file = await open(path);
  try {
    for (const { start, length } of spans) {
      yield await file
        .read(Buffer.alloc(length), 0, length, start)
        .then(({ buffer }) => parse(buffer))
        .catch(() => undefined);
    }
  } finally {
    await file.close();
  }
}
