import { open, stat } from "node:fs/promises";
import { extname } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { openJson } from "./json-records.ts";
import type { RecordSource } from "./source.ts";

type Signature = [start: RegExp, problem: string, end?: RegExp];

/** These would parse as lines of text, so they are known beforehand, by how they start and how they end. */
const WRONG_TEXT: Signature[] = [
  [
    /^version https:\/\/git-lfs\.github\.com\/spec\/v1\s*[\r\n]/,
    'is a Git LFS pointer, not the dataset. Run "git lfs pull" in its repository',
  ],
  [/^\s*<(!doctype html|html)/i, "is a web page, not the dataset. Download the raw file", /<\/html>\s*$/i],
  [/^\s*```\w*\s*[\r\n]/, "is inside a Markdown code fence. Remove the ``` lines", /[\r\n]```\s*$/],
];

/** A prompt may start like any of these, so they only explain why a file could not be parsed. */
const WRONG_TYPES: Signature[] = [
  ...WRONG_TEXT.map(([start, problem]): Signature => [start, problem]),
  [/^\s*\/\/.*\s+[[{]/, "starts with a comment, which JSON does not allow. Remove the // line"],
  [/^PAR1/, "is a Parquet file. Export it as JSON Lines or CSV", /PAR1$/],
  // biome-ignore lint/suspicious/noControlCharactersInRegex: gzip's magic number has one.
  [/^\x1f\x8b/, "is compressed. Unpack it with gunzip"],
  [/^\xd0\xcf.\xe0/, "is an .xls workbook, or has a password. Save it as plain .xlsx or CSV"],
  [/^(\xff\xfe|\xfe\xff)/, "is UTF-16 text. Save it as UTF-8"],
];
const END_BYTES = 2 ** 14;

/** A line of text may start with a bracket too, as in "[INST]". */
const SURELY_JSON = /^\s*(\[\s*([[{]\s*)*|\{\s*)"/;

async function readEnds(path: string): Promise<[head: string, tail: string]> {
  try {
    const stats = await stat(path);
    if (stats.isDirectory()) throw new Error("it is a folder; name the file in it");
    if (!stats.isFile()) throw new Error("sampling reads it twice, so it can't be a pipe; save it to a file first");
    const file = await open(path);
    const readAt = async (position: number) => {
      const { buffer, bytesRead } = await file.read({ buffer: Buffer.alloc(END_BYTES), position });
      return buffer.toString("latin1", 0, bytesRead).replace(/^\xef\xbb\xbf/, "");
    };
    return await Promise.all([readAt(0), readAt(Math.max(0, stats.size - END_BYTES))]).finally(() => file.close());
  } catch (error) {
    const missing = (error as NodeJS.ErrnoException).code === "ENOENT";
    const cause = missing
      ? "no such file. Give a file, or a synthetic dataset like random:in=512,out=128"
      : messageOf(error);
    throw new InputError(`Can't read the dataset ${path}: ${cause}.`);
  }
}

function refuseMatching(path: string, [head, tail]: [string, string], signatures: Signature[]): void {
  const problem = signatures.find(([start, , end]) => start.test(head) && (end?.test(tail) ?? true))?.[1];
  if (problem) throw new InputError(`${path} ${problem}.`);
}

/** For a file that could not be parsed. Throws if it is of a type that explains why. */
export async function refuseWrongType(path: string): Promise<void> {
  refuseMatching(path, await readEnds(path), WRONG_TYPES);
}

/** JSON and workbooks are known by their content, CSV and text by the file's name. Their libraries load on demand. */
export async function openSource(path: string, column: string | undefined): Promise<RecordSource> {
  const ends = await readEnds(path);
  const [head] = ends;
  if (head === "") throw new InputError(`${path} is empty.`);
  refuseMatching(path, ends, WRONG_TEXT);

  const extension = SURELY_JSON.test(head) ? ".json" : extname(path).toLowerCase();
  if (head.startsWith("PK\x03\x04") || extension === ".xlsx") {
    return (await import("./spreadsheet.ts")).openSpreadsheet(path, column);
  }
  if (extension === ".csv" || extension === ".tsv") return (await import("./delimited.ts")).openCsv(path, column);
  if (extension !== ".txt") return openJson(path);
  if (column !== undefined) throw new InputError(`${path} is read a line a prompt. For --column, name it .csv.`);
  return (await import("./delimited.ts")).openText(path);
}
