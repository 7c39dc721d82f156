import { join } from "node:path";
import { InputError } from "../../errors.ts";
import { refuseLfsPointer } from "./read-file.ts";
import type { Source } from "./source.ts";

export const TOKENIZER_FILES = {
  definition: "tokenizer.json",
  config: "tokenizer_config.json",
  specialTokens: "special_tokens_map.json",
  chatTemplate: "chat_template.jinja",
};

/** Whether `fetchTokenizerFiles` would find one. */
export async function hasTokenizer(source: Source): Promise<boolean> {
  return source.has(TOKENIZER_FILES.definition);
}

/** Fetches the tokenizer's files, and gives their folder. */
export async function fetchTokenizerFiles(source: Source): Promise<string> {
  if (!(await source.has(TOKENIZER_FILES.definition))) {
    const instead = (await source.list()).includes("tokenizer.model")
      ? " Its SentencePiece tokenizer.model is not supported."
      : "";
    throw new InputError(
      `${source.name} has no tokenizer.json.${instead} Write one with transformers' ` +
        "AutoTokenizer.from_pretrained(...).save_pretrained(...), or pass --tokenizer with a model that has one.",
    );
  }
  const present = [];
  for (const file of Object.values(TOKENIZER_FILES)) if (await source.has(file)) present.push(file);
  await source.fetch(present);
  for (const file of present) await refuseLfsPointer(join(source.folder, file));
  return source.folder;
}
