// Converts Parquet to the JSON Lines that it stands for, so that every layout works in both.
import { isUtf8 } from "node:buffer";
import { createHash } from "node:crypto";
import { writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { asyncBufferFromFile, parquetMetadataAsync } from "hyparquet";
import { DEFAULT_PARSERS } from "hyparquet/src/convert.js";
import { InputError, messageOf } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import type { ProgressListener } from "../../progress.ts";
import { printable } from "../words.ts";
import { findMediaType } from "./image-files.ts";
import { readRows } from "./parquet-rows.ts";
import { type LocalFile, maxJsonRecordBytes } from "./source.ts";
import { MAX_UNPACKED_BYTES, writeWithinLimits } from "./temporary.ts";

const CHUNK_BYTES = 2 ** 18;
const CHUNK_ROWS = 256;

/** A value of a JSON column, whose nulls are meant. */
class WrittenJson {
  readonly value: unknown;

  constructor(bytes: Uint8Array) {
    this.value = DEFAULT_PARSERS.jsonFromBytes(bytes);
  }
}

const PARSERS = { ...DEFAULT_PARSERS, jsonFromBytes: (bytes: Uint8Array) => new WrittenJson(bytes) };

/** Turns Parquet's values into JSON's. An image becomes the name of a file in `folder`. */
class JsonConverter {
  readonly #name: string;
  readonly #folder: string;
  readonly #images = new Set<string>();
  #imageBytes = 0;

  constructor(name: string, folder: string) {
    this.#name = name;
    this.#folder = folder;
  }

  convert(value: unknown): unknown {
    if (typeof value === "bigint") return Number(value);
    if (typeof value !== "object" || value === null || value instanceof Date) return value;
    if (Array.isArray(value)) return value.map((item) => this.convert(item));
    if (value instanceof WrittenJson) return value.value;
    if (value instanceof Uint8Array)
      return this.#convertBytes(Buffer.from(value.buffer, value.byteOffset, value.length));
    return this.#convertStruct(value as Fields);
  }

  #convertStruct(struct: Fields): unknown {
    const names = Object.keys(struct);
    // Hugging Face stores an image as its bytes, or else its path.
    if (names.length === 2 && "bytes" in struct && "path" in struct) return this.convert(struct.bytes ?? struct.path);
    // Every row has the fields of all rows, with null for those that it lacks. Only a message's content is null by intent.
    const kept = names.filter((name) => (struct[name] ?? null) !== null || (name === "content" && "role" in struct));
    return Object.fromEntries(kept.map((name) => [name, this.convert(struct[name] ?? null)]));
  }

  #convertBytes(bytes: Buffer): unknown {
    const mediaType = findMediaType(bytes);
    // Some writers store text with no mark that it is text.
    if (!mediaType) return isUtf8(bytes) ? bytes.toString() : { binaryBytes: bytes.length };
    const name = `${createHash("sha256").update(bytes).digest("hex")}.${mediaType.replace("image/", "")}`;
    if (this.#images.has(name)) return name;
    this.#images.add(name);
    this.#imageBytes += bytes.length;
    if (this.#imageBytes > MAX_UNPACKED_BYTES) {
      throw new InputError(`${this.#name} holds over ${MAX_UNPACKED_BYTES / 1e9} GB of images. Give a part of it.`);
    }
    writeFileSync(join(this.#folder, name), bytes);
    return name;
  }
}

function explain(name: string, error: unknown): unknown {
  if (error instanceof InputError || (isObject(error) && /^(open|write)$/.test(String(error.syscall)))) return error;
  return new InputError(
    `${name} can't be read as Parquet (${printable(messageOf(error), 200)}). ` +
      "If it was cut short, copy or download it again. Otherwise export it as JSON Lines.",
  );
}

/** Writes the records, and any images in them, into `folder`. Gives the path of the records. */
export async function convertParquet(
  { name, path }: LocalFile,
  folder: string,
  onProgress?: ProgressListener,
): Promise<string> {
  await using handle = await open(path);
  const converter = new JsonConverter(name, folder);
  async function* chunks() {
    const metadata = await parquetMetadataAsync(await asyncBufferFromFile(path));
    const progress = { label: "Unpacking the dataset", total: Number(metadata.num_rows), unit: "steps" } as const;
    let done = 0;
    let lines: Buffer[] = [];
    let bytes = 0;
    for (const row of readRows({ name, descriptor: handle.fd, metadata, parsers: PARSERS })) {
      const line = Buffer.from(`${JSON.stringify(converter.convert(row))}\n`);
      const limit = maxJsonRecordBytes(line);
      done++;
      if (line.length > limit) {
        throw new InputError(`${name}: row ${done} is larger than ${limit / 2 ** 20} MiB. Remove it.`);
      }
      lines.push(line);
      bytes += line.length;
      if (bytes < CHUNK_BYTES && lines.length < CHUNK_ROWS) continue;
      yield Buffer.concat(lines);
      [lines, bytes] = [[], 0];
      onProgress?.({ ...progress, done, finished: false });
      // Ctrl-C is noticed only between turns of the event loop.
      await setImmediate();
    }
    if (done === 0) throw new InputError(`${name} holds no records.`);
    yield Buffer.concat(lines);
    onProgress?.({ ...progress, done, finished: true });
  }
  const records = join(folder, "dataset");
  try {
    await writeWithinLimits(name, chunks(), records);
  } catch (error) {
    throw explain(name, error);
  }
  return records;
}
