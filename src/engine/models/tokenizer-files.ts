import { join } from "node:path";
import { InputError } from "../../errors.ts";
import { refuseLfsPointer } from "./read-file.ts";
import type { Source } from "./source.ts";

export const TOKENIZER_FILES = {
  definition: "tokenizer.json",
  config: "tokenizer_config.json",
  specialTokens: "special_tokens_map.json",
  chatTemplate: "chat_template.jinja",
  /** Where older vision models keep their template, under the key `chat_template`. */
  processorTemplate: "chat_template.json",
  toolTemplate: "additional_chat_templates/tool_use.jinja",
};

/** It defines the tokenizer only where there is no `tokenizer.json`. */
export const SENTENCEPIECE_FILE = "tokenizer.model";

/** Whether `fetchTokenizerFiles` would find one. */
export async function hasTokenizer(source: Source): Promise<boolean> {
  return (await source.has(TOKENIZER_FILES.definition)) || source.has(SENTENCEPIECE_FILE);
}

/** Fetches the tokenizer's files, and gives their folder. */
export async function fetchTokenizerFiles(source: Source): Promise<string> {
  if (!(await hasTokenizer(source))) {
    throw new InputError(
      `${source.name} has no tokenizer.json or tokenizer.model. Write one with transformers' ` +
        "AutoTokenizer.from_pretrained(...).save_pretrained(...), or pass --tokenizer with a model that has one.",
    );
  }
  const present = (await source.has(TOKENIZER_FILES.definition)) ? [] : [SENTENCEPIECE_FILE];
  for (const file of Object.values(TOKENIZER_FILES)) if (await source.has(file)) present.push(file);
  await source.fetch(present);
  for (const file of present) await refuseLfsPointer(join(source.folder, file));
  return source.folder;
}
