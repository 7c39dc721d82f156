import { createReadStream } from "node:fs";
import { pipeline } from "node:stream";
import { CsvError, type Info, type Options, parse } from "csv-parse";
import { parse as parseWhole } from "csv-parse/sync";
import { InputError } from "../../errors.ts";
import { type LocalFile, MAX_RECORD_BYTES, type RecordReader, readSpans, type Span } from "./source.ts";
import { detectTable, HEAD_ROWS, isEmpty, namedHeaderIn, type Row, widthOf } from "./table.ts";

const SEPARATORS = [",", ";", "\t", "|"];
/** Reads a line as one cell. */
const NO_SEPARATOR = "\0\0\0";

const LINES: Options = { bom: true, record_delimiter: ["\r\n", "\n", "\r"], max_record_size: MAX_RECORD_BYTES };
const TEXT: Options = { ...LINES, delimiter: NO_SEPARATOR, quote: false, relax_column_count: true };
const CSV: Options = { ...LINES, relax_column_count: true, relax_quotes: true, ltrim: true };

async function* checkedAsUtf8(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  const utf8 = new TextDecoder("utf-8", { fatal: true });
  for await (const chunk of chunks) {
    utf8.decode(chunk, { stream: true });
    yield chunk;
  }
  utf8.decode();
}

function refusal(name: string, error: unknown, line: number): unknown {
  if ((error as NodeJS.ErrnoException).code === "ERR_ENCODING_INVALID_ENCODED_DATA") {
    return new InputError(`${name} is not UTF-8 text. Save it as UTF-8 (in Excel, as "CSV UTF-8" or .xlsx).`);
  }
  if (!(error instanceof CsvError)) return error;
  const problems: Record<string, string> = {
    CSV_QUOTE_NOT_CLOSED: 'a quote is never closed. Close it, and write a quote inside a cell as ""',
    CSV_MAX_RECORD_SIZE: `a record is larger than ${MAX_RECORD_BYTES / 2 ** 20} MiB, or a quote is never closed`,
  };
  return new InputError(`${name} is malformed at or after line ${line}: ${problems[error.code] ?? error.message}.`);
}

/** The rows that are not empty. */
async function* rowsOf({ name, path }: LocalFile, options: Options): AsyncGenerator<Span & { row: Row; line: number }> {
  const parser = parse({ ...options, info: true });
  // A failure reaches the loop below through the parser.
  pipeline(createReadStream(path), checkedAsUtf8, parser, () => {});
  let start = 0;
  let line = 1;
  try {
    for await (const { record, info } of parser as AsyncIterable<{ record: Row; info: Info }>) {
      if (!isEmpty(record)) yield { row: record, line, start, length: info.bytes - start };
      start = info.bytes;
      line = info.lines + 1;
    }
  } catch (error) {
    throw refusal(name, error, line);
  }
}

function rowsAt<T>({ path }: LocalFile, spans: Iterable<Span>, options: Options, recordOf: (row: Row) => T) {
  return readSpans(path, spans, (bytes) => recordOf(parseWhole(bytes, options)[0] as Row));
}

async function readHead(file: LocalFile, delimiter: string): Promise<Row[]> {
  const head: Row[] = [];
  try {
    for await (const { row } of rowsOf(file, { ...CSV, delimiter, to: 4 * HEAD_ROWS })) {
      const tellsExcelTheSeparator = head.length === 0 && /^sep=.?$/.test(row.join(delimiter));
      if (head.push(tellsExcelTheSeparator ? ["sep="] : row) === HEAD_ROWS) break;
    }
  } catch (error) {
    // Under the wrong separator quotes fall anywhere. The right one meets a true fault again.
    if (!(error instanceof InputError) || delimiter === NO_SEPARATOR) throw error;
  }
  return head;
}

/** How well a separator explains the rows: best if it shows a known header, then if it splits them evenly. */
function scoreSeparator(head: Row[], column: string | undefined): number {
  const header = head[namedHeaderIn(head, column)];
  if (header) return header.length > 1 ? 2 + header.length : 0;
  const even = Math.max(
    0,
    ...head.map(({ length }) => head.filter((row) => length > 1 && row.length === length).length),
  );
  return even > head.length * 0.6 ? even / head.length : 0;
}

/** Whether a file with no extension starts with a header that names the prompts' column, or a trace's. */
export async function hasKnownHeader(file: LocalFile): Promise<boolean> {
  const heads = await Promise.all(SEPARATORS.map((separator) => readHead(file, separator)));
  return heads.some((head) => namedHeaderIn(head, undefined) === 0 || scoreSeparator(head, undefined) > 2);
}

export async function openCsv(file: LocalFile, column: string | undefined): Promise<RecordReader> {
  const heads = await Promise.all(SEPARATORS.map((separator) => readHead(file, separator)));
  const fits = heads.map((head) => scoreSeparator(head, column));
  const best = Math.max(...fits) > 0 ? fits.indexOf(Math.max(...fits)) : -1;
  const options = { ...CSV, delimiter: SEPARATORS[best] ?? NO_SEPARATOR };
  const table = detectTable(file.name, heads[best] ?? (await readHead(file, NO_SEPARATOR)), column);
  return {
    format: "CSV",
    notes: table.notes,
    async *records() {
      let rows = 0;
      for await (const { row, line, start, length } of rowsOf(file, options)) {
        if (rows++ < table.rowsAbove) continue;
        if (table.width > 0 && widthOf(row) > table.width) {
          throw new InputError(
            `${file.name} has ${widthOf(row)} cells on line ${line}, but its header has ${table.width}. ` +
              `Put quotes around a text that holds ${JSON.stringify(options.delimiter)}, or name every column.`,
          );
        }
        yield { value: table.recordOf(row), start, length };
      }
    },
    recordsAt: (spans) => rowsAt(file, spans, options, table.recordOf),
  };
}

export function openText(file: LocalFile, notes: string[] = []): RecordReader {
  const promptOf = (row: Row) => row.join("").trim();
  return {
    format: "text",
    notes,
    async *records() {
      for await (const { row, start, length } of rowsOf(file, TEXT)) yield { value: promptOf(row), start, length };
    },
    recordsAt: (spans) => rowsAt(file, spans, TEXT, promptOf),
  };
}
