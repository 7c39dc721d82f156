import { crc32 } from "node:zlib";
import { indexFile, readArrivals } from "../../src/bench/datasets/file.ts";
import { readSource } from "../../src/bench/datasets/formats.ts";
import { readConversations } from "../../src/bench/datasets/prompt-file.ts";
import type { ReadingOptions } from "../../src/bench/datasets/source.ts";

export async function listOf<T>(items: AsyncIterable<T>): Promise<T[]> {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

/** Every usable record of a file. */
export async function contentOf(path: string, options?: ReadingOptions) {
  const file = await indexFile(path, undefined, options);
  const conversations = file.kind === "file" ? (await listOf(readConversations(file, file.prompts))).flat() : [];
  const arrivals = file.kind === "trace" ? await listOf(readArrivals(file)) : [];
  return { file, conversations, arrivals, prompts: conversations.map(({ turns }) => turns[0].prompt) };
}

/** A file's records, before any layout is read into them. */
export function recordsOf(path: string, options: ReadingOptions = {}) {
  return readSource(path, options, undefined, async (source) => ({
    ...source,
    records: (await listOf(source.records())).map(({ value }) => value),
  }));
}

/** A zip archive with nothing compressed. */
function zipOf(files: Record<string, string>): Buffer {
  const u16 = (...values: number[]) => Buffer.from(Uint16Array.from(values).buffer);
  const u32 = (...values: number[]) => Buffer.from(Uint32Array.from(values).buffer);
  let [entries, directory] = [Buffer.alloc(0), Buffer.alloc(0)];
  for (const [path, text] of Object.entries(files)) {
    const [name, data] = [Buffer.from(path), Buffer.from(text)];
    const facts = [u16(20, 0, 0, 0, 33), u32(crc32(data), data.length, data.length), u16(name.length, 0)];
    directory = Buffer.concat([
      directory,
      u32(0x02014b50),
      u16(20),
      ...facts,
      u16(0, 0, 0),
      u32(0, entries.length),
      name,
    ]);
    entries = Buffer.concat([entries, u32(0x04034b50), ...facts, name, data]);
  }
  const count = Object.keys(files).length;
  const end = [u32(0x06054b50), u16(0, 0, count, count), u32(directory.length, entries.length), u16(0)];
  return Buffer.concat([entries, directory, ...end]);
}

/** An .xlsx file, from each sheet's rows. */
export function workbookOf(sheets: Record<string, (string | number | null)[][]>): Buffer {
  const relationships = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
  const cell = (value: unknown, place: string) =>
    typeof value === "number"
      ? `<c r="${place}"><v>${value}</v></c>`
      : `<c r="${place}" t="inlineStr"><is><t>${value}</t></is></c>`;
  const row = (cells: unknown[], at: number) =>
    `<row r="${at + 1}">${cells.map((value, column) => (value === null ? "" : cell(value, `${"ABCDEF"[column]}${at + 1}`))).join("")}</row>`;
  const each = (xml: (name: string, at: number) => string) => Object.keys(sheets).map(xml).join("");
  const listed = each((name, at) => `<sheet name="${name}" sheetId="${at + 1}" r:id="r${at}"/>`);
  const links = each((_, at) => `<Relationship Id="r${at}" Type="${relationships}/worksheet" Target="${at}.xml"/>`);
  return zipOf({
    "xl/workbook.xml": `<workbook xmlns:r="${relationships}"><sheets>${listed}</sheets></workbook>`,
    "xl/_rels/workbook.xml.rels": `<Relationships>${links}</Relationships>`,
    ...Object.fromEntries(
      Object.values(sheets).map((rows, at) => [
        `xl/${at}.xml`,
        `<worksheet><sheetData>${rows.map(row).join("")}</sheetData></worksheet>`,
      ]),
    ),
  });
}
