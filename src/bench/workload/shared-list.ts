import { deserialize, serialize } from "node:v8";

/** Values packed outside the heap, in memory that threads share: posting the list to one copies only `places`. */
export interface SharedList<T> {
  chunks: SharedArrayBuffer[];
  /** For each value: its chunk, its start and its end. */
  places: number[];
  readonly values?: T;
}

const CHUNK_BYTES = 2 ** 20;

export function append<T>({ chunks, places }: SharedList<T>, value: T): void {
  const bytes = serialize(value);
  let start = places.at(-1) ?? 0;
  if (start + bytes.length > (chunks.at(-1)?.byteLength ?? 0)) {
    chunks.push(new SharedArrayBuffer(Math.max(CHUNK_BYTES, bytes.length)));
    start = 0;
  }
  new Uint8Array(chunks.at(-1) as SharedArrayBuffer).set(bytes, start);
  places.push(chunks.length - 1, start, start + bytes.length);
}

export function valueAt<T>({ chunks, places }: SharedList<T>, index: number): T {
  const [chunk, start, end] = places.slice(3 * index, 3 * index + 3) as [number, number, number];
  return deserialize(new Uint8Array(chunks[chunk] as SharedArrayBuffer).slice(start, end));
}
