// Reads YAML into a tree whose nodes know their lines. Aliases and merge keys are resolved here.
import { isAlias, isMap, isScalar, isSeq, LineCounter, type ParsedNode, parseDocument } from "yaml";
import { InputError } from "../../errors.ts";
import { counted, grouped } from "../words.ts";

/** `size` is about the length that the node would have with its aliases written out. */
interface Placed {
  line: number;
  size: number;
}
/** `text` is as written, so that 1.10 stays 1.10 in a command. */
export type Scalar = Placed & { kind: "scalar"; text: string; value: unknown };
export type List = Placed & { kind: "list"; items: Node[] };
export type Mapping = Placed & { kind: "mapping"; pairs: Map<string, Pair> };
export type Node = Scalar | List | Mapping;

export interface Pair {
  key: string;
  line: number;
  value: Node;
}

/** In characters, for the file and for what its aliases expand to. */
export const MAX_FILE_SIZE = 1_000_000;
/** A file with more is no experiment file, and each suggestion takes time. */
const MOST_MISTAKES = 100;

/** By what the line has. The parser's own words seldom name these causes. */
const SYNTAX_ADVICE: [RegExp, string][] = [
  [/\u00a0/, " Replace its no-break space with a plain one."],
  [/^ *\t/, " Indent with spaces."],
  [/[^"'$]\$?\{\w+\}/, " Put quotes around a value that has {braces}."],
];

/** Collects a file's mistakes, so that one attempt shows them all. */
export class Mistakes {
  readonly #path: string;
  /** An entry is read once for each combination of its matrix, and would repeat its mistakes. */
  readonly #lines = new Map<string, number>();
  /** Repeats included. */
  count = 0;

  constructor(path: string) {
    this.#path = path;
  }

  add({ line }: { line: number }, message: string): undefined {
    this.count++;
    this.#lines.set(`${this.#path}:${line}: ${message}`, line);
    if (this.#lines.size >= MOST_MISTAKES) throw this.#error();
  }

  /** For a mistake after which nothing more can be read. */
  stop(place: { line: number }, message: string): never {
    this.add(place, message);
    throw this.#error();
  }

  throwIfAny(): void {
    if (this.count > 0) throw this.#error();
  }

  #error(): InputError {
    const all = [...this.#lines].sort(([, a], [, b]) => a - b).map(([text]) => text);
    const count = `${all.length >= MOST_MISTAKES ? "at least " : ""}${counted(all.length, "mistake")}`;
    return new InputError([...(all.length > 1 ? [`${this.#path} has ${count}:`] : []), ...all].join("\n"));
  }
}

export function readDocument(text: string, mistakes: Mistakes): Node {
  const lineCounter = new LineCounter();
  // Pretty errors would quote the file, which may hold a key. The library's check of keys takes quadratic time.
  const document = parseDocument(text, { lineCounter, prettyErrors: false, uniqueKeys: false });
  const lineAt = (offset: number) => lineCounter.linePos(offset).line;
  const faults = [...document.errors, ...document.warnings];
  // A syntax error sets off others on its line.
  for (const [line, { message, code }] of new Map(faults.map((f) => [lineAt(f.pos[0]), f] as const).reverse())) {
    const source = text.slice(lineCounter.lineStarts[line - 1], lineCounter.lineStarts[line]);
    const advice = SYNTAX_ADVICE.find(([pattern]) => pattern.test(source))?.[1] ?? "";
    const cause = code === "MULTIPLE_DOCS" ? "a file holds one experiment, and --- begins another" : message;
    mistakes.add({ line }, `This is not valid YAML: ${cause.replace(/: ".*/s, "")}.${advice}`);
  }
  mistakes.throwIfAny();

  const anchors = new Map<string, Node>();
  const sizeOf = (nodes: Node[]) => nodes.reduce((sum, { size }) => sum + size, 1);

  function readPairs(items: { key: ParsedNode; value: ParsedNode | null }[], outerLine: number): Map<string, Pair> {
    const pairs = new Map<string, Pair>();
    const merged: Pair[] = [];
    for (const item of items) {
      const key = read(item.key, outerLine);
      const value = read(item.value, key.line);
      if (key.kind !== "scalar")
        mistakes.add(key, "A key must be a name. Put quotes around a value that has {braces}.");
      else if (key.text === "<<") {
        for (const source of value.kind === "list" ? value.items : [value]) {
          if (source.kind !== "mapping") mistakes.add(key, "<< takes the alias of a mapping, as in <<: *common.");
          else for (const pair of source.pairs.values()) merged.push(pair);
        }
      } else if (pairs.has(key.text)) mistakes.add(key, `${key.text} is given twice. Keep one.`);
      else pairs.set(key.text, { key: key.text, line: key.line, value });
    }
    for (const pair of merged) if (!pairs.has(pair.key)) pairs.set(pair.key, pair);
    return pairs;
  }

  function convert(node: ParsedNode | null, line: number): Node {
    if (isAlias(node)) {
      return (
        anchors.get(node.source) ??
        mistakes.stop({ line }, "An alias has no anchor that ends before it. If the value begins with *, quote it.")
      );
    }
    if (isSeq(node)) {
      const items = node.items.map((item) => read(item, line));
      return { kind: "list", line, items, size: sizeOf(items) };
    }
    if (isMap(node)) {
      const pairs = readPairs(node.items, line);
      const size = [...pairs.values()].reduce((sum, { key, value }) => sum + key.length + value.size, 1);
      return { kind: "mapping", line, pairs, size };
    }
    const { source = "", value = null } = isScalar(node) ? node : {};
    return { kind: "scalar", line, text: source, value, size: source.length + 1 };
  }

  let aliasedSize = 0;
  function read(node: ParsedNode | null, outerLine: number): Node {
    const line = node?.range ? lineAt(node.range[0]) : outerLine;
    const result = convert(node, line);
    if (isAlias(node)) aliasedSize += result.size;
    if (aliasedSize > MAX_FILE_SIZE)
      mistakes.stop({ line }, `The aliases expand to more than ${grouped(MAX_FILE_SIZE)} characters. Use fewer.`);
    if (node?.anchor) anchors.set(node.anchor, result);
    return result;
  }

  return read(document.contents, 1);
}
