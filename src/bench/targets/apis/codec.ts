import type { Fields } from "../../../json.ts";
import type { BenchPrompt } from "../../workload/types.ts";
import type { Expected, HttpCodec } from "../protocol.ts";

/** A request's prompt and its other fields. Its images are URLs by now. */
export interface Content {
  prompt: BenchPrompt;
  fields: Fields;
}

/** One API: how its requests are spelled, and how its replies are read. */
export interface ApiCodec extends HttpCodec {
  promptFields(prompt: BenchPrompt): Fields;
  /** The field that limits the output. An API without one generates nothing. */
  limitField?: string;
  /** The field that `--stop` sets. */
  stopField?: string;
  /** Some servers read `ignore_eos` on this route. */
  takesIgnoreEos?: boolean;
  /** A stream has usage only if `stream_options` asks for it. */
  needsStreamOptions?: boolean;
  /** Respells a request that was written for OpenAI's chat. What the API has no place for is added to `lost`. */
  fromChat?(content: Content, lost: Set<string>): Content;
  expected(body: Fields): Expected;
}

/** The fields but for `names`. Those of them that were set are added to `lost`. */
export function dropFields(fields: Fields, names: string[], lost: Set<string>): Fields {
  for (const name of names) if (fields[name] != null) lost.add(name);
  return Object.fromEntries(Object.entries(fields).filter(([name]) => !names.includes(name)));
}

/** Notes the keys that are left once a translation has taken those that it knows. */
export function loseKeys(rest: Fields, whose: string, lost: Set<string>): void {
  for (const [key, value] of Object.entries(rest)) if (value != null) lost.add(`${whose}'s ${key}`);
}

/** The schema of a response format as OpenAI spells it: true for any JSON, and undefined for plain text. */
export function schemaOfFormat(format: unknown): unknown {
  const { type, schema, json_schema } = Object(format);
  return type === "json_schema" || type === "json_object" ? (json_schema?.schema ?? schema ?? true) : undefined;
}

/** Fields of OpenAI's chat that neither Responses nor Messages has. Any other unknown field is a server's own. */
export const CHAT_ONLY_FIELDS = [
  ...["seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs", "n"],
  ...["functions", "function_call", "audio", "modalities", "prediction", "web_search_options"],
];
