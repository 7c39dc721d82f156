import { InputError } from "../../errors.ts";
import type { Fields } from "../../json.ts";
import { listSome } from "../words.ts";
import { isBlank, lengthIn, looksLikeLoad, numberIn, plainName } from "./fields.ts";
import { OTHER_FIELDS, PROMPT_FIELDS } from "./layouts.ts";
import { detectTraceLayout } from "./trace.ts";

export type Row = unknown[];

/** How a table's rows become records. */
export interface Table {
  /** How many of the rows that are not empty come before the data. */
  rowsAbove: number;
  /** The number of columns in the header, or 0 if there is no header. */
  width: number;
  recordOf(row: Row): Fields;
  notes: string[];
}

/** A header is looked for in so many rows that are not empty. */
export const HEAD_ROWS = 40;

const TOTALS = /^((grand |sub)?totals?|sum):?$/i;

const textOf = (cell: unknown) => (isBlank(cell) ? "" : String(cell).trim());
const namesIn = (row: Row) => row.map((cell) => plainName(textOf(cell)));
const filled = (row: Row) => row.filter((cell) => !isBlank(cell));

export function isEmpty(row: Row): boolean {
  return row.every(isBlank);
}

/** Up to its last cell that is not blank. */
export function widthOf(row: Row): number {
  return row.findLastIndex((cell) => !isBlank(cell)) + 1;
}

/** A column's name may be a plural, as in "Questions". */
const fieldsIn = (row: Row) => namesIn(row).map((name) => PROMPT_FIELDS.find((field) => `${field}s` === name) ?? name);

/** Whether a column has cells, and only numbers or dates in them. */
function holdsNoText(rows: Row[], at: number): boolean {
  const cells = filled(rows.map((row) => row[at]));
  return cells.length > 0 && cells.every((cell) => cell instanceof Date || numberIn(cell) >= 0);
}

const isPosition = (column: string | undefined): column is string => /^[1-9]\d*$/.test(column ?? "");

/** Whether a row of one cell stands over a wider table with a header of its own. */
function isTitle(row: Row, [next = [], ...rest]: Row[]): boolean {
  const isTable = next.length > 1 && rest.length > 0 && rest.every(({ length }) => length === next.length);
  return filled(row).length === 1 && isTable && filled(next).length > 1 && filled(next).every(isLabel);
}

/** The prompts' column, if row `at` is a header that names one. */
function promptColumnIn(head: Row[], at: number, column: string | undefined): number {
  const [row = [], ...below] = head.slice(at);
  if (column !== undefined) return namesIn(row).indexOf(plainName(column));
  const fields = fieldsIn(row);
  if (fields.includes("prompt")) return fields.indexOf("prompt");
  // The other names are common words, which may also be a title, a cell of data, or the name of a column of ids.
  if (isTitle(row, below) || !filled(row).every((cell) => at === 0 || isLabel(cell))) return -1;
  if (row.some((cell) => numberIn(cell) >= 0)) return -1;
  return PROMPT_FIELDS.map((field) => fields.indexOf(field)).find((at) => at >= 0 && !holdsNoText(below, at)) ?? -1;
}

/** The row that names the prompts' column or a trace's columns, or -1. A title of one cell gives way to a fuller row. */
export function namedHeaderIn(head: Row[], column: string | undefined): number {
  if (isPosition(column)) return -1;
  const isHeader = (row: Row, at: number) =>
    promptColumnIn(head, at, column) >= 0 || (!column && detectTraceLayout(namesIn(row)));
  const full = head.findIndex((row, at) => isHeader(row, at) && filled(row).length > 1 && filled(row).every(isLabel));
  return full >= 0 ? full : head.findIndex(isHeader);
}

function isLabel(cell: unknown): boolean {
  const text = textOf(cell);
  return Number.isNaN(numberIn(text)) && text.length <= 30 && text.split(" ").length <= 3 && !/[?!？。]$/.test(text);
}

function quotedNames(header: Row): string {
  const names = filled(header).map((cell) => JSON.stringify(textOf(cell).slice(0, 30)));
  return listSome(names, 12);
}

/** A row has the fields that it would have in JSON. `isChosen` says that the user or its place picked `promptAt`. */
function promptRecords(header: Row, promptAt: number, isChosen: boolean): Table["recordOf"] {
  const names = fieldsIn(header);
  const promptField = isChosen ? "prompt" : (names[promptAt] as string);
  const known = [...OTHER_FIELDS, ...(promptField === "instruction" ? ["input"] : [])];
  // These are passed on as spelt, so that the run can name them as unused.
  const unknown = header.map(textOf).filter((name) => looksLikeLoad(name) && !known.includes(plainName(name)));
  const others = [...known, ...unknown]
    .map((name) => [name, names.indexOf(plainName(name))] as const)
    .filter(([, at]) => at >= 0 && at !== promptAt);
  const title = textOf(header[promptAt]);
  return (row) => {
    const cellAt = (at: number) => textOf(row[at]).replace(/\r\n?/g, "\n");
    const prompt = cellAt(promptAt);
    // Files that were joined have their header again.
    const isHeader = prompt !== "" && prompt === title && fieldsIn(row).join() === names.join();
    const isTotals = TOTALS.test(prompt) && row.some((cell) => lengthIn(cell) !== undefined);
    if (isHeader || isTotals) return {};
    return { ...Object.fromEntries(others.map(([name, at]) => [name, cellAt(at) || null])), [promptField]: prompt };
  };
}

function namedTable(path: string, head: Row[], at: number, column: string | undefined): Table {
  const header = head[at] as Row;
  const table = { rowsAbove: at + 1, width: widthOf(header), notes: [] };
  const promptAt = promptColumnIn(head, at, column);
  if (promptAt >= 0) return { ...table, recordOf: promptRecords(header, promptAt, column !== undefined) };
  const names = namesIn(header);
  const trace = detectTraceLayout(names);
  if (trace?.missing.length) {
    throw new InputError(`${path} has the columns of a trace (${trace.layout.name}), but no ${trace.missing}. Add it.`);
  }
  return { ...table, recordOf: (row) => Object.fromEntries(names.map((name, index) => [name, row[index] ?? ""])) };
}

/** With no name to go by, the table starts at the first row that is about as full as the rest: titles are not. */
function unnamedTable(path: string, head: Row[], column: string | undefined): Table {
  const sizes = head.map((row) => filled(row).length);
  const usual = sizes.toSorted((a, b) => a - b)[Math.floor(sizes.length / 2)] ?? 0;
  const start = sizes.findIndex((size) => size >= Math.min(usual, Math.max(2, usual - 1)));
  const [first = [], ...rest] = head.slice(start);
  const hasHeader = filled(first).every(isLabel);
  const columns = hasHeader ? `Its columns are ${quotedNames(first)}` : "It has no header";
  if (column !== undefined && !isPosition(column)) {
    throw new InputError(`${path} has no column named "${column}". ${columns}. Give --column a name or a number.`);
  }
  const left = Math.min(...[first, ...rest].map((row) => row.findIndex((cell) => !isBlank(cell))));
  const promptAt = column === undefined ? left + (usual > 1 ? 1 : 0) : Number(column) - 1;
  const name = hasHeader && !isBlank(first[promptAt]) ? `, ${quotedNames([first[promptAt]])},` : "";
  const data = hasHeader ? rest : [first, ...rest];
  const holdsAnswers = hasHeader && column === undefined && OTHER_FIELDS.includes(namesIn(first)[promptAt] ?? "");
  if (rest.length > 0 && (holdsAnswers || holdsNoText(data, promptAt) || data.every((row) => isBlank(row[promptAt])))) {
    throw new InputError(
      `${path} has no column named prompt, and column ${promptAt + 1}${name} holds no ${holdsAnswers ? "prompts" : "text"}. ` +
        `${columns}. Choose the prompts' with --column.`,
    );
  }
  const note =
    `No column is named prompt, so column ${promptAt + 1}${name} is read${hasHeader ? "" : ", with no header"}. ` +
    "For another, add --column NAME or NUMBER.";
  return {
    rowsAbove: start + (hasHeader ? 1 : 0),
    width: hasHeader ? widthOf(first) : 0,
    recordOf: promptRecords(hasHeader ? first : [], promptAt, true),
    notes: column === undefined ? [note] : [],
  };
}

/** `head` is the first rows that are not empty. */
export function detectTable(path: string, head: Row[], column: string | undefined): Table {
  if (head.length === 0) throw new InputError(`${path} holds no records.`);
  const at = namedHeaderIn(head, column);
  return at >= 0 ? namedTable(path, head, at, column) : unnamedTable(path, head, column);
}
