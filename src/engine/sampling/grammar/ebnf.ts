// Writes and reads EBNF in GBNF's syntax, which XGrammar takes.
import { InputError } from "../../../errors.ts";
import {
  type CharSet,
  complement,
  MAX_CODE_POINT,
  SURROGATES,
  splitByUtf8,
  subtract,
  toCodePoints,
  union,
} from "./char-set.ts";

const MAX_RULES = 20_000;
/** Larger upper bounds are lowered to this, and larger lower bounds are refused. */
const MAX_REPEATS = 65_536;
/** XGrammar computes a mask for each position in a grammar, so long repetitions reuse a block of this many items. */
const BLOCK = 16;
/** XGrammar's parser is recursive, and its stack is small. */
const MAX_NESTING = 32;

/** XGrammar copies a rule into its users unless it refers to another, which a class of more ranges than this then does. */
const MAX_INLINED = 12;

export const EMPTY = '""';

function escapeCodePoint(codePoint: number): string {
  const char = String.fromCodePoint(codePoint);
  return /\w/.test(char) ? char : `\\U${codePoint.toString(16).padStart(8, "0")}`;
}

/** A lone byte outside ASCII is written twice, or XGrammar would take the class for a character. */
export function byteClass(set: CharSet): string {
  const ranges = set.map((range) => range.map(escapeCodePoint).join("-")).join("");
  return `[${set.length === 1 && set[0]?.[0] === set[0]?.[1] && !isAscii(set) ? ranges + ranges : ranges}]`;
}

const isAscii = (set: CharSet) => set.every(([, last]) => last < 0x80);

export function charClass(set: CharSet): string {
  const ranges = subtract(set, SURROGATES);
  if (ranges.length === 0) throw new InputError("a character class matches nothing");
  return `[${ranges.map((range) => range.map(escapeCodePoint).join("-")).join("")}]`;
}

/** XGrammar 0.1.27 matches a class against one byte. So a class that goes beyond ASCII becomes a rule for its UTF-8. */
function spellClassesAsBytes(ebnf: string): string {
  const symbols = new Map<string, string>();
  const rules: string[] = [];
  const define = (alternatives: string[]) =>
    `utf8_${rules.push(`utf8_${rules.length + 1} ::= ${alternatives.join(" | ")}\n`)}`;
  const spell = (token: string) => {
    const set = readCharClass(token);
    if (isAscii(set)) return token;
    const ascii = subtract(set, [[0x80, MAX_CODE_POINT]]);
    const longer = subtract(set, ascii)
      .flatMap(splitByUtf8)
      .map((range) => {
        const [first, last] = range.map((codePoint) => [...Buffer.from(String.fromCodePoint(codePoint))]) as [
          number[],
          number[],
        ];
        return first.map((byte, at) => byteClass([[byte, last[at] as number]])).join(" ");
      });
    return define([
      ...(ascii.length > 0 ? [byteClass(ascii)] : []),
      ...(longer.length > MAX_INLINED ? [define(longer)] : longer),
    ]);
  };
  const spelled = ebnf.replaceAll(EBNF_TOKEN, (token) => {
    if (!/^\[./su.test(token)) return token;
    if (!symbols.has(token)) symbols.set(token, spell(token));
    return symbols.get(token) as string;
  });
  return spelled + rules.join("");
}

export function literal(text: string): string {
  if (!text.isWellFormed()) throw new InputError("half of a surrogate pair cannot be generated");
  // XGrammar's strings end at a NUL.
  const parts = text.split("\0").map((part) => `"${toCodePoints(part).map(escapeCodePoint).join("")}"`);
  return parts.join(` ${charClass([[0, 0]])} `);
}

/** A string, a character class, a comment, a name, or any other character. */
const EBNF_TOKEN = /"(?:\\.|[^"\\\n])*"|\[(?:\\.|[^\]\\\n])*\]|#.*|[A-Za-z_][\w.-]*|::=|\(=|\S/gu;

const CHAR = String.raw`\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|[^]`;
const STRING_ITEM = new RegExp(CHAR, "gu");
const CLASS_ITEM = new RegExp(`(${CHAR})(?:-(${CHAR}))?`, "gu");
const ESCAPES: Record<string, number> = { 0: 0, a: 7, b: 8, t: 9, n: 10, v: 11, f: 12, r: 13, e: 27 };

function readChar(char: string): number {
  if (!char.startsWith("\\")) return char.codePointAt(0) as number;
  if (char.length > 3) return Number.parseInt(char.slice(2), 16);
  const codePoint = ESCAPES[char.slice(1)];
  if (codePoint === undefined && /\w/.test(char)) throw new InputError(`EBNF has no escape ${char}`);
  return codePoint ?? (char.codePointAt(1) as number);
}

export function readString(token: string): number[] {
  return (token.slice(1, -1).match(STRING_ITEM) ?? []).map(readChar);
}

/** The UTF-8 of a string token's text. */
export function readStringBytes(token: string): number[] {
  return readString(token).flatMap((codePoint) => [...Buffer.from(String.fromCodePoint(codePoint))]);
}

export function readCharClass(token: string): CharSet {
  const negated = token.startsWith("[^");
  const items = [...token.slice(negated ? 2 : 1, -1).matchAll(CLASS_ITEM)];
  const ranges = items.map(([item, first = "", last = first]): [number, number] => {
    if (readChar(first) > readChar(last)) throw new InputError(`the range ${item} is out of order`);
    return [readChar(first), readChar(last)];
  });
  return negated ? complement(union(ranges)) : union(ranges);
}

/** The tokens of each rule, as XGrammar prints a grammar: a `TagDispatch`, or a choice of flat sequences in parentheses. */
export type NormalizedRules = ReadonlyMap<string, string[]>;

export function readNormalizedRules(normalized: string): NormalizedRules {
  const rules = normalized.trim().split(/\n(?=\S+ ::= )/);
  return new Map(
    rules.map((rule) => {
      const [name = "", , ...body] = rule.match(EBNF_TOKEN) ?? [];
      const lookahead = body.indexOf("(=");
      return [name, lookahead < 0 ? body : body.slice(0, lookahead)];
    }),
  );
}

/** Whether any finite text matches the root rule. With none, every output would run to its token limit. */
export function hasMatch(rules: NormalizedRules): boolean {
  const finite = new Set<string>();
  const waiting = new Map<string, { rule: string; needs: Set<string> }[]>();
  for (const [rule, body] of rules) {
    const sequences: string[][] = [[]];
    for (const token of body[0] === "TagDispatch" ? [] : body) {
      if (token === "|") sequences.push([]);
      else if (rules.has(token)) sequences.at(-1)?.push(token);
    }
    for (const needs of sequences.map((names) => new Set(names))) {
      if (needs.size === 0) finite.add(rule);
      for (const name of needs) if (!waiting.get(name)?.push({ rule, needs })) waiting.set(name, [{ rule, needs }]);
    }
  }
  for (const name of finite) {
    for (const { rule, needs } of waiting.get(name) ?? []) if (needs.delete(name) && needs.size === 0) finite.add(rule);
  }
  return finite.has("root");
}

/** Marks the rule names of an included grammar. */
export const INCLUDED_PREFIX = /\bincluded\d+_/g;

/** Collects rules, and shares those with equal bodies. Methods take and give sequences of symbols. */
export class Rules {
  readonly #lines: string[] = [];
  readonly #namesByBody = new Map<string, string>();
  #count = 0;

  /** Names a rule before its body is known, for recursion. */
  declare(): string {
    if (++this.#count > MAX_RULES) throw new InputError(`it needs over ${MAX_RULES} grammar rules. Simplify it`);
    return `r${this.#count}`;
  }

  define(name: string, alternatives: readonly string[]): string {
    this.#lines.push(`${name} ::= ${alternatives.map((sequence) => sequence.trim() || EMPTY).join(" | ")}`);
    return name;
  }

  add(...alternatives: string[]): string {
    return this.share(alternatives.join("|"), () => this.define(this.declare(), alternatives));
  }

  /** Calls `write` once for each `key`. */
  share(key: string, write: () => string): string {
    const name = this.#namesByBody.get(key) ?? write();
    this.#namesByBody.set(key, name);
    return name;
  }

  /** From `min` to `max` of `items` in any mix, and then `next`. The items are inlined, which makes masks faster. */
  repeat(items: readonly string[], min: number, max: number, next = ""): string {
    if (min > MAX_REPEATS) throw new InputError(`a minimum of ${min} is over the limit of ${MAX_REPEATS}`);
    const before = (rest: string) => items.map((item) => `${item} ${rest}`);
    const fold = (count: number, last: string, wrap: (rest: string) => string[]) => {
      let rest = last;
      for (let done = 0; done < count; done++) rest = this.add(...wrap(rest));
      return rest;
    };
    const upTo = (count: number) => fold(count, next, (rest) => [next, ...before(rest)]);
    const blockBefore = (rest: string) => `${fold(BLOCK, "", before)} ${rest}`;

    const extra = Math.min(max, MAX_REPEATS) - min;
    const optional =
      max === Number.POSITIVE_INFINITY
        ? this.#loop(before, next)
        : fold(Math.floor(extra / BLOCK), upTo(extra % BLOCK), (rest) => [upTo(BLOCK - 1), blockBefore(rest)]);
    return fold(Math.floor(min / BLOCK), fold(min % BLOCK, optional, before), (rest) => [blockBefore(rest)]);
  }

  /** Adds a user's grammar, and gives its root rule. Its line numbers hold if it is added first. */
  include(grammar: string): string {
    const prefix = `included${++this.#count}_`;
    let nesting = 0;
    const renamed = grammar.replaceAll(EBNF_TOKEN, (token) => {
      if (token === "(=" || token === "TagDispatch") throw new InputError(`${token} is not part of GBNF`);
      if (token === ")") nesting--;
      if (token === "(" && ++nesting > MAX_NESTING) throw new InputError(`it nests over ${MAX_NESTING} parentheses`);
      if (/^\[./su.test(token)) return charClass(readCharClass(token));
      if (/^"./su.test(token) && readString(token).includes(0)) throw new InputError("a string cannot hold a NUL");
      if (token === ".") return charClass(complement([]));
      return /^[A-Za-z_]/.test(token) ? prefix + token : token;
    });
    if (!new RegExp(`^\\s*${prefix}root\\s*::=`, "m").test(renamed)) {
      throw new InputError("it has no rule `root ::= …`. Write it as EBNF, in GBNF's syntax; Lark is not supported");
    }
    this.#lines.push(renamed);
    return `${prefix}root`;
  }

  print(...rootAlternatives: string[]): string {
    this.define("root", rootAlternatives);
    return spellClassesAsBytes(`${this.#lines.join("\n")}\n`);
  }

  #loop(before: (rest: string) => string[], next: string): string {
    return this.share(`${before("*")} ${next}`, () => {
      const name = this.declare();
      return this.define(name, [next, ...before(name)]);
    });
  }
}
