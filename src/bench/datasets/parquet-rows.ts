// Reads Parquet a page at a time. hyparquet's own `parquetRead` decodes whole row groups, and pyarrow puts a million
// rows in one.
import { readSync } from "node:fs";
import { createContext, Script } from "node:vm";
import { brotliDecompressSync, gunzipSync } from "node:zlib";
import type { ColumnMetaData, Compressors, DecodedArray, FileMetaData, ParquetParsers, SchemaTree } from "hyparquet";
import { parquetSchema } from "hyparquet";
import { assembleColumn } from "hyparquet/src/assemble.js";
import { parquetHeader, readPage } from "hyparquet/src/column.js";
import { convert } from "hyparquet/src/convert.js";
import { getMaxDefinitionLevel, getTreePath, isFlatColumn } from "hyparquet/src/schema.js";
import { compressors, decompressZstd } from "hyparquet-compressors";
import { InputError } from "../../errors.ts";
import type { Fields } from "../../json.ts";
import { megabytes } from "../words.ts";

type Decoder = Parameters<typeof readPage>[2];
type Page = Required<Omit<ReturnType<typeof readPage>, "skipped">>;

/** Writers aim for 1 MB, but check only every 1,024 values, which may be images. */
const MAX_PAGE_BYTES = 512e6;
/** Run-length coding fits any number of values into a few bytes. Each takes a pointer once decoded. */
const MAX_PAGE_VALUES = MAX_PAGE_BYTES / 8;
const FIRST_HEADER_BYTES = 2 ** 12;
const BATCH_ROWS = 64;
const PAGE_MS = 5000;
const SLOWEST_BYTES_PER_MS = 200;
const DECODING = createContext();
const DECODE = new Script("decode()");
const NO_LEVELS = new Uint8Array();

/** Each stops at the size that the page declares. Node's own decoders are also the faster ones. */
const COMPRESSORS: Compressors = {
  ...compressors,
  GZIP: (input, length) => gunzipSync(input, { maxOutputLength: Math.max(1, length) }),
  ZSTD: (input, length) => decompressZstd(input, new Uint8Array(length)),
  BROTLI: (input, length) => brotliDecompressSync(input, { maxOutputLength: Math.max(1, length) }),
};

export interface ParquetFile {
  name: string;
  descriptor: number;
  metadata: FileMetaData;
  parsers: ParquetParsers;
}

/** One damaged byte can send the library round a loop for minutes, and only `vm` can stop code that never yields. */
function withDeadline<T>(pageBytes: number, decode: () => T): T {
  DECODING.decode = decode;
  try {
    return DECODE.runInContext(DECODING, { timeout: Math.ceil(PAGE_MS + pageBytes / SLOWEST_BYTES_PER_MS) });
  } catch (error) {
    throw Object(error).code === "ERR_SCRIPT_EXECUTION_TIMEOUT" ? new Error("a page is damaged") : error;
  } finally {
    DECODING.decode = undefined;
  }
}

function readAt({ descriptor }: ParquetFile, position: number, length: number) {
  const view = new DataView(new ArrayBuffer(length));
  if (readSync(descriptor, view, 0, length, position) < length) throw new Error("it ends too soon");
  return { view, offset: 0 };
}

/** A header does not state its own length, and its statistics may hold two long values. */
function readHeader(file: ParquetFile, position: number, end: number) {
  for (let length = FIRST_HEADER_BYTES; ; length *= 8) {
    const reader = readAt(file, position, Math.min(length, end - position));
    const isLastTry = length >= Math.min(end - position, MAX_PAGE_BYTES / 8);
    try {
      const header = parquetHeader(reader);
      if (reader.offset < length || isLastTry) return { header, dataAt: position + reader.offset };
    } catch (error) {
      if (isLastTry) throw error;
    }
  }
}

function* readPages(file: ParquetFile, column: ColumnMetaData, decoder: Decoder): Generator<Page, undefined> {
  let position = Number(column.dictionary_page_offset || column.data_page_offset);
  const end = position + Number(column.total_compressed_size);
  let dictionary: DecodedArray | undefined;
  while (position < end) {
    const { header, dataAt } = readHeader(file, position, end);
    const { num_values = 0 } =
      header.data_page_header ?? header.data_page_header_v2 ?? header.dictionary_page_header ?? {};
    const bytes = Math.max(header.uncompressed_page_size, header.compressed_page_size);
    if (bytes > MAX_PAGE_BYTES || num_values > MAX_PAGE_VALUES) {
      throw new InputError(
        `${file.name} has a page that unpacks to over ${megabytes(MAX_PAGE_BYTES)}. Write it with smaller row groups.`,
      );
    }
    const reader = readAt(file, dataAt, header.compressed_page_size);
    const page = withDeadline(bytes, () => readPage(reader, header, decoder, dictionary, 0));
    const { data = [], definitionLevels = NO_LEVELS, repetitionLevels = NO_LEVELS } = page;
    position = dataAt + header.compressed_page_size;
    if (header.type === "DICTIONARY_PAGE") dictionary = convert(data, decoder);
    else yield { data, definitionLevels, repetitionLevels };
  }
}

/** A place in one leaf column of a row group. */
class ColumnCursor {
  readonly path: string;
  readonly #pages: Generator<Page, undefined>;
  /** The definition level of a value that is not null. */
  readonly #defined: number;
  /** What is left of the current page. */
  #page: Page | undefined;
  #level = 0;
  #value = 0;

  constructor(file: ParquetFile, schema: SchemaTree, column: ColumnMetaData) {
    const { path_in_schema: pathInSchema, type, codec } = column;
    const schemaPath = getTreePath(schema, pathInSchema);
    const { element } = schemaPath.at(-1) as SchemaTree;
    const decoder = { pathInSchema, type, codec, element, schemaPath, parsers: file.parsers };
    this.path = pathInSchema.join(".");
    this.#pages = readPages(file, column, { ...decoder, compressors: COMPRESSORS, utf8: false });
    this.#defined = getMaxDefinitionLevel(schemaPath);
  }

  /** The values and levels of the next rows. A row starts at each repetition level 0, and may span pages. */
  take(rows: number) {
    const values: unknown[] = [];
    const [definitions, repetitions]: [number[], number[]] = [[], []];
    let started = 0;
    for (let page = this.#currentPage(); page; page = this.#currentPage()) {
      const [definition, repetition] = [page.definitionLevels[this.#level], page.repetitionLevels[this.#level]];
      if (!repetition && started === rows) break;
      if (!repetition) started++;
      if (definition !== undefined) definitions.push(definition);
      if (repetition !== undefined) repetitions.push(repetition);
      if (definition === undefined || definition === this.#defined) values.push(page.data[this.#value++]);
      this.#level++;
    }
    if (started < rows) throw new Error(`its column ${this.path} has too few rows`);
    const [definitionLevels, repetitionLevels] = [Uint8Array.from(definitions), Uint8Array.from(repetitions)];
    return { skipped: 0, data: [values], definitionLevels, repetitionLevels };
  }

  #currentPage(): Page | undefined {
    while (!this.#page || this.#level >= (this.#page.definitionLevels.length || this.#page.data.length)) {
      this.#page = this.#pages.next().value;
      this.#level = 0;
      this.#value = 0;
      if (!this.#page) break;
    }
    return this.#page;
  }
}

export function* readRows(file: ParquetFile): Generator<Fields> {
  const schema = parquetSchema(file.metadata);
  for (const group of file.metadata.row_groups) {
    const cursors = group.columns.map(({ meta_data }) => new ColumnCursor(file, schema, meta_data as ColumnMetaData));
    for (let left = Number(group.num_rows); left > 0; left -= BATCH_ROWS) {
      const rows = Math.min(left, BATCH_ROWS);
      const leaves = new Map(cursors.map((cursor) => [cursor.path, cursor.take(rows)]));
      const columns = schema.children.map((column) => ({
        name: column.element.name,
        values: isFlatColumn([schema, column])
          ? leaves.get(column.element.name)?.data[0]
          : assembleColumn(column, leaves, file.parsers, 0, rows),
      }));
      for (let row = 0; row < rows; row++) {
        yield Object.fromEntries(columns.map(({ name, values }) => [name, values?.[row]]));
      }
    }
  }
}
