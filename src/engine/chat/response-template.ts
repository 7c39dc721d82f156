// Compiles a `response_template`, transformers' description of how a model marks its reasoning and its tool calls.
import { describeValue, messageOf } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import { type Dialect, type Json, JsonNumber, readJson, readPythonCalls } from "./json.ts";
import { compileRegex, escapeRegex, findAll, type Regex } from "./regex.ts";

export interface ReplyField {
  /** A field of any other name counts as content, so that its text is not lost. */
  role: "content" | "reasoning" | "toolCalls";
  /** Undefined for the field that takes the text outside all others. */
  open: Regex | undefined;
  close: Regex | undefined;
  /** The same two, if each is one fixed string. A grammar needs them so. */
  markers: { open: string; close: string } | undefined;
  repeats: boolean;
  /** Whether it opens only before the answer has begun. Later, a marker such as `<think>` is just text. */
  precedesAnswer: boolean;
  /** Goes between the texts of two regions. */
  join: string;
  strip: boolean;
  isJson: boolean;
  /** Set if the content has strings, inside which the closing marker is just text. */
  dialect: Dialect | undefined;
  /** Whether argument values are bare text, which only the tool's schema can give a type. */
  untyped: boolean;
  /** Gives the value of a region, or undefined if it is malformed. */
  parse(text: string, groups: Record<string, string>): Json | undefined;
}

export interface ResponseTemplate {
  /** Marks the start of the assistant's turn in a prompt. */
  anchor: Regex;
  fields: ReplyField[];
}

type ContentParser = (text: string) => Json | undefined;

const TEMPLATE_KEYS = ["version", "defaults", "fields", "start_anchor", "start_anchor_pattern"];
const FIELD_KEYS = [
  ...["open", "open_pattern", "close", "close_pattern", "content", "content_args"],
  ...["repeats", "join", "optional", "transform", "transform_each"],
];

/** Anything else between the tags is an argument that would be lost. */
const BETWEEN_TAGS = /^(?:[\s,;]|<\/[^<>]*>)*$/;

function expectObject(name: string, value: unknown, keys?: string[]): Fields {
  if (!isObject(value)) throw new Error(`${name} must be an object, not ${describeValue(value)}`);
  const unknown = keys && Object.keys(value).find((key) => !keys.includes(key));
  if (unknown !== undefined) throw new Error(`${name} has the unknown key ${unknown}`);
  return value;
}

function expectText(name: string, value: unknown): string {
  if (typeof value === "string" && value !== "") return value;
  throw new Error(`${name} must be a string that is not empty, not ${describeValue(value)}`);
}

function compilePattern(name: string, source: unknown): Regex {
  const text = expectText(name, source);
  try {
    return compileRegex(text);
  } catch (error) {
    throw new Error(`${name} cannot be used: ${messageOf(error)}`);
  }
}

/** Under `key` stands a string or a list of them, and under `key_pattern` a regular expression. */
function compileDelimiter(spec: Fields, key: string): Regex | undefined {
  const [literals, pattern] = [spec[key], spec[`${key}_pattern`]];
  if (literals === undefined) return pattern === undefined ? undefined : compilePattern(`${key}_pattern`, pattern);
  if (pattern !== undefined) throw new Error(`both ${key} and ${key}_pattern are given`);
  const longestFirst = [literals]
    .flat()
    .map((text) => expectText(key, text))
    .sort((a, b) => b.length - a.length);
  return compilePattern(key, longestFirst.map(escapeRegex).join("|"));
}

function readDialect({ unquoted_keys, string_delims = [] }: Fields): Dialect {
  const stringDelimiters = [string_delims].flat().map((pair) => {
    const [open, close] = [pair].flat();
    return [expectText("string_delims", open), expectText("string_delims", close)] as const;
  });
  return { unquotedKeys: Boolean(unquoted_keys), stringDelimiters };
}

function compileValueParser(spec: unknown): ContentParser {
  if (spec == null) return (text) => text;
  const { name = "text", args = {} } = expectObject("value_parser", spec);
  return compileContentParser(name, expectObject("args", args));
}

function compileTagParser(args: Fields): ContentParser {
  const tag = compilePattern("tag_pattern", args.tag_pattern);
  if (!tag.groupNames.includes("key")) throw new Error("tag_pattern has no group named key");
  const parseValue = compileValueParser(args.value_parser);
  const { group, parsers = {} } = expectObject("value_parser_by", args.value_parser_by ?? {});
  const entries = Object.entries(expectObject("parsers", parsers));
  const byCapture = new Map<unknown, ContentParser>(entries.map(([key, spec]) => [key, compileValueParser(spec)]));
  return (text) => {
    // A model writes JSON here if its prompt shows calls that way, as `spellCalls` does.
    const object = readJson(text);
    if (object instanceof Map) return object;
    const chars = [...text];
    const values = new Map<string, Json[]>();
    let at = 0;
    const skipsText = (end?: number) => !BETWEEN_TAGS.test(chars.slice(at, end).join(""));
    for (const { start, end, groups } of findAll(tag, chars)) {
      const { key = "", value: raw = "" } = groups;
      const value = (byCapture.get(groups[String(group)]) ?? parseValue)(raw);
      if (value === undefined || skipsText(start)) return undefined;
      const earlier = (args.merge_duplicates ? values.get(key) : undefined) ?? [];
      earlier.push(value);
      values.set(key, earlier);
      at = end;
    }
    if (skipsText()) return undefined;
    return new Map([...values].map(([key, all]) => [key, all.length > 1 ? all : (all[0] as Json)]));
  };
}

function compileLineParser(args: Fields, strip: (text: string) => string): ContentParser {
  const lineSeparator = expectText("line_sep", args.line_sep ?? "\n");
  const separator = expectText("kv_sep", args.kv_sep ?? ":");
  const parseValue = compileValueParser(args.value_parser);
  return (text) => {
    const values = new Map<string, Json>();
    for (const line of text.split(lineSeparator)) {
      const at = line.indexOf(separator);
      if (at < 0) continue;
      const value = parseValue(strip(line.slice(at + separator.length)));
      if (value === undefined) return undefined;
      values.set(strip(line.slice(0, at)), value);
    }
    return values;
  };
}

function compileContentParser(name: unknown, args: Fields): ContentParser {
  const strip = (text: string) => (args.strip === false ? text : text.trim());
  switch (name) {
    case "text":
      return strip;
    case "int":
    case "float":
      return (text) => [readJson(text)].find((value) => value instanceof JsonNumber);
    case "bool":
      return (text) => /^(true|1)$/i.test(strip(text));
    case "json": {
      const dialect = readDialect(args);
      return (text) => {
        const value = readJson(text, dialect);
        return value === undefined && args.allow_non_json ? strip(text) : value;
      };
    }
    case "xml-inline":
      return compileTagParser(args);
    case "kv-lines":
      return compileLineParser(args, strip);
    case "python-call-list":
      return readPythonCalls;
    default:
      throw new Error(`the content parser ${describeValue(name)} is not known`);
  }
}

/** Fills in placeholders such as `{content.args}`. What the scope lacks becomes null. */
function applyTransform(transform: unknown, scope: Map<string, Json>): Json {
  if (Array.isArray(transform)) return transform.map((item) => applyTransform(item, scope));
  if (isObject(transform))
    return new Map(Object.entries(transform).map(([key, item]) => [key, applyTransform(item, scope)]));
  if (typeof transform === "number") return new JsonNumber(String(transform));
  const path = /^\{([\w.]+)\}$/.exec(String(transform))?.[1];
  if (path === undefined) return transform as Json;
  return path.split(".").reduce((value: Json, key) => (value instanceof Map ? (value.get(key) ?? null) : null), scope);
}

function findRole(name: string): ReplyField["role"] {
  if (name.startsWith("tool_calls")) return "toolCalls";
  return ["reasoning_content", "reasoning", "thinking"].includes(name) ? "reasoning" : "content";
}

function compileField(name: string, field: unknown): ReplyField {
  const spec = expectObject(`the field ${name}`, field, FIELD_KEYS);
  const { content = "text", transform } = spec;
  const args = expectObject("content_args", spec.content_args ?? {});
  const parseContent = compileContentParser(content, args);
  const [role, open] = [findRole(name), compileDelimiter(spec, "open")];
  if (!open && role === "toolCalls") throw new Error(`the field ${name} needs open or open_pattern`);
  return {
    role,
    open,
    close: compileDelimiter(spec, "close"),
    markers:
      typeof spec.open === "string" && typeof spec.close === "string"
        ? { open: spec.open, close: spec.close }
        : undefined,
    repeats: Boolean(spec.repeats),
    precedesAnswer: role === "reasoning" && !spec.repeats,
    join: typeof spec.join === "string" ? spec.join : "\n",
    strip: args.strip !== false,
    isJson: content === "json",
    dialect: content === "json" || args.string_delims ? readDialect(args) : undefined,
    untyped: (content === "xml-inline" || content === "kv-lines") && !args.value_parser && !args.value_parser_by,
    parse(text, groups) {
      const value = parseContent(text);
      if (value === undefined || transform == null) return value;
      const apply = (names: Iterable<[string, Json]>) =>
        applyTransform(transform, new Map([...Object.entries(groups), ...names]));
      if (!spec.transform_each) return apply([["content", value]]);
      return Array.isArray(value) ? value.map((item) => (item instanceof Map ? apply(item) : null)) : undefined;
    },
  };
}

export function compileFields(spec: unknown): ReplyField[] {
  const fields = Object.entries(expectObject("fields", spec)).map(([name, field]) => compileField(name, field));
  if (fields.filter(({ open }) => !open).length > 1) throw new Error("more than one field has no opening");
  return fields;
}

/** Throws an `Error` that says what is wrong with the template. */
export function compileResponseTemplate(template: unknown): ResponseTemplate {
  const spec = expectObject("it", template, TEMPLATE_KEYS);
  if ((spec.version ?? 1) !== 1) throw new Error(`version ${describeValue(spec.version)} is not supported`);
  const anchor = compileDelimiter(spec, "start_anchor");
  if (!anchor) throw new Error("it has no start_anchor");
  const fields = compileFields(spec.fields);
  if (fields.length === 0) throw new Error("it has no fields");
  return { anchor, fields };
}
