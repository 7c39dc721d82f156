// The library's runtime values, and what Python does with them: printing, comparing and iterating.
import { Environment } from "@huggingface/jinja";

export type Dict = Map<string | number, Value>;

export type Value = { __bool__(): { value: boolean } } & (
  | { type: "StringValue"; value: string /** Marked by `safe`. */; isMarkup?: boolean }
  | { type: "IntegerValue" | "FloatValue"; value: number }
  | { type: "BooleanValue"; value: boolean }
  | { type: "ArrayValue" | "TupleValue" | "DictView" | "Generator"; value: Value[] }
  | { type: "ObjectValue" | "KeywordArgumentsValue" | "NamespaceValue"; value: Dict }
  | { type: "FunctionValue"; value: (args: Value[]) => Value }
  | { type: "NullValue" | "UndefinedValue"; value: undefined }
);

/** Converts JSON data to the library's values. */
export const wrap = (data: unknown) => new Environment().set("data", data) as Value;

/** The library does not export its value classes, so each is taken from a sample. */
function findFactory<T>(sample: unknown, type?: Value["type"]): (value: T) => Value {
  const Class = wrap(sample).constructor as new (value: T) => Value;
  return type ? (value) => Object.assign(new Class(value), { type }) : (value) => new Class(value);
}

export const str = findFactory<string>("");
export const int = findFactory<number>(0);
export const float = findFactory<number>(0.5);
export const bool = findFactory<boolean>(true);
export const list = findFactory<Value[]>([]);
export const tuple = findFactory<Value[]>([], "TupleValue");
export const dictView = findFactory<Value[]>([], "DictView");
export const dict = findFactory<Dict>({});
export const markup = (text: string) => Object.assign(str(text), { isMarkup: true });
/** Jinja's `map` and `select` return generators, which are always true, have no length, and can be read once. */
export const generator = (items: Value[]) =>
  Object.assign(list(items), { type: "Generator", __bool__: () => bool(true) }) as Value;
export const NONE = wrap(null);
export const UNDEFINED = wrap(undefined);

const createFunction = findFactory<(args: Value[]) => Value>(() => {});

/** The names of a builtin's parameters, and its body. Arguments that were not given are undefined. */
export type Builtin<Self> = [parameters: string[], body: (self: Self, ...args: (Value | undefined)[]) => Value];

/** The library passes keyword arguments as a last positional one. */
export function splitArguments(args: Value[]): [positional: Value[], keywords: Dict] {
  const last = args.at(-1);
  return last?.type === "KeywordArgumentsValue" ? [args.slice(0, -1), last.value] : [args, new Map()];
}

/** An argument that the builtin does not know is an error, since ignoring it would change the prompt. */
export function callBuiltin<Self>(name: string, [parameters, body]: Builtin<Self>, self: Self, args: Value[]): Value {
  if (parameters[0] === "*") return body(self, ...args);
  const [positional, keywords] = splitArguments(args);
  const unknown = [...keywords.keys()].find((key) => !parameters.includes(key as string));
  if (unknown !== undefined) throw unsupported(`${name} with the argument ${unknown}`);
  if (positional.length > parameters.length) throw unsupported(`${name} with ${positional.length} arguments`);
  return body(self, ...parameters.map((parameter, at) => positional[at] ?? keywords.get(parameter)));
}

export const bindBuiltin = <Self>(name: string, builtin: Builtin<Self>, self: Self) =>
  createFunction((args) => callBuiltin(name, builtin, self, args));

export const unsupported = (what: string) => new Error(`${what} is not supported`);

const TYPE_NAMES: Partial<Record<Value["type"], string>> = {
  ArrayValue: "list",
  ObjectValue: "dict",
  NullValue: "none",
};

export const typeName = ({ type }: Value) => TYPE_NAMES[type] ?? type.replace("Value", "").toLowerCase();
export const isTrue = (value: Value | undefined) => value?.__bool__().value ?? false;
export const isGiven = (value: Value | undefined): value is Value => value !== undefined && value.type !== "NullValue";
export const isNumber = ({ value }: Value) => typeof value === "number" || typeof value === "boolean";

export function expectString(value: Value = UNDEFINED): string {
  if (value.type !== "StringValue") throw new Error(`expected a string, not ${typeName(value)}`);
  return value.value;
}

export function expectInteger(value: Value): number {
  if (value.type !== "IntegerValue") throw new Error(`expected an integer, not ${typeName(value)}`);
  return value.value;
}

/** The entry for `key`, which may be of any type. */
export function findEntry(entries: Dict, key: Value): Value | undefined {
  if (typeof key.value === "object" && key.value && key.type !== "TupleValue") {
    throw new Error(`a ${typeName(key)} cannot be a key`);
  }
  return entries.get(key.value as string);
}

export function buildDict(pairs: Iterable<[Value, Value]>): Value {
  const entries: Dict = new Map();
  for (const [key, value] of pairs) entries.set(key.type === "IntegerValue" ? key.value : expectString(key), value);
  return dict(entries);
}

const wrapKey = (key: string | number) => (typeof key === "string" ? str(key) : int(key));
export const listItems = (entries: Dict) => [...entries].map(([key, value]) => tuple([wrapKey(key), value]));

export function iterate(value: Value): Value[] {
  if (value.type === "Generator") return value.value.splice(0);
  if (Array.isArray(value.value)) return value.value;
  if (value.type === "StringValue") return Array.from(value.value, (character) => str(character));
  if (value.type === "ObjectValue") return [...value.value.keys()].map(wrapKey);
  if (value.type === "UndefinedValue") return [];
  throw new Error(`${typeName(value)} is not iterable`);
}

export function equals(a: Value, b: Value): boolean {
  if (isNumber(a) && isNumber(b)) return Number(a.value) === Number(b.value);
  if (a.type !== b.type) return false;
  if (a.type === "ArrayValue" || a.type === "TupleValue") {
    const others = b.value as Value[];
    return a.value.length === others.length && a.value.every((item, at) => equals(item, others[at] as Value));
  }
  if (a.type !== "ObjectValue") return a.value === b.value;
  const others = b.value as Dict;
  return (
    a.value.size === others.size && [...a.value].every(([key, item]) => equals(item, others.get(key) ?? UNDEFINED))
  );
}

/** Strings are ordered by code point, which is also the order of their UTF-8. */
export function compare(a: Value, b: Value): number {
  if (isNumber(a) && isNumber(b)) return Number(a.value) - Number(b.value);
  if (a.type !== "StringValue" || b.type !== "StringValue")
    throw unsupported(`ordering ${typeName(a)} and ${typeName(b)}`);
  return Buffer.compare(Buffer.from(a.value), Buffer.from(b.value));
}

export function contains(container: Value, item: Value): boolean {
  if (container.type === "StringValue") return container.value.includes(expectString(item));
  if (container.type === "ObjectValue") return findEntry(container.value, item) !== undefined;
  return iterate(container).some((each) => equals(each, item));
}
