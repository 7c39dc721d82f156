import { readdir, stat } from "node:fs/promises";
import { join } from "node:path";
import { InputError } from "../../errors.ts";
import { openJson } from "./json-records.ts";
import type { RecordSource } from "./source.ts";
import { isWekaSession } from "./weka.ts";

async function* readRecords(path: string) {
  yield* (await openJson({ name: path, path })).records();
}

async function startsWithSession(path: string): Promise<boolean> {
  const records = readRecords(path);
  try {
    return isWekaSession((await records.next()).value?.value);
  } finally {
    await records.return();
  }
}

/** Weka traces are published as a folder with a JSON file for each session. Undefined for any other path. */
export async function openSessionFolder(folder: string): Promise<RecordSource | undefined> {
  const names = await readdir(folder).catch(() => []);
  const paths = names
    .filter((name) => /^[^.].*\.json$/i.test(name))
    .sort(new Intl.Collator("en", { numeric: true }).compare)
    .map((name) => join(folder, name));
  if (paths[0] === undefined || !(await startsWithSession(paths[0]))) return undefined;
  const sizes = await Promise.all(paths.map(async (path) => (await stat(path)).size));
  async function* records() {
    let start = 0;
    for (const [at, path] of paths.entries()) {
      for await (const record of readRecords(path)) {
        if (!isWekaSession(record.value))
          throw new InputError(`${path} is not a Weka session, as the others in its folder are. Move it out.`);
        yield { ...record, start: start + record.start };
      }
      start += sizes[at] as number;
    }
  }
  return {
    name: folder,
    format: "folder of JSON files",
    bytes: sizes.reduce((sum, size) => sum + size, 0),
    notes: [],
    field: undefined,
    imageFolders: [],
    records,
    recordsAt() {
      throw new Error("A trace is read in order.");
    },
  };
}
