import { realpath, stat } from "node:fs/promises";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { openJson } from "./json-records.ts";
import { openLocalFile, readEnds, type UnpackedFile } from "./local-file.ts";
import type { LocalFile, ReadingOptions, RecordReader, RecordSource } from "./source.ts";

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

const ARCHIVES: Signature[] = [
  // biome-ignore lint/suspicious/noControlCharactersInRegex: gzip's magic number has one.
  [/^\x1f\x8b/, "is compressed twice. Unpack it with gunzip"],
  [/^(\(\xb5\/\xfd|BZh\d1AY&SY|\xfd7zXZ)/, "is compressed, but not with gzip. Unpack it, or pipe it in as -"],
  [/^.{257}ustar(\0| {2}\0)/s, "is a tar archive. Unpack it, and name the file in it"],
  [/^(ARROW1\0|\xff{4})/, "is an Arrow file. Export it as Parquet or JSON Lines"],
];

/** A prompt may start like any of these, so they only explain why a file could not be parsed. */
const WRONG_TYPES: Signature[] = [
  ...WRONG_TEXT.map(([start, problem]): Signature => [start, problem]),
  [/^\s*\/\/.*\s+[[{]/, "starts with a comment, which JSON does not allow. Remove the // line"],
  [/^\xd0\xcf.\xe0/, "is an .xls workbook, or has a password. Save it as plain .xlsx or CSV"],
  [/^(\xff\xfe|\xfe\xff)/, "is UTF-16 text. Save it as UTF-8"],
];

/** A line of text may start with a bracket too, as in "[INST]". */
const SURELY_JSON = /^\s*(\[\s*([[{]\s*)*|\{\s*)"/;
/** For a stream: any other start that is more like JSON than a prompt, or a first line that is one JSON string. */
const LIKELY_JSON = /^\s*(\/\/.*\s+)?(\{|\[\s*[[\]{]|"([^"\\\r\n]|\\.)*"\s*([\r\n]|$))/;

function refuseMatching(name: string, [head, tail]: [string, string], signatures: Signature[]): void {
  const problem = signatures.find(([start, , end]) => start.test(head) && (end?.test(tail) ?? true))?.[1];
  if (problem) throw new InputError(`${name} ${problem}.`);
}

async function openUnnamed(file: LocalFile, head: string, column: string | undefined): Promise<RecordReader> {
  const { hasKnownHeader, openCsv, openText } = await import("./delimited.ts");
  if (await hasKnownHeader(file)) return openCsv(file, column);
  if (LIKELY_JSON.test(head)) return openJson(file);
  if (column !== undefined) return openCsv(file, column);
  const note = `${file.name} is not JSON and has no known header, so each line is a prompt. For a table, add --column.`;
  return openText(file, [note]);
}

/** JSON and workbooks are known by their content, CSV and text by the file's name. Their libraries load on demand. */
async function openReader(file: UnpackedFile, column: string | undefined): Promise<RecordReader> {
  const ends = await readEnds(file);
  const [head] = ends;
  if (head === "") throw new InputError(`${file.name} is empty.`);
  refuseMatching(file.name, ends, [...WRONG_TEXT, ...ARCHIVES]);

  const extension = SURELY_JSON.test(head) ? ".json" : file.extension;
  if (head.startsWith("PK\x03\x04") || extension === ".xlsx") {
    return (await import("./spreadsheet.ts")).openSpreadsheet(file, column);
  }
  if (extension === undefined) return openUnnamed(file, head, column);
  if (extension === ".csv" || extension === ".tsv") return (await import("./delimited.ts")).openCsv(file, column);
  if (extension !== ".txt") return openJson(file);
  if (column !== undefined) throw new InputError(`${file.name} is read a line a prompt. For --column, name it .csv.`);
  return (await import("./delimited.ts")).openText(file);
}

async function checkImageDir(imageDir: string): Promise<string> {
  const stats = await stat(imageDir).catch(() => undefined);
  if (!stats?.isDirectory()) throw new InputError(`--image-dir must be a folder, and ${imageDir} is not one.`);
  return realpath(imageDir);
}

/** Opens a dataset of any format, and gives it to `read`. If that refuses it, a wrong type of file is named as the cause. */
export async function readSource<T>(
  dataset: string,
  { column, imageDir }: ReadingOptions,
  onProgress: ProgressListener | undefined,
  read: (source: RecordSource) => Promise<T>,
): Promise<T> {
  const allowed = imageDir === undefined ? [] : [await checkImageDir(imageDir)];
  const file = await openLocalFile(dataset, onProgress);
  try {
    const reader = await openReader(file, column);
    return await read({
      ...reader,
      name: file.name,
      format: file.convertedFrom ?? reader.format,
      bytes: (await stat(file.path)).size,
      field: reader.format.startsWith("JSON") ? column : undefined,
      imageFolders: [...allowed, ...file.imageFolders],
    });
  } catch (error) {
    if (error instanceof InputError) refuseMatching(file.name, await readEnds(file), WRONG_TYPES);
    throw error;
  }
}
