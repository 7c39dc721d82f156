// JSON as models write it. `JSON.parse` knows no dialects, and would round a 64-bit id in a call's arguments.

export class JsonNumber {
  readonly digits: string;

  constructor(digits: string) {
    this.digits = digits;
  }
}

export type Json = null | boolean | string | JsonNumber | Json[] | Map<string, Json>;

export interface Dialect {
  unquotedKeys?: boolean;
  /** Pairs of markers around a string that has no escapes. */
  stringDelimiters?: readonly (readonly [string, string])[];
  /** Also takes single quotes, `True`, `False` and `None`. */
  python?: boolean;
}

const MAX_DEPTH = 100;
const NUMBER = /-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;
const DOUBLE_QUOTED = /"[^"\\]*(?:\\.[^"\\]*)*"/y;
const SINGLE_QUOTED = /'[^'\\]*(?:\\.[^'\\]*)*'/y;
const BARE_KEY = /[^\s:=,(){}[\]"'<]+/y;
const CONSTANTS: Record<string, Json> = { true: true, false: false, null: null, True: true, False: false, None: null };

/** Each method throws a `SyntaxError` if the text does not go on as it expects. */
class JsonReader {
  readonly #text: string;
  readonly #dialect: Dialect;
  #at = 0;

  constructor(text: string, dialect: Dialect) {
    this.#text = text;
    this.#dialect = dialect;
  }

  readAll<Value>(read: () => Value): Value {
    const value = read();
    this.#take(/$/y) ?? this.#fail();
    return value;
  }

  readValue(depth = 0): Json {
    if (depth > MAX_DEPTH) this.#fail();
    const text = this.#readString();
    if (text !== undefined) return text;
    if (this.#skip("[")) return this.#readItems("]", () => this.readValue(depth + 1));
    if (this.#skip("{")) {
      const readKey = () => this.#readString() ?? (this.#dialect.unquotedKeys ? this.#take(BARE_KEY) : undefined);
      return new Map(this.#readItems("}", () => this.#readPair(readKey(), ":", depth + 1)));
    }
    const digits = this.#take(NUMBER);
    if (digits !== undefined) return new JsonNumber(digits);
    const constant = this.#take(this.#dialect.python ? /[Tt]rue|[Ff]alse|null|None/y : /true|false|null/y);
    return CONSTANTS[constant ?? this.#fail()] as Json;
  }

  /** Reads `[f(a=1), g()]`. */
  readPythonCalls(): Json[] {
    this.#skip("[") || this.#fail();
    return this.#readItems("]", () => {
      const name = this.#take(BARE_KEY) ?? this.#fail();
      this.#skip("(") || this.#fail();
      const pairs = this.#readItems(")", () => this.#readPair(this.#take(BARE_KEY), "=", 0));
      return new Map<string, Json>().set("name", name).set("arguments", new Map(pairs));
    });
  }

  #readPair(key: string | undefined, separator: string, depth: number): [string, Json] {
    return key !== undefined && this.#skip(separator) ? [key, this.readValue(depth)] : this.#fail();
  }

  #readItems<Item>(close: string, readItem: () => Item): Item[] {
    const items: Item[] = [];
    while (!this.#skip(close)) {
      if (items.length > 0 && !this.#skip(",")) this.#fail();
      items.push(readItem());
    }
    return items;
  }

  #readString(): string | undefined {
    const { stringDelimiters = [], python } = this.#dialect;
    for (const [open, close] of stringDelimiters) {
      if (!this.#skip(open)) continue;
      const [start, end] = [this.#at, this.#text.indexOf(close, this.#at)];
      if (end < 0) this.#fail();
      this.#at = end + close.length;
      return this.#text.slice(start, end);
    }
    const quoted = this.#take(DOUBLE_QUOTED) ?? (python ? this.#take(SINGLE_QUOTED) : undefined);
    if (quoted === undefined) return undefined;
    if (!python) return JSON.parse(quoted);
    const requoted = quoted.slice(1, -1).replace(/\\.|"/g, (part) => ({ "\\'": "'", '"': '\\"' })[part] ?? part);
    return JSON.parse(`"${requoted}"`);
  }

  #skipSpace(): void {
    while (/[ \t\r\n]/.test(this.#text.charAt(this.#at))) this.#at++;
  }

  #skip(expected: string): boolean {
    this.#skipSpace();
    const found = this.#text.startsWith(expected, this.#at);
    if (found) this.#at += expected.length;
    return found;
  }

  #take(token: RegExp): string | undefined {
    this.#skipSpace();
    token.lastIndex = this.#at;
    const found = token.exec(this.#text)?.[0];
    this.#at += found?.length ?? 0;
    return found;
  }

  #fail(): never {
    throw new SyntaxError(`Unexpected text at position ${this.#at}`);
  }
}

function tryRead(text: string, dialect: Dialect, read: (reader: JsonReader) => Json): Json | undefined {
  const reader = new JsonReader(text, dialect);
  try {
    return reader.readAll(() => read(reader));
  } catch (error) {
    if (error instanceof SyntaxError) return undefined;
    throw error;
  }
}

/** Gives undefined for a malformed text, as `readPythonCalls` does. */
export const readJson = (text: string, dialect: Dialect = {}) => tryRead(text, dialect, (reader) => reader.readValue());

export const readPythonCalls = (text: string) => tryRead(text, { python: true }, (reader) => reader.readPythonCalls());

export function writeJson(value: Json): string {
  if (value instanceof JsonNumber) return value.digits;
  if (Array.isArray(value)) return `[${value.map(writeJson).join(",")}]`;
  if (!(value instanceof Map)) return JSON.stringify(value);
  return `{${[...value].map(([key, item]) => `${JSON.stringify(key)}:${writeJson(item)}`).join(",")}}`;
}

/** Follows JSON one character at a time, to tell whether a marker is inside a string, and where the value ends. */
export class JsonTracker {
  readonly #delimiters: NonNullable<Dialect["stringDelimiters"]>;
  readonly #tailLength: number;
  /** The last few characters since a string began or ended. */
  #tail = "";
  #closer: string | undefined;
  #escaped = false;
  #depth = 0;
  /** True once the outermost object or array has closed. */
  complete = false;

  constructor({ stringDelimiters = [] }: Dialect) {
    this.#delimiters = stringDelimiters;
    this.#tailLength = Math.max(1, ...stringDelimiters.flat().map(({ length }) => length));
  }

  get inString(): boolean {
    return this.#closer !== undefined;
  }

  push(char: string): void {
    this.#tail = (this.#tail + char).slice(-this.#tailLength);
    const closer = this.#findCloser(char);
    if (closer !== this.#closer) this.#tail = "";
    else if (!this.inString && "{[".includes(char)) this.#depth++;
    else if (!this.inString && "}]".includes(char) && --this.#depth === 0) this.complete = true;
    this.#closer = closer;
  }

  /** What would end the string that is open after `char`. */
  #findCloser(char: string): string | undefined {
    const tail = this.#tail;
    if (this.#closer === '"') {
      // A line break is not allowed in a string. Ending it there keeps a missing quote from hiding later markers.
      const ends = char === "\n" || (char === '"' && !this.#escaped);
      this.#escaped = char === "\\" && !this.#escaped;
      return ends ? undefined : '"';
    }
    if (this.#closer !== undefined) return tail.endsWith(this.#closer) ? undefined : this.#closer;
    const opened = this.#delimiters.find(([open]) => tail.endsWith(open));
    if (opened || char !== '"') return opened?.[1];
    // Gemma's delimiter has a quote in its middle.
    return this.#delimiters.some(([open]) => tail.endsWith(open.slice(0, open.indexOf('"') + 1) || open))
      ? undefined
      : '"';
  }
}
