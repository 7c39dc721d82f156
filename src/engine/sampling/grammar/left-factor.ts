// XGrammar 0.1.27 merges the states of alternatives that start alike, and then accepts texts that mix them: from "abb",
// "aaa", "aba" and "cba" it makes "cbb". So the grammar is rewritten until no two alternatives of a rule start alike.
import { type CharSet, subtract, union } from "./char-set.ts";
import { byteClass, EMPTY, literal, type NormalizedRules, readCharClass, readString, readStringBytes } from "./ebnf.ts";

/** Each symbol is a rule's name, perhaps with a count, or it matches one byte. */
type Sequence = string[];

const BYTE_SYMBOLS = Array.from({ length: 256 }, (_, byte) =>
  byte > 0 && byte < 0x80 ? literal(String.fromCharCode(byte)) : byteClass([[byte, byte]]),
);

const isByte = (symbol: string) => /^["[]/.test(symbol);

function readBytes(symbol: string): CharSet {
  return symbol.startsWith("[") ? readCharClass(symbol) : readString(symbol).map((byte) => [byte, byte]);
}

/** XGrammar misreads what it has printed, if a hexadecimal digit follows an escape such as `\x01`. */
function respell(token: string): string {
  if (token.startsWith('"')) return literal(String.fromCodePoint(...readString(token)));
  return token.startsWith("[") ? byteClass(readCharClass(token)) : token;
}

class LeftFactorer {
  readonly lines: string[] = [];
  readonly #rules = new Map<string, Sequence[]>();
  readonly #firstBytes = new Map<string, CharSet>();
  readonly #namesByBody = new Map<string, string>();

  constructor(rules: NormalizedRules) {
    for (const [name, body] of rules) {
      if (body[0] === "TagDispatch") this.lines.push(`${name} ::= ${body.map(respell).join(" ")}`);
      else this.#rules.set(name, this.#readSequences(body));
    }
    // Rules that are added meanwhile are visited too.
    for (const [name, sequences] of this.#rules) {
      const alternatives = this.#factor(sequences).map((symbols) => symbols.join(" ").replaceAll('" "', "") || EMPTY);
      this.lines.push(`${name} ::= ${alternatives.join(" | ")}`);
    }
  }

  #readSequences(body: readonly string[]): Sequence[] {
    const sequences: Sequence[] = [[]];
    for (const token of body) {
      const sequence = sequences.at(-1) as Sequence;
      if (token === "|") sequences.push([]);
      else if (token === "*") sequence.push(this.#loop(sequence.pop() as string));
      else if (/^[{}\d,-]/.test(token)) sequence.push(sequence.pop() + token);
      else if (token.startsWith('"')) {
        for (const byte of readStringBytes(token)) sequence.push(BYTE_SYMBOLS[byte] as string);
      } else if (token !== "(" && token !== ")") sequence.push(respell(token));
    }
    return sequences;
  }

  #factor(sequences: Sequence[]): Sequence[] {
    const groups = new Map<string | undefined, Sequence[]>();
    for (const sequence of sequences) if (!groups.get(sequence[0])?.push(sequence)) groups.set(sequence[0], [sequence]);
    let taken: CharSet = [];
    return [...groups.values()].map((group) => {
      const [first = [], ...others] = group;
      const differsAt = first.findIndex((symbol, at) => others.some((other) => other[at] !== symbol));
      const shared = differsAt < 0 ? first.length : differsAt;
      const rests = group.map((sequence) => sequence.slice(shared));
      const joined = rests.some(({ length }) => length > 0) ? [...first.slice(0, shared), this.#add(rests)] : first;
      if (groups.size === 1 || !first[0]) return joined;
      const bytes = this.#findFirstBytes(first[0]);
      // Classes that only overlap cannot be joined. The later one gets a rule, which is not inlined as it names another.
      if (subtract(bytes, taken).join() !== bytes.join())
        return [this.#add([[first[0], this.#add([joined.slice(1)])]])];
      taken = union([...taken, ...bytes]);
      return joined;
    });
  }

  /** XGrammar inlines a rule at the start of an alternative, if that rule names no other. */
  #findFirstBytes(symbol: string): CharSet {
    let bytes = this.#firstBytes.get(symbol);
    if (!bytes) {
      const sequences = isByte(symbol) ? [[symbol]] : (this.#rules.get(symbol) ?? []);
      const isInlined = sequences.every((sequence) => sequence.every(isByte));
      bytes = isInlined ? union(sequences.flatMap(([first]) => (first ? readBytes(first) : []))) : [];
      this.#firstBytes.set(symbol, bytes);
    }
    return bytes;
  }

  #loop(symbol: string): string {
    const name = `factor${this.#rules.size}`;
    this.#rules.set(name, [[], [symbol, name]]);
    return name;
  }

  #add(sequences: Sequence[]): string {
    const body = JSON.stringify(sequences);
    const name = this.#namesByBody.get(body) ?? `factor${this.#rules.size}`;
    this.#namesByBody.set(body, name);
    this.#rules.set(name, sequences);
    return name;
  }
}

/** Gives EBNF for the same texts. */
export function leftFactor(rules: NormalizedRules): string {
  return `${new LeftFactorer(rules).lines.join("\n")}\n`;
}
