import { type Fields, isObject, parsedJson } from "../json.ts";
import { DEFAULT_TOKENS, MAX_TOKENS, type MockSettings } from "./settings.ts";

export class ApiError extends Error {
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

export interface CompletionRequest {
  chat: boolean;
  model: string;
  stream: boolean;
  wantsUsage: boolean;
  /** The prompt's words or ids, with spaces between. */
  prompt: string;
  tokens: number;
}

function flattenText(value: unknown): string {
  if (Array.isArray(value)) return value.map(flattenText).join(" ");
  return isObject(value) ? flattenText(value.content ?? value.text) : String(value ?? "");
}

export function parseCompletionRequest(body: string, chat: boolean, settings: MockSettings): CompletionRequest {
  const fields = parsedJson(body);
  if (!isObject(fields)) throw new ApiError(400, "The body is not a JSON object.");
  const model = fields.model ?? settings.models[0];
  if (typeof model !== "string") throw new ApiError(400, "`model` must be a string.");
  if (!settings.models.includes(model)) throw new ApiError(404, `The model \`${model}\` does not exist.`);
  const promptField = chat ? "messages" : "prompt";
  if (fields[promptField] == null) throw new ApiError(400, `The request has no \`${promptField}\`.`);
  const limit = fields.max_completion_tokens ?? fields.max_tokens ?? DEFAULT_TOKENS;
  if (typeof limit !== "number" || !Number.isInteger(limit) || limit < 1 || limit > MAX_TOKENS)
    throw new ApiError(400, `\`max_tokens\` must be a whole number from 1 to ${MAX_TOKENS}.`);
  return {
    chat,
    model,
    stream: fields.stream === true,
    wantsUsage: (fields.stream_options as Fields | undefined)?.include_usage === true,
    prompt: flattenText(fields[promptField]),
    tokens: settings.tokens ?? limit,
  };
}

/** The mock has no tokenizer: a word is a token, and so is each Chinese or Japanese character. */
export function countWords(text: string): number {
  let words = 0;
  let inWord = false;
  for (let at = 0; at < text.length; at++) {
    const code = text.charCodeAt(at);
    const isSpace = code <= 0x20;
    if (!isSpace && (!inWord || (code >= 0x3040 && code <= 0x9fff))) words++;
    inWord = !isSpace;
  }
  return words;
}
