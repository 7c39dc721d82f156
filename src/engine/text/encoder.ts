import { existsSync } from "node:fs";
import { join } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import { readJsonObject } from "../models/read-file.ts";
import { SENTENCEPIECE_FILE, TOKENIZER_FILES } from "../models/tokenizer-files.ts";
import type { ChatMessage } from "../types.ts";
import { ChatTemplate } from "./chat-template.ts";
import type { TemplateVariables, TokenizerFacts } from "./protocol.ts";
import type { TokenModel } from "./token-model.ts";
import { fromTokenizerJson } from "./tokenizer-json.ts";
import { buildVocabulary } from "./vocabulary.ts";

/** What the classes that read a `tokenizer.model` assume. */
const SENTENCEPIECE_NAMES = { bos_token: "<s>", eos_token: "</s>", unk_token: "<unk>" };

/** Tokenizes synchronously, on the thread that opened it. */
export interface Encoder {
  facts: TokenizerFacts;
  encode(text: string, addSpecialTokens: boolean): Int32Array<ArrayBuffer>;
  encodeChat(messages: readonly ChatMessage[], variables?: TemplateVariables): Int32Array<ArrayBuffer>;
}

async function readOptional(path: string): Promise<Fields> {
  return existsSync(path) ? readJsonObject(path) : {};
}

/** `bos_token`, `eos_token` and their like, each of which is a string or an object with its `content`. */
function readNamedTokens(config: Fields): Record<string, string> {
  const named = Object.entries(config).flatMap(([key, value]) => {
    const content = isObject(value) ? value.content : value;
    return key.endsWith("_token") && typeof content === "string" ? [[key, content]] : [];
  });
  return Object.fromEntries(named);
}

function factsOf({ tokens, idOf, specialIds: marked, decoder }: TokenModel, namedTokens: Record<string, string>) {
  const specialIds = new Set([...marked, ...Object.values(namedTokens).flatMap((token) => idOf(token) ?? [])]);
  return {
    eosTokenId: namedTokens.eos_token === undefined ? undefined : idOf(namedTokens.eos_token),
    vocabSize: tokens.length,
    longestToken: tokens.reduce((longest: number, token) => Math.max(longest, token?.length ?? 0), 0),
    specialTokenIds: [...specialIds].sort((a, b) => a - b),
    specialTokens: new Map([...specialIds].map((id) => [id, tokens[id] ?? ""])),
    vocabulary: buildVocabulary(tokens, specialIds, decoder),
  };
}

export async function openEncoder(folder: string): Promise<Encoder> {
  const isJson = existsSync(join(folder, TOKENIZER_FILES.definition));
  const path = join(folder, isJson ? TOKENIZER_FILES.definition : SENTENCEPIECE_FILE);
  const config = await readOptional(join(folder, TOKENIZER_FILES.config));
  const namedTokens = {
    ...(!isJson && SENTENCEPIECE_NAMES),
    ...readNamedTokens(await readOptional(join(folder, TOKENIZER_FILES.specialTokens))),
    ...readNamedTokens(config),
  };
  const template = await ChatTemplate.read(folder, config.chat_template, namedTokens);
  const definition = isJson && (await readJsonObject(path));
  let model: TokenModel;
  let facts: ReturnType<typeof factsOf>;
  try {
    model = definition
      ? fromTokenizerJson(definition, config)
      : await (await import("./sentencepiece/backend.ts")).fromSentencePiece(path, config, namedTokens);
    if (model.encode("a", false).length === 0) throw new Error('it has no token for "a"');
    facts = factsOf(model, namedTokens);
  } catch (error) {
    throw new InputError(`Cannot use ${path}: ${messageOf(error)}. Pass --tokenizer to use another.`);
  }

  const encode = (text: string, addSpecialTokens: boolean) => Int32Array.from(model.encode(text, addSpecialTokens));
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
