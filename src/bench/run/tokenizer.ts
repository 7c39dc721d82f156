import { locate } from "../../engine/models/locate.ts";
import { fetchTokenizerFiles } from "../../engine/models/tokenizer-files.ts";
import { openTokenizer, type Tokenizer } from "../../engine/text/tokenizer.ts";
import type { Monitor } from "./monitor.ts";

/** The tokenizer alone of a folder or hub id. */
export async function fetchTokenizer(
  model: string,
  { onProgress, warn }: Pick<Monitor, "onProgress" | "warn">,
): Promise<Tokenizer> {
  return openTokenizer(await fetchTokenizerFiles(await locate(model, { onProgress, onNotice: warn })));
}
