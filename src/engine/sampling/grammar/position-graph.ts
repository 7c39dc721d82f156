import type { CharSet } from "./char-set.ts";
import { type NormalizedRules, readCharClass, readStringBytes } from "./ebnf.ts";

const NOWHERE = -1;

/**
 * Which of a grammar's byte positions can follow which. It ignores nesting, so it has a path for every text of the
 * grammar, and some more. A node without bytes is only a junction.
 */
export class PositionGraph {
  readonly chars: (CharSet | undefined)[] = [];
  readonly #edges: number[][] = [];
  /** Each rule has an entry node, and an exit node right after it. */
  readonly #entries = new Map<string, number>();
  readonly #classes = new Map<string, CharSet>();

  constructor(rules: NormalizedRules) {
    for (const [name, body] of rules) {
      if (body[0] === "TagDispatch") this.#addFreeText(this.#entry(name), body);
      else this.#addChoices(this.#entry(name), body);
    }
  }

  /** The positions that can come right after any of these. */
  findNext(positions: readonly number[]): number[] {
    const seen = new Set(positions.flatMap((position) => this.#edges[position] as number[]));
    for (const node of seen) if (!this.chars[node]) for (const next of this.#edges[node] as number[]) seen.add(next);
    return [...seen].filter((node) => this.chars[node]).sort((a, b) => a - b);
  }

  #addChoices(entry: number, body: string[]): void {
    let last = entry;
    let itemStart = entry;
    for (const token of body) {
      if (token === "|" || token === ")") {
        this.#link(last, entry + 1);
        last = token === "|" ? entry : NOWHERE;
      } else if (token === "*" || token === "{") {
        this.#link(last, itemStart);
        this.#link(itemStart, last);
      } else if (/^["[A-Za-z_]/.test(token)) {
        itemStart = this.#append(last);
        last = this.#append(this.#appendSymbol(itemStart, token));
      }
    }
  }

  /** Free text goes on after a marker too, so tokens differ in whether they complete one. */
  #addFreeText(entry: number, body: string[]): void {
    this.#link(this.#append(entry, [[0, 0xff]]), entry);
    this.#link(entry, entry + 1);
    let last = entry;
    for (const [at, token] of body.entries()) {
      const isRule = body[at - 2]?.startsWith('"') && body[at + 1] === ")" && /^\w/.test(token);
      if (!isRule && !token.startsWith('"')) continue;
      last = this.#appendSymbol(isRule ? last : entry, token);
      this.#link(last, entry);
    }
  }

  #appendSymbol(from: number, token: string): number {
    if (token.startsWith('"'))
      return readStringBytes(token).reduce((last, byte) => this.#append(last, [[byte, byte]]), from);
    if (token.startsWith("[")) {
      if (!this.#classes.has(token)) this.#classes.set(token, readCharClass(token));
      return this.#append(from, this.#classes.get(token));
    }
    const entry = this.#entry(token);
    this.#link(from, entry);
    return entry + 1;
  }

  #entry(rule: string): number {
    if (!this.#entries.has(rule)) {
      this.#entries.set(rule, this.#addNode());
      this.#addNode();
    }
    return this.#entries.get(rule) as number;
  }

  #append(from: number, chars?: CharSet): number {
    const node = this.#addNode(chars);
    this.#link(from, node);
    return node;
  }

  #addNode(chars?: CharSet): number {
    this.#edges.push([]);
    return this.chars.push(chars) - 1;
  }

  #link(from: number, to: number): void {
    this.#edges[from]?.push(to);
  }
}
