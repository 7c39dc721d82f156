// What a model reads of a request, to count it and to compare it with others.
import { basename } from "node:path";
import { asText, type Fields, isObject } from "../../json.ts";
import type { Api } from "../apis.ts";
import { textsInMessage } from "../datasets/messages.ts";
import type { BenchPrompt } from "./types.ts";

/** Between the messages of a conversation that is sent as one text. */
export const TURN_BREAK = "\n\n";

/** The plain text of a prompt, in order. Images, tool calls and token ids are left out. */
export function textsIn(prompt: BenchPrompt): string[] {
  if (typeof prompt === "string") return [prompt];
  if (prompt instanceof Int32Array) return [];
  if (Array.isArray(prompt)) return prompt.flatMap(textsInMessage);
  return [prompt.query, ...prompt.inputs].filter((input) => typeof input === "string");
}

/** Text, or something that tells prompts apart but has no tokens that we can count, such as a role or an image. */
export type Piece = string | { mark: string };

/** Where the three chat APIs keep what a model reads, in messages, parts, tool calls and tool results. */
const TEXT_KEYS = ["text", "content", "tool_calls", "function_call", "function", "arguments", "output"];

/** A dataset may lie in another folder on another machine, and still be the same. */
export function toStableJson(value: unknown): string {
  return JSON.stringify(value, (_, each) =>
    isObject(each) && each.kind === "file" ? basename(asText(each.path)) : each,
  );
}

/** The pieces of a message, a part, or a list of either. */
export function* piecesIn(value: unknown): Generator<Piece> {
  if (typeof value === "string") yield value;
  else if (Array.isArray(value)) for (const each of value) yield* piecesIn(each);
  if (!isObject(value)) return;
  if (typeof value.role === "string") yield { mark: value.role };
  const keys = TEXT_KEYS.filter((key) => value[key] != null);
  if (value.type === "tool_use") yield JSON.stringify(value.input ?? {});
  else if (keys.length === 0) yield { mark: JSON.stringify(value) };
  for (const key of keys) yield* piecesIn(value[key]);
}

/** The field that holds a system prompt outside the messages. */
export function findSystemField(api: Api | undefined): string | undefined {
  return { messages: "system", responses: "instructions" }[api as string];
}

export function toolsText(fields: Fields | undefined): string {
  const tools = fields?.tools ?? fields?.functions;
  return Array.isArray(tools) && tools.length > 0 ? JSON.stringify(tools) : "";
}

/** Four characters of English make about one token, and so does one of Chinese, which takes three bytes. */
export function estimateTokens(text: string): number {
  return Math.ceil(text.length / 4 + ((Buffer.byteLength(text) - text.length) * 3) / 8);
}
