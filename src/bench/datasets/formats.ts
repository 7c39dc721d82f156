import { open, stat } from "node:fs/promises";
import { extname } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { openJson } from "./json-records.ts";
import type { RecordSource } from "./source.ts";

/** Other kinds of file, by their first bytes. */
const UNREADABLE: [RegExp, string][] = [
  [/^version https:\/\/git-lfs/, 'is a Git LFS pointer, not the dataset. Run "git lfs pull" in its repository'],
  [/^\s*<(!doctype html|html)/i, "is a web page, not the dataset. Download the raw file"],
  [/^\s*```/, "starts with a Markdown code fence. Remove the ``` lines"],
  [/^\s*\/\/.*\s+[[{]/, "starts with a comment, which JSON does not allow. Remove the // line"],
  [/^PAR1/, "is a Parquet file. Export it as JSON Lines or CSV"],
  [/^.\x8b/, "is compressed. Unpack it with gunzip"],
  [/^\xd0\xcf/, "is an .xls workbook, or has a password. Save it as plain .xlsx or CSV"],
  [/^(\xff\xfe|\xfe\xff)/, "is UTF-16 text. Save it as UTF-8"],
];

/** A line of text may start with a bracket too, as in "[INST]". */
const SURELY_JSON = /^\s*(\[\s*([[{]\s*)*|\{\s*)"/;

async function firstBytes(path: string): Promise<string> {
  try {
    const stats = await stat(path);
    if (stats.isDirectory()) throw new Error("it is a folder; name the file in it");
    if (!stats.isFile()) throw new Error("sampling reads it twice, so it can't be a pipe; save it to a file first");
    const file = await open(path);
    const { buffer, bytesRead } = await file.read().finally(() => file.close());
    return buffer.toString("latin1", 0, bytesRead).replace(/^\xef\xbb\xbf/, "");
  } catch (error) {
    const missing = (error as NodeJS.ErrnoException).code === "ENOENT";
    const cause = missing
      ? "no such file. Give a file, or a synthetic dataset like random:in=512,out=128"
      : messageOf(error);
    throw new InputError(`Can't read the dataset ${path}: ${cause}.`);
  }
}

/** JSON and workbooks are known by their content, CSV and text by the file's name. Their libraries load on demand. */
export async function openSource(path: string, column: string | undefined): Promise<RecordSource> {
  const head = await firstBytes(path);
  if (head === "") throw new InputError(`${path} is empty.`);
  const problem = UNREADABLE.find(([pattern]) => pattern.test(head))?.[1];
  if (problem) throw new InputError(`${path} ${problem}.`);

  const extension = SURELY_JSON.test(head) ? ".json" : extname(path).toLowerCase();
  if (head.startsWith("PK\x03\x04") || extension === ".xlsx") {
    return (await import("./spreadsheet.ts")).openSpreadsheet(path, column);
  }
  if (extension === ".csv" || extension === ".tsv") return (await import("./delimited.ts")).openCsv(path, column);
  if (extension !== ".txt") return openJson(path);
  if (column !== undefined) throw new InputError(`${path} is read a line a prompt. For --column, name it .csv.`);
  return (await import("./delimited.ts")).openText(path);
}
