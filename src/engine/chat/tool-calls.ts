// From the parsed value of a region to tool calls, with the arguments typed by each tool's schema.
import { randomInt } from "node:crypto";
import { isObject, resolveRef } from "../../json.ts";
import { type Json, JsonNumber, readJson, writeJson } from "./json.ts";
import type { ReplyField } from "./response-template.ts";
import type { Tool, ToolCall } from "./types.ts";

export const ID_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

/** Mistral's templates refuse any id but one of this many letters and digits. Other models take any id. */
export const ID_LENGTH = 9;

const createId = () => Array.from({ length: ID_LENGTH }, () => ID_CHARACTERS[randomInt(ID_CHARACTERS.length)]).join("");

function typeOf(value: unknown): string {
  if (value === null) return "null";
  if (value instanceof JsonNumber) return "number";
  return Array.isArray(value) ? "array" : typeof value;
}

/** The types that a schema names, through its unions and references. Empty if it names none. */
function listTypes(schema: unknown, root: unknown): Set<unknown> {
  const types = new Set();
  // Iterating a set visits what is added meanwhile, and visits a cycle only once.
  const schemas = new Set([schema]);
  for (const node of schemas) {
    if (!isObject(node)) continue;
    const values = "const" in node ? [node.const] : [node.enum ?? []].flat();
    for (const type of [node.type ?? values.map(typeOf), node.nullable ? "null" : []].flat()) types.add(type);
    for (const branch of [node.anyOf, node.oneOf, node.allOf].flat()) schemas.add(branch);
    schemas.add(resolveRef(root, node.$ref));
  }
  return types;
}

/** Reads a text as a value of one of `types`. A text that is no such value stays as it is. */
function castText(text: string, types: Set<unknown>): Json {
  const value = readJson(text, { python: true });
  if (value === undefined || typeof value === "string") return text;
  if (types.size === 0 || types.has(typeOf(value))) return value;
  if (!(value instanceof JsonNumber)) return text;
  if (types.has("integer") && /^-?\d+(\.0+)?$/.test(value.digits))
    return new JsonNumber(value.digits.replace(/\..*/, ""));
  return types.has("boolean") && /^[01]$/.test(value.digits) ? value.digits === "1" : text;
}

/** Casts bare text, and also the quoted numbers and booleans that small models write in JSON. */
function castArguments(args: Map<string, Json>, schema: Tool["function"]["parameters"], untyped: boolean): void {
  const properties = schema?.properties;
  if (!isObject(properties)) return;
  for (const [key, value] of args) {
    if (typeof value !== "string" || !Object.hasOwn(properties, key)) continue;
    const types = listTypes(properties[key], schema);
    if (untyped || (types.size > 0 && !types.has("string"))) args.set(key, castText(value, types));
  }
}

function toToolCall(
  value: Json,
  tools: readonly Tool[],
  { untyped, precedesAnswer }: ReplyField,
): ToolCall | undefined {
  const call = value instanceof Map ? (value.get("function") ?? value) : undefined;
  if (!(call instanceof Map)) return undefined;
  const name = call.get("name");
  const tool = tools.find((each) => each.function.name === name);
  // What stands in the answer's place may be the answer, so it is a call only if it names a tool.
  if (precedesAnswer && !tool) return undefined;
  // A bare name counts only if it is a tool's, since `{"name": "Ann"}` may be an answer.
  let args: Json | undefined =
    call.get("arguments") ?? call.get("parameters") ?? (tool && call.size === 1 ? new Map() : undefined);
  if (typeof args === "string") args = readJson(args);
  if (typeof name !== "string" || name === "" || !(args instanceof Map)) return undefined;
  castArguments(args, tool?.function.parameters, untyped);
  return { id: createId(), type: "function", function: { name, arguments: writeJson(args) } };
}

/** Gives undefined unless `value` is a call, or a list of nothing but calls. */
export function toToolCalls(
  value: Json | undefined,
  tools: readonly Tool[],
  field: ReplyField,
): ToolCall[] | undefined {
  const calls = (Array.isArray(value) ? value : [value ?? null]).map((item) => toToolCall(item, tools, field));
  return calls.length > 0 && calls.every((call) => call !== undefined) ? calls : undefined;
}
