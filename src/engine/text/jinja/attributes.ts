// `x.name` and `x[key]` as Jinja looks them up, with the methods of Python's `str` and `dict`.
import { toText } from "./format.ts";
import {
  type Builtin,
  bindBuiltin,
  bool,
  type Dict,
  dict,
  dictView,
  expectInteger,
  expectString,
  findEntry,
  isGiven,
  iterate,
  list,
  listItems,
  NONE,
  str,
  UNDEFINED,
  unsupported,
  type Value,
} from "./values.ts";

/** Python counts U+001C to U+001F and U+0085 as whitespace, and JavaScript counts U+FEFF. */
const SPACE_CLASS = String.raw`\p{White_Space}\x1c-\x1f`;
const SPACE = new RegExp(`[${SPACE_CLASS}]`, "u");
const WORD = new RegExp(`[^${SPACE_CLASS}]+`, "gu");

export function strip(text: string, characters: Value | undefined, sides: "both" | "left" | "right"): string {
  const set = isGiven(characters) ? expectString(characters) : undefined;
  if (set !== undefined && /[\u{10000}-\u{10ffff}]/u.test(set)) throw unsupported("stripping characters above U+FFFF");
  const isStripped = (at: number) => (set === undefined ? SPACE.test(text.charAt(at)) : set.includes(text.charAt(at)));
  let [start, end] = [0, text.length];
  while (sides !== "right" && start < end && isStripped(start)) start++;
  while (sides !== "left" && start < end && isStripped(end - 1)) end--;
  return text.slice(start, end);
}

/** Python takes a negative count for no limit. */
function readCount(count: Value | undefined): number {
  return isGiven(count) && expectInteger(count) >= 0 ? expectInteger(count) : Number.POSITIVE_INFINITY;
}

function splitAt(text: string, separator: string, count: number): string[] {
  if (separator === "") throw unsupported("an empty separator");
  const parts = text.split(separator);
  return parts.length > count + 1 ? [...parts.slice(0, count), parts.slice(count).join(separator)] : parts;
}

function splitWords(text: string, count: number): string[] {
  const words = [...text.matchAll(WORD)].slice(0, count + 1);
  return words.map(({ 0: word, index }, at) => (at === count ? text.slice(index) : word));
}

const listAffixes = (affix: Value = UNDEFINED) =>
  (affix.type === "TupleValue" ? affix.value : [affix]).map(expectString);

/** Uppercases the first character, and lowercases the rest. */
export const capitalize = (text: string) => text.toLowerCase().replace(/^./su, (first) => first.toUpperCase());

function formatFields(format: string, args: (Value | undefined)[]): string {
  let next = 0;
  return format.replace(/\{\{|\}\}|\{([^}]*)\}/g, (match, field: string | undefined) => {
    if (field === undefined) return match.charAt(0);
    const value = args[field === "" ? next++ : Number(field)];
    if (!value) throw unsupported(`the format field ${match}`);
    return toText(value);
  });
}

export const STRING_METHODS = {
  strip: [["chars"], (text, characters) => str(strip(text, characters, "both"))],
  lstrip: [["chars"], (text, characters) => str(strip(text, characters, "left"))],
  rstrip: [["chars"], (text, characters) => str(strip(text, characters, "right"))],
  split: [
    ["sep", "maxsplit"],
    (text, separator, limit) => {
      const count = readCount(limit);
      const parts = isGiven(separator) ? splitAt(text, expectString(separator), count) : splitWords(text, count);
      return list(parts.map((part) => str(part)));
    },
  ],
  replace: [
    ["old", "new", "count"],
    (text, from, to, count) => str(splitAt(text, expectString(from), readCount(count)).join(expectString(to))),
  ],
  startswith: [["prefix"], (text, affix) => bool(listAffixes(affix).some((each) => text.startsWith(each)))],
  endswith: [["suffix"], (text, affix) => bool(listAffixes(affix).some((each) => text.endsWith(each)))],
  upper: [[], (text) => str(text.toUpperCase())],
  lower: [[], (text) => str(text.toLowerCase())],
  capitalize: [[], (text) => str(capitalize(text))],
  title: [[], (text) => str(text.replace(/\p{Cased}+/gu, capitalize))],
  join: [["iterable"], (text, items = NONE) => str(iterate(items).map(expectString).join(text))],
  format: [["*"], (text, ...args) => str(formatFields(text, args))],
} satisfies Record<string, Builtin<string>>;

const DICT_METHODS: Record<string, Builtin<Dict>> = {
  get: [["key", "default"], (entries, key = UNDEFINED, fallback = NONE) => findEntry(entries, key) ?? fallback],
  items: [[], (entries) => dictView(listItems(entries))],
  keys: [[], (entries) => dictView(iterate(dict(entries)))],
  values: [[], (entries) => dictView([...entries.values()])],
  copy: [[], (entries) => dict(entries)],
};

function findMethod(object: Value, name: string): Value | undefined {
  if (object.type === "StringValue" && Object.hasOwn(STRING_METHODS, name)) {
    return bindBuiltin(name, STRING_METHODS[name as keyof typeof STRING_METHODS], object.value);
  }
  if (object.type !== "ObjectValue" || !Object.hasOwn(DICT_METHODS, name)) return undefined;
  return bindBuiltin(name, DICT_METHODS[name] as Builtin<Dict>, object.value);
}

function findItem(object: Value, key: Value): Value | undefined {
  if (object.type === "ObjectValue" || object.type === "NamespaceValue") return object.value.get(key.value as string);
  if (key.type !== "IntegerValue") return undefined;
  if (object.type === "ArrayValue" || object.type === "TupleValue") return object.value.at(key.value);
  const character = object.type === "StringValue" ? [...object.value].at(key.value) : undefined;
  return character === undefined ? undefined : str(character);
}

/** `x.items` prefers the method, and `x["items"]` the entry. Each falls back on the other. */
export function lookUp(object: Value, key: Value, prefers: "method" | "item"): Value {
  if (object.type === "UndefinedValue") throw new Error(`cannot read ${toText(key)} of an undefined value`);
  const item = findItem(object, key);
  if (item && prefers === "item") return item;
  return (key.type === "StringValue" && findMethod(object, key.value)) || item || UNDEFINED;
}
