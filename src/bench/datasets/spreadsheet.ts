import { createReadStream } from "node:fs";
import { Unzip, UnzipInflate } from "fflate";
import readWorkbook from "read-excel-file/node";
import { InputError, messageOf } from "../../errors.ts";
import { counted, grouped, megabytes } from "../words.ts";
import type { LocalFile, RecordReader } from "./source.ts";
import { detectTable, HEAD_ROWS, isEmpty, namedHeaderIn, type Row, widthOf } from "./table.ts";

/** A workbook can only be read whole, which takes up to twenty times the memory of its XML. */
const MAX_UNPACKED_BYTES = 20e6;
/** The library fills the rectangle from A1 to the last cell, however few cells have a value. */
const MAX_CELLS = 20e6;
/** Deflate expands a thousand times at most, so this bounds how far past the limit the count can get. */
const CHUNK_BYTES = 2 ** 12;
/** An empty row takes the memory of so many cells. */
const ROW_CELLS = 4;
const MAX_TAG_LENGTH = 200;
const ROW = /<(?:\w+:)?row\b[^<>]*?\sr=["'](\d+)/g;
const FILLED_CELL = /<(?:\w+:)?c\b[^<>]*?\sr=["']([A-Z]+)(\d+)[^<>]*(?<!\/)>/g;

const columnNumber = (letters: string) => [...letters].reduce((sum, letter) => 26 * sum + letter.charCodeAt(0) - 64, 0);

/** Unpacks the workbook without keeping it, and refuses it as soon as it passes a limit. */
async function checkSize({ name, path }: LocalFile): Promise<void> {
  const tooLarge = (size: string) => new InputError(`${name} ${size}, too large for a workbook. Save it as CSV.`);
  let [packedBytes, bytes, cells] = [0, 0, 0];
  let failure: Error | undefined;
  const archive = new Unzip((entry) => {
    if (!/\.xml(\.rels)?$/.test(entry.name)) return;
    let [rows, filledRows, columns] = [0, 0, 0];
    let unfinishedTag = "";
    const cellsBefore = cells;
    entry.ondata = (error, chunk) => {
      failure ??= error ?? undefined;
      if (failure) return;
      bytes += chunk.length;
      const xml = unfinishedTag + Buffer.from(chunk).toString("latin1");
      unfinishedTag = xml.slice(-MAX_TAG_LENGTH);
      for (const [, row] of xml.matchAll(ROW)) rows = Math.max(rows, Number(row));
      for (const [, letters = "", row] of xml.matchAll(FILLED_CELL)) {
        columns = Math.max(columns, columnNumber(letters));
        filledRows = Math.max(filledRows, Number(row));
      }
      cells = cellsBefore + Math.max(ROW_CELLS * rows, filledRows * columns);
      if (Math.max(bytes, entry.originalSize ?? 0) > MAX_UNPACKED_BYTES) {
        failure = tooLarge(`unpacks to over ${megabytes(MAX_UNPACKED_BYTES)}`);
      } else if (cells > MAX_CELLS) failure = tooLarge(`spans over ${grouped(MAX_CELLS)} cells, empty ones included`);
    };
    entry.start();
  });
  archive.register(UnzipInflate);
  for await (const chunk of createReadStream(path, { highWaterMark: CHUNK_BYTES })) {
    packedBytes += chunk.length;
    if (packedBytes > MAX_UNPACKED_BYTES) throw tooLarge(`is over ${megabytes(MAX_UNPACKED_BYTES)}`);
    archive.push(chunk);
    if (failure) throw failure;
  }
}

async function readSheets(file: LocalFile): Promise<{ name: string; rows: Row[] }[]> {
  try {
    await checkSize(file);
    const sheets = await readWorkbook(file.path);
    return sheets.map(({ sheet, data }) => ({ name: sheet, rows: data.filter((row) => !isEmpty(row)) }));
  } catch (error) {
    if (error instanceof InputError) throw error;
    throw new InputError(
      `${file.name} can't be read as a workbook (${messageOf(error)}). Save it again as .xlsx or CSV.`,
    );
  }
}

/** Reads the first sheet with a known header, or else the longest. */
export async function openSpreadsheet(file: LocalFile, column: string | undefined): Promise<RecordReader> {
  const sheets = (await readSheets(file)).filter(({ rows }) => rows.length > 0);
  const named = sheets.filter(({ rows }) => namedHeaderIn(rows.slice(0, HEAD_ROWS), column) >= 0);
  const { name = "", rows = [] } = named[0] ?? sheets.toSorted((a, b) => b.rows.length - a.rows.length)[0] ?? {};
  const { rowsAbove, width, recordOf, notes } = detectTable(file.name, rows.slice(0, HEAD_ROWS), column);
  const data = rows.slice(rowsAbove);
  if (sheets.length > 1 && named.length !== 1) {
    notes.push(`Of ${sheets.length} sheets, only "${name}" is read. For another, save it as a file of its own.`);
  }
  const spilt = width > 0 ? data.filter((row) => widthOf(row) > width).length : 0;
  if (spilt > 0) notes.push(`Cells right of the last named column are not read, in ${counted(spilt, "row")}.`);
  return {
    format: "a workbook",
    notes,
    async *records() {
      for (const [start, row] of data.entries()) yield { value: recordOf(row), start, length: 1 };
    },
    async *recordsAt(spans) {
      for (const { start } of spans) yield recordOf(data[start] as Row);
    },
  };
}
