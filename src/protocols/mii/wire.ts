import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { decodeText } from "../text.ts";

/** The finish reason in every message of a stream except the last. */
export const UNFINISHED = "none";

/** MII's default deployment name is the model's name plus this suffix. */
export const DEFAULT_SUFFIX = "-mii-deployment";

/** One prompt's completion in the REST API. */
export interface RestReply {
  generated_text: string;
  prompt_length: number;
  generated_length: number;
  finish_reason: string;
}

/** Exactly one field is set. MII cannot encode a list or a null. */
export interface Value {
  svalue?: Buffer;
  ivalue?: number;
  fvalue?: number;
  bvalue?: boolean;
  mvalue?: { values: Record<string, Value> };
}

export interface GrpcRequest {
  /** The prompts. */
  request: Buffer[];
  query_kwargs: Record<string, Value>;
}

export interface GrpcReply {
  /** The generated text. On a stream, only the new text. */
  response: string;
  finish_reason: string;
  prompt_tokens: number;
  /** On a stream, the count so far. */
  generated_tokens: number;
  time_taken: number;
  model_time_taken: number;
}

export interface GrpcReplies {
  response: GrpcReply[];
}

export function packKwargs(kwargs: object): Record<string, Value> {
  return Object.fromEntries(Object.entries(kwargs).map(([name, value]) => [name, packValue(name, value)]));
}

function packValue(name: string, value: unknown): Value {
  if (typeof value === "string") return { svalue: Buffer.from(value) };
  if (typeof value === "boolean") return { bvalue: value };
  if (typeof value === "number") return Number.isSafeInteger(value) ? { ivalue: value } : { fvalue: value };
  if (isObject(value)) return { mvalue: { values: packKwargs(value) } };
  throw new InputError(
    `${name} is ${JSON.stringify(value)}, but MII takes no list or null. Give one value, or leave it out.`,
  );
}

export function unpackKwargs(values: Record<string, Value>): Record<string, unknown> {
  return Object.fromEntries(
    Object.entries(values).map(([name, { svalue, ivalue, fvalue, bvalue, mvalue }]) => [
      name,
      mvalue ? unpackKwargs(mvalue.values) : svalue ? decodeText(name, svalue) : (ivalue ?? fvalue ?? bvalue),
    ]),
  );
}
