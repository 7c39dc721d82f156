import { readFileSync } from "node:fs";
import { InputError } from "../../errors.ts";
import { RECORD_START } from "../record.ts";
import { unreadable } from "./folder.ts";

/** What `--json` wrote: a run's result, which has no `kind`, or a sweep or a comparison. Only its head is checked. */
export interface SavedJson {
  schema: 1;
  kind?: string;
}

export function readSavedJson(path: string): SavedJson {
  let text: string;
  try {
    text = new TextDecoder().decode(readFileSync(path));
  } catch (error) {
    throw unreadable(path, error);
  }
  const refusal = (cause: string) => new InputError(`${path} ${cause}. Give a file that llmbench saved with --json.`);
  let saved: Partial<SavedJson> | null;
  try {
    saved = JSON.parse(text);
  } catch {
    if (text.startsWith(RECORD_START)) throw refusal("holds records; llmbench report --json makes a result of them");
    throw refusal(text.trim() === "" ? "is empty" : "is not JSON in UTF-8, or is cut off");
  }
  if (saved?.schema === undefined) throw refusal("is not a result of llmbench");
  if (saved.schema !== 1) {
    throw new InputError(
      `${path} has schema ${JSON.stringify(saved.schema)}, and this version reads 1. Update llmbench.`,
    );
  }
  return saved as SavedJson;
}
