// The filters, tests and globals that chat templates use, as Jinja and transformers define them.
import { capitalize, lookUp, STRING_METHODS, strip } from "./attributes.ts";
import { escapeHtml, formatDate, interpolate, isMarkup, type JsonOptions, toJson, toText } from "./format.ts";
import {
  type Builtin,
  bool,
  buildDict,
  callBuiltin,
  compare,
  contains,
  type Dict,
  dict,
  equals,
  expectInteger,
  expectString,
  float,
  generator,
  int,
  isGiven,
  isNumber,
  isTrue,
  iterate,
  list,
  listItems,
  markup,
  NONE,
  splitArguments,
  str,
  typeName,
  UNDEFINED,
  unsupported,
  type Value,
  wrap,
} from "./values.ts";

/** The limit of Jinja's sandbox. */
const MAX_RANGE = 100_000;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
// biome-ignore lint/suspicious/noControlCharactersInRegex: Python's `splitlines` breaks at these
const LINE_BREAK = /\r\n|[\n-\r\x1c-\x1e\x85\u2028\u2029]/;

type Test = (value: Value, other: Value) => boolean;

const hasType =
  (...types: Value["type"][]): Test =>
  (value) =>
    types.includes(value.type);
const SEQUENCES = ["StringValue", "ArrayValue", "TupleValue", "ObjectValue", "UndefinedValue"] as const;

/** The comparison operators are tests too, as in `selectattr("role", "==", "user")`. */
const TESTS = new Map<string, Test>(
  Object.entries({
    defined: (value) => value.type !== "UndefinedValue",
    undefined: hasType("UndefinedValue"),
    none: hasType("NullValue"),
    string: hasType("StringValue"),
    boolean: hasType("BooleanValue"),
    integer: hasType("IntegerValue"),
    float: hasType("FloatValue"),
    number: isNumber,
    mapping: hasType("ObjectValue"),
    sequence: hasType(...SEQUENCES),
    iterable: hasType(...SEQUENCES, "DictView", "Generator"),
    callable: hasType("FunctionValue", "UndefinedValue"),
    true: ({ value }) => value === true,
    false: ({ value }) => value === false,
    even: (value) => expectInteger(value) % 2 === 0,
    odd: (value) => expectInteger(value) % 2 !== 0,
    divisibleby: (value, divisor) => expectInteger(value) % expectInteger(divisor) === 0,
    sameas: (a, b) => a.type === b.type && a.value === b.value,
    in: (item, container) => contains(container, item),
    "== eq equalto": equals,
    "!= ne": (a, b) => !equals(a, b),
    "< lt lessthan": (a, b) => compare(a, b) < 0,
    "<= le": (a, b) => compare(a, b) <= 0,
    "> gt greaterthan": (a, b) => compare(a, b) > 0,
    ">= ge": (a, b) => compare(a, b) >= 0,
  } satisfies Record<string, Test>).flatMap(([names, test]) => names.split(" ").map((name) => [name, test] as const)),
);

export function applyTest(name: string, value: Value, other: Value = UNDEFINED): boolean {
  const test = TESTS.get(name);
  if (!test) throw unsupported(`the test ${name}`);
  return test(value, other);
}

/** Follows a path such as `function.name`. Without a path, gives the item itself. */
function readPath(item: Value, path: Value | undefined): Value {
  if (!isGiven(path)) return item;
  const keys = toText(path)
    .split(".")
    .map((key) => (/^\d+$/.test(key) ? int(Number(key)) : str(key)));
  return keys.reduce((value, key) => lookUp(value, key, "item"), item);
}

/** Jinja sorts and deduplicates strings without regard to case by default. */
function readSortKey(item: Value, path: Value | undefined, caseSensitive: Value | undefined): Value {
  const key = readPath(item, path);
  return key.type === "StringValue" && !isTrue(caseSensitive) ? str(key.value.toLowerCase()) : key;
}

function sort(items: Value[], reverse?: Value, caseSensitive?: Value, path?: Value): Value[] {
  const sign = isTrue(reverse) ? -1 : 1;
  return items.toSorted(
    (a, b) => sign * compare(readSortKey(a, path, caseSensitive), readSortKey(b, path, caseSensitive)),
  );
}

function unique(items: Value, caseSensitive?: Value, path?: Value): Value {
  const seen: Dict = new Map();
  for (const item of iterate(items)) {
    const key = readSortKey(item, path, caseSensitive);
    if (typeof key.value === "object" && key.value) throw unsupported(`unique on a ${typeName(key)}`);
    if (!seen.has(key.value as string)) seen.set(key.value as string, item);
  }
  return generator([...seen.values()]);
}

/** `select`, `reject`, `selectattr` and `rejectattr`. Like `map`, they take none for an empty list. */
function selectWhere(wanted: boolean, hasPath: boolean): Builtin<Value> {
  return [
    ["*"],
    (items, ...args) => {
      const [path, test, other] = hasPath ? args : [undefined, ...args];
      const passes = (value: Value) => (test ? applyTest(expectString(test), value, other) : isTrue(value));
      return generator(isTrue(items) ? iterate(items).filter((item) => passes(readPath(item, path)) === wanted) : []);
    },
  ];
}

function map(items: Value, ...args: (Value | undefined)[]): Value {
  const [[filter], keywords] = splitArguments(args as Value[]);
  function convert(item: Value): Value {
    if (filter) return applyFilter(expectString(filter), item, args.slice(1) as Value[]);
    const value = readPath(item, keywords.get("attribute"));
    return value.type === "UndefinedValue" && isGiven(keywords.get("default"))
      ? (keywords.get("default") as Value)
      : value;
  }
  return generator(isTrue(items) ? iterate(items).map(convert) : []);
}

const readIndent = (width: Value) => (width.type === "StringValue" ? width.value : " ".repeat(expectInteger(width)));

function indent(text: Value, width = int(4), first?: Value, blank?: Value): Value {
  const margin = readIndent(width);
  const isIndented = (line: string, at: number) => (at === 0 ? isTrue(first) : line !== "" || isTrue(blank));
  const lines = `${expectString(text)}\n`.split(LINE_BREAK).slice(0, -1);
  return str(lines.map((line, at) => (isIndented(line, at) ? margin + line : line)).join("\n"));
}

function dumpJson(value: Value, ensureAscii?: Value, width?: Value, marks?: Value, sortKeys?: Value): Value {
  const indent = isGiven(width) ? readIndent(width) : undefined;
  const defaults = [indent === undefined ? ", " : ",", ": "];
  const separators = (isGiven(marks) ? iterate(marks).map(expectString) : defaults) as JsonOptions["separators"];
  return str(toJson(value, { ensureAscii: isTrue(ensureAscii), indent, separators, sortKeys: isTrue(sortKeys) }));
}

function parseNumber(value: Value): number | undefined {
  if (value.type === "UndefinedValue") throw new Error("an undefined value is not a number");
  if (isNumber(value)) return Number(value.value);
  return value.type === "StringValue" && DECIMAL.test(value.value.trim()) ? Number(value.value) : undefined;
}

function measure(value: Value): Value {
  if (value.type === "Generator") throw new Error("a generator has no length");
  if (value.type !== "StringValue") return int(iterate(value).length);
  return int(value.value.replace(/[\u{10000}-\u{10ffff}]/gu, " ").length);
}

function expectDict(value: Value): Dict {
  if (value.type !== "ObjectValue") throw new Error(`expected a dict, not ${typeName(value)}`);
  return value.value;
}

/** A filter that turns its input into a string first, and keeps the mark of `safe`. */
function onText(parameters: string[], change: (text: string, argument?: Value) => string): Builtin<Value> {
  return [parameters, (value, argument) => (isMarkup(value) ? markup : str)(change(toText(value), argument))];
}

const DEFAULT: Builtin<Value> = [
  ["default_value", "boolean"],
  (value, fallback = str(""), ifFalse) =>
    value.type === "UndefinedValue" || (isTrue(ifFalse) && !isTrue(value)) ? fallback : value,
];
const ESCAPE: Builtin<Value> = [[], (value) => markup(escapeHtml(value))];

const FILTERS: Record<string, Builtin<Value>> = {
  default: DEFAULT,
  d: DEFAULT,
  escape: ESCAPE,
  e: ESCAPE,
  safe: [[], (value) => markup(toText(value))],
  string: onText([], (text) => text),
  trim: onText(["chars"], (text, characters) => strip(text, characters, "both")),
  upper: onText([], (text) => text.toUpperCase()),
  lower: onText([], (text) => text.toLowerCase()),
  capitalize: onText([], capitalize),
  title: [[], (value) => str(toText(value).replace(/[^-\s({[<]+/g, capitalize))],
  replace: [
    ["old", "new", "count"],
    (value, from = UNDEFINED, to = UNDEFINED, count) =>
      STRING_METHODS.replace[1](toText(value), str(toText(from)), str(toText(to)), count),
  ],
  format: [["*"], (format, ...args) => str(interpolate(toText(format), args))],
  indent: [["width", "first", "blank"], indent],
  tojson: [["ensure_ascii", "indent", "separators", "sort_keys"], dumpJson],
  int: [
    ["default"],
    (value, fallback = int(0)) =>
      parseNumber(value) === undefined ? fallback : int(Math.trunc(parseNumber(value) as number)),
  ],
  float: [
    ["default"],
    (value, fallback = float(0)) => (parseNumber(value) === undefined ? fallback : float(parseNumber(value) as number)),
  ],
  abs: [
    [],
    (value) => (value.type === "FloatValue" ? float(Math.abs(value.value)) : int(Math.abs(expectInteger(value)))),
  ],
  length: [[], measure],
  count: [[], measure],
  list: [[], (items) => list(iterate(items))],
  first: [[], (items) => (items.type === "Generator" ? items.value.shift() : iterate(items)[0]) ?? UNDEFINED],
  last: [[], (items) => iterate(items).at(-1) ?? UNDEFINED],
  min: [[], (items) => sort(iterate(items))[0] ?? UNDEFINED],
  max: [[], (items) => sort(iterate(items), bool(true))[0] ?? UNDEFINED],
  reverse: [
    [],
    (items) => {
      if (items.type === "StringValue") return str([...items.value].reverse().join(""));
      return (items.type === "Generator" ? list : generator)(iterate(items).toReversed());
    },
  ],
  join: [
    ["d", "attribute"],
    (items, separator = str(""), path) =>
      str(
        iterate(items)
          .map((item) => toText(readPath(item, path)))
          .join(toText(separator)),
      ),
  ],
  sort: [["reverse", "case_sensitive", "attribute"], (items, ...args) => list(sort(iterate(items), ...args))],
  dictsort: [
    ["case_sensitive", "by", "reverse"],
    (entries, caseSensitive, by, reverse) =>
      list(sort(listItems(expectDict(entries)), reverse, caseSensitive, int(by?.value === "value" ? 1 : 0))),
  ],
  items: [[], (entries) => generator(entries.type === "UndefinedValue" ? [] : listItems(expectDict(entries)))],
  unique: [["case_sensitive", "attribute"], unique],
  map: [["*"], map],
  select: selectWhere(true, false),
  reject: selectWhere(false, false),
  selectattr: selectWhere(true, true),
  rejectattr: selectWhere(false, true),
};

export function applyFilter(name: string, value: Value, args: Value[]): Value {
  if (!Object.hasOwn(FILTERS, name)) throw unsupported(`the filter ${name}`);
  return callBuiltin(name, FILTERS[name] as Builtin<Value>, value, args);
}

function range(_: undefined, ...args: (Value | undefined)[]): Value {
  const bounds = (args as Value[]).map(expectInteger);
  const [start = 0, stop = 0, step = 1] = bounds.length === 1 ? [0, ...bounds] : bounds;
  const length = Math.ceil((stop - start) / step);
  if (step === 0 || length > MAX_RANGE) throw new Error(`a range may have at most ${MAX_RANGE} items`);
  return wrap(Array.from({ length }, (_, at) => start + at * step));
}

function createDict(_: undefined, ...args: (Value | undefined)[]): Value {
  const [[source = list([])], keywords] = splitArguments(args as Value[]);
  const pairs = source.type === "ObjectValue" ? listItems(source.value) : iterate(source);
  return dict(new Map([...expectDict(buildDict(pairs.map((pair) => iterate(pair) as [Value, Value]))), ...keywords]));
}

function raise(_: undefined, message = NONE): never {
  throw new Error(toText(message));
}

export const GLOBAL_FUNCTIONS: Record<string, Builtin<undefined>> = {
  range: [["*"], range],
  dict: [["*"], createDict],
  raise_exception: [["message"], raise],
  strftime_now: [["format"], (_, format) => str(formatDate(new Date(), expectString(format)))],
};
