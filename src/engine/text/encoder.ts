import { existsSync } from "node:fs";
import { join } from "node:path";
import * as library from "@huggingface/tokenizers";
import { InputError, messageOf } from "../../errors.ts";
import { isJsonObject, type JsonObject, readJsonObject } from "../models/read-file.ts";
import { TOKENIZER_FILES } from "../models/tokenizer-files.ts";
import type { ChatMessage } from "../types.ts";
import { ChatTemplate, type ConfiguredTemplate } from "./chat-template.ts";
import { matchRustSplitting, type PreTokenizerDefinition } from "./pre-tokenizer.ts";
import type { TemplateVariables, TokenizerFacts } from "./protocol.ts";
import { buildVocabulary, type DecoderDefinition } from "./vocabulary.ts";

interface AddedToken {
  id: number;
  content: string;
  special?: boolean;
}

/** What we read of `tokenizer.json`. */
interface Definition {
  added_tokens?: AddedToken[];
  pre_tokenizer: PreTokenizerDefinition | null;
  decoder: DecoderDefinition | null;
  model: { vocab?: unknown; merges?: unknown };
}

/** What we use of the library's tokenizer, whose own declarations do not resolve under Node's ESM rules. */
interface LibraryTokenizer {
  encode(text: string, options: { add_special_tokens: boolean }): { ids: number[] };
  token_to_id(token: string): number | undefined;
  model: { vocab: (string | undefined)[]; merges?: unknown };
}

/** Tokenizes synchronously, on the thread that opened it. */
export interface Encoder {
  facts: TokenizerFacts;
  encode(text: string, addSpecialTokens: boolean): Int32Array<ArrayBuffer>;
  encodeChat(messages: readonly ChatMessage[], variables?: TemplateVariables): Int32Array<ArrayBuffer>;
}

async function readOptional(path: string): Promise<JsonObject> {
  return existsSync(path) ? readJsonObject(path) : {};
}

/** `bos_token`, `eos_token` and their like, each of which is a string or an object with its `content`. */
function readNamedTokens(config: JsonObject): Record<string, string> {
  const named = Object.entries(config).flatMap(([key, value]) => {
    const content = isJsonObject(value) ? value.content : value;
    return key.endsWith("_token") && typeof content === "string" ? [[key, content]] : [];
  });
  return Object.fromEntries(named);
}

/** Those of `tokenizer_config.json` replace those of `tokenizer.json` that have the same id. */
function mergeAddedTokens(definition: Definition, config: JsonObject): AddedToken[] {
  const byId = new Map(definition.added_tokens?.map((token) => [token.id, token]));
  for (const [id, token] of Object.entries(config.added_tokens_decoder ?? {})) {
    byId.set(Number(id), { ...token, id: Number(id) });
  }
  return [...byId.values()];
}

function build(definition: Definition, config: JsonObject, namedTokens: Record<string, string>) {
  const addedTokens = mergeAddedTokens(definition, config);
  const tokenizer: LibraryTokenizer = new library.Tokenizer(
    {
      ...definition,
      added_tokens: addedTokens,
      pre_tokenizer: definition.pre_tokenizer && matchRustSplitting(definition.pre_tokenizer),
    },
    {},
  );
  const namedIds = Object.values(namedTokens).flatMap((token) => tokenizer.token_to_id(token) ?? []);
  const specialIds = new Set([...addedTokens.filter(({ special }) => special).map(({ id }) => id), ...namedIds]);
  const facts = {
    eosTokenId: namedTokens.eos_token === undefined ? undefined : tokenizer.token_to_id(namedTokens.eos_token),
    vocabSize: tokenizer.model.vocab.length,
    longestToken: tokenizer.model.vocab.reduce(
      (longest: number, token?: string) => Math.max(longest, token?.length ?? 0),
      0,
    ),
    specialTokenIds: [...specialIds].sort((a, b) => a - b),
    specialTokens: new Map([...specialIds].map((id) => [id, tokenizer.model.vocab[id] ?? ""])),
    vocabulary: buildVocabulary(tokenizer.model.vocab, specialIds, definition.decoder),
  };
  // The library has its own tables now, but would keep these alive: they are more than half of its memory.
  definition.model.vocab = definition.model.merges = tokenizer.model.merges = undefined;
  return { tokenizer, facts };
}

export async function openEncoder(folder: string): Promise<Encoder> {
  const config = await readOptional(join(folder, TOKENIZER_FILES.config));
  const namedTokens = {
    ...readNamedTokens(await readOptional(join(folder, TOKENIZER_FILES.specialTokens))),
    ...readNamedTokens(config),
  };
  const template = await ChatTemplate.read(folder, config.chat_template as ConfiguredTemplate, namedTokens);
  const path = join(folder, TOKENIZER_FILES.definition);
  const definition = (await readJsonObject(path)) as unknown as Definition;
  let built: ReturnType<typeof build>;
  try {
    built = build(definition, config, namedTokens);
  } catch (error) {
    throw new InputError(`Cannot use ${path}: ${messageOf(error)}. Pass --tokenizer to use another.`);
  }

  const { tokenizer, facts } = built;
  const encode = (text: string, addSpecialTokens: boolean) =>
    Int32Array.from(tokenizer.encode(text, { add_special_tokens: addSpecialTokens }).ids);
  return {
    facts: { ...facts, hasChatTemplate: template !== undefined },
    encode,
    encodeChat(messages, variables) {
      if (!template) throw new InputError("This model has no chat template. Give the prompt as plain text.");
      // The template writes BOS itself.
      return encode(template.render(messages, variables), false);
    },
  };
}
