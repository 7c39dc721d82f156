import { stat } from "node:fs/promises";
import readWorkbook from "read-excel-file/node";
import { InputError, messageOf } from "../../errors.ts";
import { counted, megabytes } from "../words.ts";
import type { RecordSource } from "./source.ts";
import { detectTable, HEAD_ROWS, isEmpty, namedHeaderIn, type Row, widthOf } from "./table.ts";

/** A workbook can only be read whole. */
const MAX_BYTES = 20e6;

async function sheetsOf(path: string): Promise<{ name: string; rows: Row[] }[]> {
  if ((await stat(path)).size > MAX_BYTES) {
    throw new InputError(`${path} is over ${megabytes(MAX_BYTES)}, too large to read as a workbook. Save it as CSV.`);
  }
  try {
    const sheets = await readWorkbook(path);
    return sheets.map(({ sheet, data }) => ({ name: sheet, rows: data.filter((row) => !isEmpty(row)) }));
  } catch (error) {
    throw new InputError(`${path} can't be read as a workbook (${messageOf(error)}). Save it again as .xlsx or CSV.`);
  }
}

/** Reads the first sheet with a known header, or else the longest. */
export async function openSpreadsheet(path: string, column: string | undefined): Promise<RecordSource> {
  const sheets = (await sheetsOf(path)).filter(({ rows }) => rows.length > 0);
  const named = sheets.filter(({ rows }) => namedHeaderIn(rows.slice(0, HEAD_ROWS), column) >= 0);
  const { name = "", rows = [] } = named[0] ?? sheets.toSorted((a, b) => b.rows.length - a.rows.length)[0] ?? {};
  const { rowsAbove, width, recordOf, notes } = detectTable(path, rows.slice(0, HEAD_ROWS), column);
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
