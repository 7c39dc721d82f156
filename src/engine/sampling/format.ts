import { type Fields, isObject } from "../../json.ts";
import type { ResponseFormat } from "../types.ts";

export type JsonSchema = Fields | boolean;

export interface Tag {
  type: "tag";
  /** It may be empty, if the prompt has opened the tag. */
  begin: string;
  content: Format;
  end: string;
}

interface TagList {
  tags: Tag[];
  stop_after_first?: boolean;
}

/** How a tool call writes each argument: `begin`, its name, `separator`, its value and `end`. */
export interface ParameterSyntax {
  begin: string;
  separator: string;
  end: string;
}

/**
 * In a grammar, a special token is spelled as its id between two of these. JSON strings cannot hold the character, and
 * the ordinary tokens that have it are left out of a grammar with special tokens.
 */
export const SPECIAL_DELIMITER = "\x01";

/**
 * A pattern for a bare value, with no marker or special token in it. The parser would end the value there, and miss the
 * arguments that the grammar still expects.
 */
export function bareValuePattern({ begin, end }: ParameterSyntax): string {
  const markers = [begin, end].map((marker) => marker.trim().replaceAll(/\W/g, "\\$&"));
  return `^(?![^]*(${[...markers, SPECIAL_DELIMITER].join("|")}))[^]*$`;
}

/**
 * What an output must look like, in the terms of XGrammar's structural tags. Where the text of a special token occurs in
 * a marker, such as `begin` or a trigger, it stands for that token. No other special token can be generated.
 */
export type Format =
  | { type: "json_schema"; json_schema: JsonSchema }
  /** An object's properties between markers. Strings are bare, and other values are JSON. */
  | { type: "xml_parameters"; json_schema: JsonSchema; syntax: ParameterSyntax }
  | { type: "const_string"; value: string }
  | { type: "choice"; choices: readonly string[] }
  | { type: "regex"; pattern: string }
  | { type: "grammar"; grammar: string }
  /** As a tag's content, it runs up to the tag's `end`. */
  | { type: "any_text" }
  | { type: "sequence" | "or"; elements: Format[] }
  | Tag
  /** Free text, in which a trigger must be completed to one of the tags that begin with it. */
  | ({ type: "triggered_tags"; triggers: string[] } & TagList)
  | ({ type: "tags_with_separator"; separator: string; at_least_one?: boolean } & TagList);

/** Checks the outer shape. What is inside is checked when it is compiled. */
export function isResponseFormat(value: unknown): value is ResponseFormat {
  if (!isObject(value)) return false;
  const { type, json_schema: wrapper, choices } = value;
  if (type === "json_schema") return isObject(wrapper) && (isObject(wrapper.schema) || wrapper.schema === true);
  if (type === "regex") return typeof value.pattern === "string";
  if (type === "grammar") return typeof value.grammar === "string";
  if (type !== "choice") return type === "text" || type === "json_object";
  return Array.isArray(choices) && choices.length > 0 && Array.from(choices).every((text) => typeof text === "string");
}

/** Gives undefined for plain text. */
export function toFormat(format: ResponseFormat): Format | undefined {
  switch (format.type) {
    case "text":
      return undefined;
    case "json_object":
      return { type: "json_schema", json_schema: { type: "object" } };
    case "json_schema":
      return { type: "json_schema", json_schema: format.json_schema.schema };
    default:
      return format;
  }
}
