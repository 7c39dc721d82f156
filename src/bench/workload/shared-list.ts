import { randomUUID } from "node:crypto";
import { appendFileSync, closeSync, openSync, readSync, unlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { deserialize, serialize } from "node:v8";
import { InputError, messageOf } from "../../errors.ts";

/**
 * Values packed outside the heap, in memory that threads share: posting the list to one copies only `places`. Past a
 * limit they go to a temporary file, as records with inline images or long contexts may add up to gigabytes.
 */
export interface SharedList<T> {
  chunks: SharedArrayBuffer[];
  /** For each value: its chunk, or `IN_FILE`, then its start and its end. */
  places: number[];
  file?: { descriptor: number; bytes: number };
  readonly values?: T;
}

const CHUNK_BYTES = 2 ** 20;
const MOST_HELD_BYTES = 2 ** 27;
const IN_FILE = -1;

const files = new FinalizationRegistry<number>(closeSync);

function appendToFile(list: SharedList<unknown>, bytes: Buffer): void {
  try {
    if (!list.file) {
      const path = join(tmpdir(), `llmbench-requests-${randomUUID()}`);
      list.file = { descriptor: openSync(path, "ax+", 0o600), bytes: 0 };
      files.register(list.file, list.file.descriptor);
      // With no name, the file is freed however the process ends.
      unlinkSync(path);
    }
    appendFileSync(list.file.descriptor, bytes);
  } catch (error) {
    throw new InputError(
      `Can't keep the run's requests in ${tmpdir()}: ${messageOf(error)}. Lower -n, or set TMPDIR to a folder with room.`,
    );
  }
  list.places.push(IN_FILE, list.file.bytes, list.file.bytes + bytes.length);
  list.file.bytes += bytes.length;
}

export function append<T>(list: SharedList<T>, value: T): void {
  const { chunks, places } = list;
  const bytes = serialize(value);
  let start = places.at(-1) ?? 0;
  const fits = start + bytes.length <= (chunks.at(-1)?.byteLength ?? 0);
  if (list.file || (!fits && chunks.reduce((held, { byteLength }) => held + byteLength, 0) >= MOST_HELD_BYTES)) {
    appendToFile(list, bytes);
    return;
  }
  if (!fits) {
    chunks.push(new SharedArrayBuffer(Math.max(CHUNK_BYTES, bytes.length)));
    start = 0;
  }
  new Uint8Array(chunks.at(-1) as SharedArrayBuffer).set(bytes, start);
  places.push(chunks.length - 1, start, start + bytes.length);
}

export function valueAt<T>({ chunks, places, file }: SharedList<T>, index: number): T {
  const [chunk, start, end] = places.slice(3 * index, 3 * index + 3) as [number, number, number];
  if (chunk !== IN_FILE) return deserialize(new Uint8Array(chunks[chunk] as SharedArrayBuffer).slice(start, end));
  const bytes = new Uint8Array(end - start);
  readSync(file?.descriptor as number, bytes, 0, bytes.length, start);
  return deserialize(bytes);
}
