import { existsSync } from "node:fs";
import { basename, join } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import { parseJsonObject, readJsonObject, readWholeFile } from "../models/read-file.ts";
import { DEFINITION_FILES, TOKENIZER_FILES } from "../models/tokenizer-files.ts";
import { type TokenizerBackend, TokenOutput } from "./backend.ts";
import { ChatTemplate, type ChatTemplateKwargs } from "./chat-template.ts";
import type { DiskCache } from "./disk-cache.ts";
import { type ChatImages, expandImages } from "./image-text.ts";
import { compileModel } from "./json-models.ts";
import { defineKimiTokenizer } from "./tiktoken.ts";
import { createJsonBackend, type TokenizerDefinition } from "./tokenizer-json.ts";
import { buildVocabulary, type TokenizerInfo } from "./vocabulary.ts";

/** The default special tokens of transformers' SentencePiece tokenizers. */
const SENTENCEPIECE_DEFAULTS = { bos_token: "<s>", eos_token: "</s>", unk_token: "<unk>" };
/** A smaller file is compiled in a few milliseconds. */
const LEAST_CACHED_BYTES = 256 * 1024;

/** Tokenizes synchronously, on the thread that loaded it. */
export interface SyncTokenizer {
  info: TokenizerInfo;
  encode(text: string, addSpecialTokens: boolean, maxTokens?: number): Int32Array<ArrayBuffer>;
  encodeChat(
    messages: readonly object[],
    kwargs?: ChatTemplateKwargs,
    maxTokens?: number,
    images?: ChatImages,
  ): Int32Array<ArrayBuffer>;
}

async function readOptional(path: string): Promise<Fields> {
  return existsSync(path) ? readJsonObject(path) : {};
}

/** `bos_token`, `eos_token` and so on. Each is a string, or an object with the string as its `content`. */
function readNamedTokens(config: Fields): Record<string, string> {
  const named = Object.entries(config).flatMap(([key, value]) => {
    const content = isObject(value) ? value.content : value;
    return key.endsWith("_token") && typeof content === "string" ? [[key, content]] : [];
  });
  return Object.fromEntries(named);
}

function describeTokens(backend: TokenizerBackend, namedTokens: Record<string, string>) {
  if (encodeWith(backend, "a", false).length === 0) throw new Error('it has no token for "a"');
  const { tokens, findId, specialIds: marked, decoder } = backend;
  const specialIds = new Set([...marked, ...Object.values(namedTokens).flatMap((token) => findId(token) ?? [])]);
  return {
    eosTokenId: namedTokens.eos_token === undefined ? undefined : findId(namedTokens.eos_token),
    vocabSize: tokens.length,
    longestToken: tokens.reduce((longest: number, token) => Math.max(longest, token?.length ?? 0), 0),
    specialTokenIds: [...specialIds].sort((a, b) => a - b),
    specialTokens: new Map([...specialIds].map((id) => [id, tokens[id] ?? ""])),
    vocabulary: buildVocabulary(tokens, specialIds, decoder),
  };
}

function encodeWith(backend: TokenizerBackend, text: string, addSpecialTokens: boolean, maxTokens?: number) {
  const output = new TokenOutput(maxTokens);
  if (addSpecialTokens) backend.prefixIds.forEach(output.push);
  backend.encode(text.toWellFormed(), output);
  if (addSpecialTokens) backend.suffixIds.forEach(output.push);
  return new Int32Array(output.ids);
}

function explainFault(path: string, error: unknown): never {
  throw new InputError(`Cannot use ${path}: ${messageOf(error)}. Pass --tokenizer to use another.`);
}

async function loadSentencePiece(path: string, config: Fields, namedTokens: Record<string, string>) {
  try {
    const { loadSentencePieceBackend } = await import("./sentencepiece/backend.ts");
    const backend = await loadSentencePieceBackend(path, config, namedTokens);
    return { backend, info: describeTokens(backend, namedTokens) };
  } catch (error) {
    explainFault(path, error);
  }
}

/** Loads a `tokenizer.json`, or a `tiktoken.model` as if it were one. */
async function loadJson(path: string, config: Fields, namedTokens: Record<string, string>, cache?: DiskCache) {
  const bytes = await readWholeFile(path);
  function compile() {
    const text = new TextDecoder().decode(bytes);
    const parsed = path.endsWith(".json") && parseJsonObject(text, path);
    try {
      const given: TokenizerDefinition = parsed || defineKimiTokenizer(text, config);
      const definition = { ...given, model: compileModel(given.model) };
      return { definition, info: describeTokens(createJsonBackend(definition, config), namedTokens) };
    } catch (error) {
      explainFault(path, error);
    }
  }
  const inputs = [bytes, JSON.stringify([basename(path), config, namedTokens])];
  const { definition, info } =
    cache && bytes.length >= LEAST_CACHED_BYTES ? cache.remember(inputs, compile) : compile();
  return { backend: createJsonBackend(definition, config), info };
}

export async function loadSyncTokenizer(folder: string, cache?: DiskCache): Promise<SyncTokenizer> {
  const file = DEFINITION_FILES.find((name) => existsSync(join(folder, name))) ?? "tokenizer.json";
  const path = join(folder, file);
  const config = await readOptional(join(folder, TOKENIZER_FILES.config));
  const namedTokens = {
    ...(file === "tokenizer.model" && SENTENCEPIECE_DEFAULTS),
    ...readNamedTokens(await readOptional(join(folder, TOKENIZER_FILES.specialTokens))),
    ...readNamedTokens(config),
  };
  const template = await ChatTemplate.read(folder, config.chat_template, namedTokens);
  const { backend, info } = await (file === "tokenizer.model"
    ? loadSentencePiece(path, config, namedTokens)
    : loadJson(path, config, namedTokens, cache));

  return {
    info: {
      ...info,
      hasChatTemplate: template !== undefined,
      chatTemplateText: template?.text ?? "",
      responseTemplate: config.response_template,
    },
    encode: (text, addSpecialTokens, maxTokens) => encodeWith(backend, text, addSpecialTokens, maxTokens),
    encodeChat(messages, kwargs, maxTokens, images) {
      if (!template) throw new InputError("This model has no chat template. Give the prompt as plain text.");
      const text = template.renderChat(messages, kwargs);
      // A text model's template writes BOS itself. A vision model's processor adds it if the template does not.
      if (!images) return encodeWith(backend, text, false, maxTokens);
      const { bos_token: bos } = namedTokens as Record<string, string>;
      const placeholder = backend.tokens[images.placeholderId];
      if (!placeholder && images.texts.length > 0) {
        throw new InputError(
          `The tokenizer lacks the model's image token, ${images.placeholderId}. Use the model's own.`,
        );
      }
      const expanded = expandImages(text, messages, placeholder as string, images);
      return encodeWith(backend, expanded, !(bos && text.startsWith(bos)), maxTokens);
    },
  };
}
