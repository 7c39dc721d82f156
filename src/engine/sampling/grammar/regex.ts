// Translates regular expressions to EBNF.
import { type AST, RegExpParser } from "@eslint-community/regexpp";
import { InputError, messageOf } from "../../../errors.ts";
import { type CharSet, charsIn, complement, MAX_CODE_POINT, union } from "./char-set.ts";
import { charClass, type Rules } from "./ebnf.ts";

/** The ways to write any one character of a set. Inside a JSON string, some need an escape. */
export type CharWriter = (set: CharSet) => string[];

export const writeBareChar: CharWriter = (set) => [charClass(set)];

export interface LengthRange {
  min: number;
  max: number;
}

type SingleChar = AST.Character | AST.CharacterClass | AST.CharacterSet;

const isSingleChar = (node: AST.Node): node is SingleChar =>
  node.type === "Character" || node.type === "CharacterClass" || node.type === "CharacterSet";

const isAnchor = (node: AST.Node | undefined, kind: "start" | "end") =>
  node?.type === "Assertion" && node.kind === kind;

const namedSets = new Map<string, CharSet>();

/** Asks JavaScript which characters `.`, `\w` or `\p{…}` matches. */
function findNamedSet(node: AST.CharacterSet): CharSet {
  let set = namedSets.get(node.raw);
  if (!set) {
    const negate = "negate" in node && node.negate;
    const regex = new RegExp(negate ? `[^${node.raw}]` : node.raw, "u");
    const last = node.kind === "property" ? MAX_CODE_POINT : node.kind === "space" ? 0xffff : 0x7f;
    const members: [number, number][] = [];
    for (let char = 0; char <= last; char++) if (regex.test(String.fromCodePoint(char))) members.push([char, char]);
    set = negate ? complement(union(members)) : union(members);
    namedSets.set(node.raw, set);
  }
  return set;
}

export function toCharSet(node: AST.Node): CharSet {
  switch (node.type) {
    case "Character":
      return [[node.value, node.value]];
    case "CharacterClassRange":
      return [[node.min.value, node.max.value]];
    case "CharacterSet":
      return node.kind === "any" ? complement(charsIn("\n\r\u2028\u2029")) : findNamedSet(node);
    case "CharacterClass": {
      const set = union(node.elements.flatMap(toCharSet));
      return node.negate ? complement(set) : set;
    }
    default:
      throw new InputError(`${node.raw} is not supported in a regular expression`);
  }
}

function parse(source: string): AST.Pattern {
  // Python's named groups, and escaped punctuation, are errors in JavaScript's Unicode mode.
  const portable = source.replaceAll(/\\(.)|\(\?P</gs, (match, char: string | undefined) => {
    if (char === undefined) return "(?<";
    return /[ -,/:-@_`~-]/.test(char) ? `\\x${char.charCodeAt(0).toString(16)}` : match;
  });
  try {
    return new RegExpParser({ ecmaVersion: 2024 }).parsePattern(portable, 0, portable.length, { unicode: true });
  } catch (error) {
    throw new InputError(messageOf(error).replace(/^I/, "i"));
  }
}

/** A parsed regular expression, in JavaScript's syntax. */
export class Regex {
  /** Each is a sequence that matches a whole text. */
  readonly alternatives: AST.Element[][];

  /** A `search` may match anywhere in a text, as JSON Schema's `pattern` does, unless it is anchored. */
  constructor(source: string, mode: "search" | "full-match") {
    const padding = mode === "search" ? (parse("[^]*").alternatives[0]?.elements ?? []) : [];
    const expand = ({ elements }: AST.Alternative): AST.Element[][] => {
      const [first] = elements;
      const isOneGroup = elements.length === 1 && (first?.type === "Group" || first?.type === "CapturingGroup");
      if (isOneGroup) return first.alternatives.flatMap(expand);
      const starts = isAnchor(first, "start");
      const ends = isAnchor(elements.at(-1), "end");
      const inner = elements.slice(starts ? 1 : 0, ends ? -1 : undefined);
      return [[...(starts ? [] : padding), ...inner, ...(ends ? [] : padding)]];
    };
    this.alternatives = parse(source).alternatives.flatMap(expand);
  }

  /**
   * Gives the symbols for a match of these lengths that is followed by `next`. It gives undefined if that takes an
   * automaton: if there is an assertion, or the lengths are exceeded and more than one repeated character varies.
   */
  toEbnf(rules: Rules, { min, max }: LengthRange, write: CharWriter, next: string): string | undefined {
    if (this.alternatives.flat().some(hasAssertion)) return undefined;
    const alternatives = this.alternatives.map((elements) => {
      const own = measureSequence(elements);
      if (own.min >= min && own.max <= max) return elements;
      const [varying, another] = elements.filter((element) => measure(element).min < measure(element).max);
      if (varying?.type !== "Quantifier" || !isSingleChar(varying.element) || another) return undefined;
      const fixed = own.min - varying.min;
      const narrowed = { ...varying, min: Math.max(varying.min, min - fixed), max: Math.min(varying.max, max - fixed) };
      return narrowed.min <= narrowed.max ? elements.with(elements.indexOf(varying), narrowed) : undefined;
    });
    if (!alternatives.every((elements) => elements !== undefined)) return undefined;
    const writeItems = (node: AST.Element): string[] => {
      if (node.type !== "Group" && node.type !== "CapturingGroup") return write(toCharSet(node));
      return node.alternatives.map(({ elements }) => writeSequence(elements, ""));
    };
    const writeSequence = (elements: AST.Element[], last: string): string =>
      elements.reduceRight((rest, node) => {
        if (node.type === "Quantifier") return rules.repeat(writeItems(node.element), node.min, node.max, rest);
        const items = writeItems(node);
        return items.length === 1 ? `${items[0]} ${rest}` : rules.repeat(items, 1, 1, rest && rules.add(rest));
      }, last);
    return rules.add(...alternatives.map((elements) => writeSequence(elements, next)));
  }
}

function hasAssertion(node: AST.Element): boolean {
  if (node.type === "Quantifier") return hasAssertion(node.element);
  if (node.type !== "Group" && node.type !== "CapturingGroup") return node.type === "Assertion";
  return node.alternatives.some(({ elements }) => elements.some(hasAssertion));
}

function measureSequence(elements: AST.Element[]): LengthRange {
  return elements.map(measure).reduce((a, b) => ({ min: a.min + b.min, max: a.max + b.max }), { min: 0, max: 0 });
}

function measure(node: AST.Element): LengthRange {
  if (node.type === "Quantifier") {
    const { min, max } = measure(node.element);
    return { min: min * node.min, max: max && node.max && max * node.max };
  }
  if (node.type !== "Group" && node.type !== "CapturingGroup") return { min: 1, max: 1 };
  const lengths = node.alternatives.map(({ elements }) => measureSequence(elements));
  return { min: Math.min(...lengths.map(({ min }) => min)), max: Math.max(...lengths.map(({ max }) => max)) };
}
