import type { FastifyInstance } from "fastify";
import { z } from "zod";
import { refuseChatSettings } from "../../engine/chat/request.ts";
import { describeBadTokenId } from "../../engine/settings.ts";
import { decodeTokenBytes, decodeTokens } from "../../engine/text/detokenizer.ts";
import type { Tokenizer } from "../../engine/text/tokenizer.ts";
import { asText, isObject } from "../../json.ts";
import { ApiError, checkSize, invalidParam } from "../api-error.ts";
import { jsonPayload, LazyArray } from "../http/json-response.ts";
import { closeSignal } from "../http/protocol.ts";
import { LIMITS } from "../limits.ts";
import { anyArray, parseBody } from "../parse-body.ts";
import type { Service } from "../service.ts";
import { refuseUnsupported } from "../unsupported.ts";
import { checkModel, flag, readFields, stringOrArray } from "./body.ts";
import { formatToken } from "./logprobs.ts";
import {
  checkChatTemplate,
  limitMessages,
  readChatSettings,
  readRawPromptSettings,
  TEMPLATE_FIELDS,
} from "./messages.ts";

const model = z.string().optional();

const ENCODE = z.object({
  input: stringOrArray("a string or an array of strings"),
  do_preprocess: flag,
  add_bos: flag,
});
const TOKENIZE = z.object({
  ...TEMPLATE_FIELDS,
  model,
  prompt: z.string().optional(),
  messages: anyArray("an array of messages").optional(),
  add_special_tokens: flag,
  return_token_strs: flag,
});
const DETOKENIZE = z.object({ model, tokens: anyArray("an array of token ids") });

function requireTokenizer({ tokenizer }: Service): Tokenizer {
  if (tokenizer) return tokenizer;
  throw new ApiError("invalid", "This model has no tokenizer. Start the server with --tokenizer.");
}

function checkText(field: string, texts: string[]): void {
  const characters = texts.reduce((sum, text) => sum + text.length, 0);
  checkSize(field, characters, "characters", LIMITS.tokenizedText);
}

function listStrings(value: unknown, strings: string[] = []): string[] {
  if (typeof value === "string") strings.push(value);
  else if (typeof value === "object" && value !== null)
    for (const item of Object.values(value)) listStrings(item, strings);
  return strings;
}

/** An image's data URL is not tokenized, so it does not count as text. */
function withoutImages(message: unknown): unknown {
  if (!isObject(message) || !Array.isArray(message.content)) return message;
  return { ...message, content: message.content.filter((part) => !asText(part?.type).includes("image")) };
}

/** lmdeploy's /v1/encode. */
async function encode(raw: unknown, service: Service, signal: AbortSignal) {
  const { input, do_preprocess, add_bos } = parseBody(ENCODE, readFields(raw));
  const tokenizer = requireTokenizer(service);
  const list = typeof input === "string" ? [input] : input;
  checkSize("input", list.length, "items", LIMITS.sequences);
  const texts = parseBody(z.array(z.string()), list, "input");
  checkText("input", texts);
  const ids: Int32Array[] = [];
  for (const content of texts) {
    const tokens = do_preprocess
      ? tokenizer.encodeChat([{ role: "user", content }], undefined, { signal })
      : tokenizer.encode(content, { addSpecialTokens: add_bos, signal });
    ids.push(await tokens);
  }
  const length = ids.map((tokens) => tokens.length);
  const input_ids = ids.map((tokens) => new LazyArray(tokens));
  return typeof input === "string" ? { input_ids: input_ids[0], length: length[0] } : { input_ids, length };
}

function tokenizeBody(body: z.output<typeof TOKENIZE>, service: Service, signal: AbortSignal): Promise<Int32Array> {
  const tokenizer = requireTokenizer(service);
  if (body.messages === undefined) {
    refuseChatSettings(readRawPromptSettings(body));
    const text = parseBody(z.string(), body.prompt, "prompt");
    checkText("prompt", [text]);
    return tokenizer.encode(text, { addSpecialTokens: body.add_special_tokens, signal });
  }
  if (body.prompt !== undefined) throw new ApiError("invalid", "Give prompt or messages, not both.", "prompt");
  checkChatTemplate(service, body.add_special_tokens);
  const messages = limitMessages(body.messages);
  checkText("messages", listStrings(messages.map(withoutImages)));
  return service.tokenizeChat(messages, readChatSettings(body), signal);
}

/** vLLM's /tokenize. */
async function tokenize(raw: unknown, service: Service, signal: AbortSignal) {
  const fields = readFields(raw);
  const body = parseBody(TOKENIZE, fields);
  checkModel(body.model, service);
  refuseUnsupported(fields);
  const tokens = await tokenizeBody(body, service, signal);
  const tokenizer = requireTokenizer(service);
  if (body.return_token_strs) checkSize("return_token_strs", tokens.length, "tokens", LIMITS.detokenizedTokens);
  const token_strs = body.return_token_strs
    ? new LazyArray(tokens, (id) => formatToken(decodeTokenBytes(tokenizer, id)))
    : null;
  return { count: tokens.length, max_model_len: service.info.sessionLen, tokens: new LazyArray(tokens), token_strs };
}

function detokenize(raw: unknown, service: Service) {
  const { model, tokens } = parseBody(DETOKENIZE, readFields(raw));
  checkModel(model, service);
  checkSize("tokens", tokens.length, "ids", LIMITS.detokenizedTokens);
  const problem = describeBadTokenId(tokens, service.info.vocabSize);
  if (problem) throw invalidParam("tokens", problem);
  return { prompt: decodeTokens(requireTokenizer(service), tokens as number[]) };
}

export function addTokenizerRoutes(app: FastifyInstance, service: Service): void {
  app.post("/v1/encode", async ({ body, socket }, reply) =>
    jsonPayload(reply, await encode(body, service, closeSignal(socket))),
  );
  app.post("/tokenize", async ({ body, socket }, reply) =>
    jsonPayload(reply, await tokenize(body, service, closeSignal(socket))),
  );
  app.post("/detokenize", async ({ body }) => detokenize(body, service));
}
