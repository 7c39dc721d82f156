// Python's regular expressions over text that is still arriving. JavaScript's RegExp cannot say "this might still
// match", and retrying it on each token would take quadratic time.

/** Text that grows at its end. Each item of `chars` is one code point. */
export interface GrowingText {
  readonly chars: readonly string[];
  ended: boolean;
}

/** A computation that yields whenever it needs more text. */
export type Coroutine<Result> = Generator<void, Result, void>;

export interface Match {
  start: number;
  end: number;
  groups: Record<string, string>;
}

/** Jumps are relative, so that pieces of a program can be joined and repeated as they are. */
type Instruction =
  | { op: "char"; accepts(char: string): boolean; only?: string }
  /** In `.*?`, `stops` are the characters that what follows can start with. */
  | { op: "split"; first: number; second: number; stops?: string | undefined }
  | { op: "jump"; by: number }
  | { op: "save"; slot: number }
  | { op: "lookahead"; body: Regex; negated: boolean }
  | { op: "start" | "boundary" };

export interface Regex {
  program: Instruction[];
  groupNames: string[];
  /** The characters that a match can start with. Undefined if they are not just a few. */
  firstChars: string | undefined;
}

const MAX_INSTRUCTIONS = 10_000;
/** Skipping pauses at multiples of this, where a search that has already failed is recognized. */
const MAX_SKIP = 256;

/** Python's classes cover all of Unicode. */
const CLASSES: Record<string, string> = { w: "\\p{L}\\p{N}_", d: "\\p{Nd}", s: "\\s", S: "\\S", D: "\\P{Nd}" };
const WORD = new RegExp(`[${CLASSES.w}]`, "u");
const ESCAPE = /\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|.)/suy;
const CHAR_SET = /\[\^?\]?(?:\\.|[^\]\\])*\]/suy;
const QUANTIFIER = /(?:([*+?])|\{(?=,?\d)(\d*)(,?)(\d*)\})(\?)?/y;
const GROUP = /\((?:\?(?:([:=!])|P?<(\w+)>))?/y;

/** `source` is what stands between a character set's brackets. */
function compileCharSet(source: string): Instruction {
  const translated = source.replace(/\\(.)|\]/gsu, (whole, char = "]") => {
    if (/[^a-z\d]/i.test(char)) return `\\u{${char.codePointAt(0).toString(16)}}`;
    if (!/[wdsSDnrtfvxu]/.test(char)) throw new Error(`${whole} is not supported`);
    return CLASSES[char] ?? whole;
  });
  const set = new RegExp(`[${translated}]`, "u");
  return { op: "char", accepts: (char) => set.test(char) };
}

const literal = (only: string): Instruction => ({ op: "char", accepts: (char) => char === only, only });
const ANY: Instruction = { op: "char", accepts: () => true };

function findFirstChars(program: Instruction[], start: number): string | undefined {
  let chars = "";
  const reached = new Set([start]);
  for (const pc of reached) {
    const step = program[pc];
    if (step?.op === "split") reached.add(pc + step.first).add(pc + step.second);
    else if (step?.op === "jump") reached.add(pc + step.by);
    else if (step?.op === "save") reached.add(pc + 1);
    else {
      const first = step?.op === "char" ? step.only : step?.op === "lookahead" && !step.negated && step.body.firstChars;
      if (!first) return undefined;
      chars += first;
    }
  }
  return chars;
}

/** Notes where a search may skip characters, which is most of a long argument. */
function toRegex(steps: Instruction[], groupNames: string[]): Regex {
  const program = steps.map((step, pc) => {
    const [body, next] = [steps[pc + 1], steps[pc + 2]];
    const isLazyDot = step.op === "split" && step.first === 3 && body === ANY && next?.op === "jump" && next.by === -2;
    return isLazyDot ? { ...step, stops: findFirstChars(steps, pc + 3) } : step;
  });
  return { program, groupNames, firstChars: findFirstChars(program, 0) };
}

function lookahead(program: Instruction[], negated: boolean): Instruction {
  return { op: "lookahead", body: toRegex(program, []), negated };
}

function repeat(body: Instruction[], min: number, max: number, lazy: boolean): Instruction[] {
  const unbounded = max === Number.POSITIVE_INFINITY;
  if ((body.length + 1) * (unbounded ? min : max) > MAX_INSTRUCTIONS) throw new Error("it repeats too many times");
  const split = (skip: number): Instruction => ({ op: "split", first: lazy ? skip : 1, second: lazy ? 1 : skip });
  const program = Array.from({ length: min }, () => body).flat();
  if (unbounded) return [...program, split(body.length + 2), ...body, { op: "jump", by: -body.length - 1 }];
  for (let left = max - min; left > 0; left--) program.push(split(left * (body.length + 1)), ...body);
  return program;
}

/** The dot matches line breaks. Throws for backreferences, lookbehind and flags. */
export function compileRegex(source: string): Regex {
  const groupNames: string[] = [];
  let at = 0;
  const take = (token: RegExp) => {
    token.lastIndex = at;
    const found = token.exec(source);
    if (found) at = token.lastIndex;
    return found;
  };

  function readGroup(kind: string | undefined, name: string | undefined): Instruction[] {
    const namesBefore = groupNames.length;
    const body = readAlternatives();
    if (!take(/\)/y)) throw new Error("a group is not closed");
    if (kind === "=" || kind === "!") {
      if (groupNames.length > namesBefore) throw new Error("a named group in a lookahead is not supported");
      return [lookahead(body, kind === "!")];
    }
    if (name === undefined) return body;
    if (!groupNames.includes(name)) groupNames.push(name);
    const slot = 2 * groupNames.indexOf(name);
    return [{ op: "save", slot }, ...body, { op: "save", slot: slot + 1 }];
  }

  function readAtom(): Instruction[] {
    if (take(QUANTIFIER)) throw new Error(`the syntax at position ${at - 1} is not supported`);
    const group = take(GROUP);
    if (group) return readGroup(group[1], group[2]);
    const set = take(CHAR_SET)?.[0];
    if (set) return [compileCharSet(set.slice(1, -1))];
    const token = (take(ESCAPE) ?? take(/[^[\\]/uy))?.[0];
    if (token === undefined) throw new Error("a character set or an escape is not closed");
    const end = lookahead([ANY], true);
    if (token === ".") return [ANY];
    if (token === "^" || token === "\\A") return [{ op: "start" }];
    if (token === "\\Z") return [end];
    if (token === "$") return [lookahead([...repeat([literal("\n")], 0, 1, false), end], false)];
    if (token === "\\b") return [{ op: "boundary" }];
    if (token === "\\W") return [compileCharSet("^\\w")];
    if (token === "\\n") return [literal("\n")];
    return [/^\\[a-z\d]/i.test(token) ? compileCharSet(token) : literal(token.replace("\\", ""))];
  }

  function readAlternatives(): Instruction[] {
    const program: Instruction[] = [];
    while (at < source.length && source[at] !== "|" && source[at] !== ")") {
      const atom = readAtom();
      const [quantifier, symbol, low, comma, high, lazy] = take(QUANTIFIER) ?? [];
      const min = symbol ? Number(symbol === "+") : Number(low);
      const max = symbol === "?" ? 1 : symbol || (comma && !high) ? Number.POSITIVE_INFINITY : Number(high || low);
      program.push(...(quantifier ? repeat(atom, min, max, lazy !== undefined) : atom));
    }
    if (!take(/\|/y)) return program;
    const rest = readAlternatives();
    return [
      { op: "split", first: 1, second: program.length + 2 },
      ...program,
      { op: "jump", by: rest.length + 1 },
      ...rest,
    ];
  }

  const program = readAlternatives();
  if (at < source.length) throw new Error("a closing parenthesis has no group");
  return toRegex(program, groupNames);
}

/** A quick test, which is false only if no match starts with `char`. */
export const mayStartWith = ({ firstChars }: Regex, char: string) => firstChars?.includes(char) ?? true;

export const escapeRegex = (text: string) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

function skipTo(stops: string, chars: readonly string[], start: number): number {
  let at = start;
  while (at < chars.length && at % MAX_SKIP !== 0 && !stops.includes(chars[at] as string)) at++;
  return at;
}

/**
 * Matches regular expressions against one text, by backtracking. It remembers the branches that failed, also from one
 * starting position to the next, so a failing search takes linear time.
 */
export class Matcher {
  readonly #text: GrowingText;
  readonly #failures = new Map<Regex, { branches: Set<number>; furthest: number }>();

  constructor(text: GrowingText) {
    this.#text = text;
  }

  /** Waits until the text decides whether `regex` matches at `start`. */
  *matchAt(regex: Regex, start: number): Coroutine<Match | undefined> {
    const { program, groupNames } = regex;
    const text = this.#text;
    const { chars } = text;
    if (!mayStartWith(regex, chars[start] ?? "")) return undefined;
    let tried = this.#failures.get(regex);
    if (!tried || start > tried.furthest) {
      tried = { branches: new Set(), furthest: start };
      this.#failures.set(regex, tried);
    }
    const stack: [pc: number, at: number, slots: number[]][] = [[0, start, []]];
    for (let branch = stack.pop(); branch; branch = stack.pop()) {
      let [pc, at, slots] = branch;
      for (let step = program[pc]; step; step = program[pc]) {
        if (step.op === "char" || step.op === "boundary") while (at === chars.length && !text.ended) yield;
        if (step.op === "split") {
          if (step.stops) at = skipTo(step.stops, chars, at);
          const key = at * program.length + pc;
          if (tried.branches.has(key)) break;
          tried.branches.add(key);
          tried.furthest = Math.max(tried.furthest, at);
          stack.push([pc + step.second, at, slots]);
          pc += step.first;
          continue;
        }
        if (step.op === "char" && (at === chars.length || !step.accepts(chars[at++] as string))) break;
        if (step.op === "start" && at > 0) break;
        if (step.op === "boundary" && WORD.test(chars[at - 1] ?? "") === WORD.test(chars[at] ?? "")) break;
        if (step.op === "lookahead" && !(yield* this.matchAt(step.body, at)) !== step.negated) break;
        if (step.op === "save") slots = Object.assign([...slots], { [step.slot]: at });
        pc += step.op === "jump" ? step.by : 1;
      }
      if (pc < program.length) continue;
      // The branches that led here did not fail.
      this.#failures.delete(regex);
      const groups = groupNames.flatMap((name, index) =>
        slots[2 * index] === undefined ? [] : [[name, chars.slice(slots[2 * index], slots[2 * index + 1]).join("")]],
      );
      return { start, end: at, groups: Object.fromEntries(groups) };
    }
    return undefined;
  }
}

/** The matches in a complete text, as Python's `finditer` gives them. Empty matches are left out. */
export function findAll(regex: Regex, chars: readonly string[]): Match[] {
  const matcher = new Matcher({ chars, ended: true });
  const matches: Match[] = [];
  for (let at = 0; at < chars.length; ) {
    const match = matcher.matchAt(regex, at).next().value;
    if (match && match.end > at) matches.push(match);
    at = Math.max(at + 1, match?.end ?? 0);
  }
  return matches;
}
