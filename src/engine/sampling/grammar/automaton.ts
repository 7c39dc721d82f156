// A finite automaton for the texts that match several patterns at once. EBNF has no "and" or "not", which that takes,
// and so do lookaheads, and length limits on a pattern.
import type { AST } from "@eslint-community/regexpp";
import { InputError } from "../../../errors.ts";
import { ANY_CHAR, type CharSet, includes, SURROGATES, subtract, union } from "./char-set.ts";
import type { Rules } from "./ebnf.ts";
import { type CharWriter, type LengthRange, type Regex, toCharSet } from "./regex.ts";

/** Each state becomes a rule, and XGrammar computes a mask for each. */
const MAX_STATES = 2000;
const MAX_NODES = 20_000;

/** A place in a pattern. It stands for the texts that may follow from there. */
type Node =
  | { kind: "char"; set: CharSet; next: Node }
  | { kind: "either"; options: Node[] }
  | { kind: "lookahead"; body: Node; negate: boolean; next: Node }
  | { kind: "start"; next: Node }
  | { kind: "end" }
  | { kind: "anything" };

/** What the rest of a text must satisfy. Equal terms are one object, so a term can serve as a state. */
type Term = { id: number } & (
  | { kind: "char"; set: CharSet; next: Node }
  | { kind: "end" }
  | { kind: "and" | "or" | "not"; terms: Term[] }
);

interface State {
  mayEnd: boolean;
  edges: Map<State, CharSet>;
}

const tooComplex = () => new InputError("its pattern is too complex to enforce with its lookaheads or other keywords");

function mayEnd(term: Term): boolean {
  if (term.kind === "char" || term.kind === "end") return term.kind === "end";
  return term.kind === "and" ? term.terms.every(mayEnd) : term.terms.some(mayEnd) === (term.kind === "or");
}

/** Builds the states as Brzozowski's derivatives. */
class StateBuilder {
  readonly #sets = new Map<AST.Node, CharSet>();
  readonly #terms = new Map<Node | string, Term>();
  #nodeCount = 0;

  /** The first state is the start. Those beyond the limit are left out, and with them only long texts. */
  build(regexes: readonly Regex[]): State[] {
    const roots = regexes.map(({ alternatives }) => this.#either(alternatives, { kind: "end" }));
    const start = this.#join(
      "and",
      roots.map((root) => this.#enter(root, true)),
    );
    const classes = this.#partitionChars();
    const states = new Map<Term, State>([[start, { mayEnd: mayEnd(start), edges: new Map() }]]);
    for (const [term, { edges }] of states) {
      for (const chars of classes) {
        const after = this.#derive(term, chars[0]?.[0] as number);
        const target = states.get(after) ?? { mayEnd: mayEnd(after), edges: new Map() };
        if (states.set(after, target).size > MAX_STATES) return [...states.values()];
        edges.set(target, [...(edges.get(target) ?? []), ...chars]);
      }
    }
    return [...states.values()];
  }

  #either(alternatives: readonly AST.Element[][], next: Node): Node {
    const link = (elements: AST.Element[]) => elements.reduceRight((rest, element) => this.#link(element, rest), next);
    return { kind: "either", options: alternatives.map(link) };
  }

  #link(element: AST.Element, next: Node): Node {
    if (++this.#nodeCount > MAX_NODES) throw tooComplex();
    const inner = "alternatives" in element ? element.alternatives.map(({ elements }) => elements) : [];
    if (element.type === "Group" || element.type === "CapturingGroup") return this.#either(inner, next);
    if (element.type === "Quantifier") return this.#repeat(element, next);
    if (element.type === "Assertion") {
      if (element.kind === "start") return { kind: "start", next };
      if (element.kind === "end") return { kind: "lookahead", body: { kind: "end" }, negate: false, next };
      if (element.kind === "lookahead")
        return { kind: "lookahead", body: this.#either(inner, { kind: "anything" }), negate: element.negate, next };
    }
    const set = this.#sets.get(element) ?? toCharSet(element);
    this.#sets.set(element, set);
    return { kind: "char", set, next };
  }

  #repeat({ element, min, max }: AST.Quantifier, next: Node): Node {
    let rest = next;
    if (max === Number.POSITIVE_INFINITY) {
      rest = { kind: "either", options: [next] };
      rest.options.push(this.#link(element, rest));
    } else {
      for (let count = min; count < max; count++) rest = { kind: "either", options: [next, this.#link(element, rest)] };
    }
    for (let count = 0; count < min; count++) rest = this.#link(element, rest);
    return rest;
  }

  /** Groups the characters that no pattern tells apart. */
  #partitionChars(): CharSet[] {
    let classes = [subtract(ANY_CHAR, SURROGATES)];
    for (const set of new Map([...this.#sets.values()].map((each) => [each.join(), each])).values()) {
      classes = classes.flatMap((chars) => {
        const outside = subtract(chars, set);
        return [outside, subtract(chars, outside)].filter(({ length }) => length > 0);
      });
    }
    return classes;
  }

  /** Follows everything that reads no character. `outer` has the nodes already followed, which ends empty loops. */
  #enter(from: Node, atStart: boolean, outer: ReadonlySet<Node> = new Set()): Term {
    const seen = new Set(outer);
    const terms: Term[] = [];
    const stack = [from];
    for (let node = stack.pop(); node; node = stack.pop()) {
      if (seen.has(node)) continue;
      seen.add(node);
      if (node.kind === "either") stack.push(...node.options);
      else if (node.kind === "start") stack.push(...(atStart ? [node.next] : []));
      else if (node.kind === "anything") return this.#join("and", []);
      else if (node.kind === "lookahead") {
        const body = this.#enter(node.body, atStart);
        terms.push(this.#join("and", [node.negate ? this.#not(body) : body, this.#enter(node.next, atStart, seen)]));
      } else terms.push(this.#intern(node, { id: this.#terms.size, ...node }));
    }
    return this.#join("or", terms);
  }

  /** What is left of `term` after this character. */
  #derive(term: Term, char: number): Term {
    if (term.kind === "char" && includes(term.set, char)) return this.#enter(term.next, false);
    if (term.kind === "char" || term.kind === "end") return this.#join("or", []);
    const terms = term.terms.map((each) => this.#derive(each, char));
    return term.kind === "not" ? this.#not(terms[0] as Term) : this.#join(term.kind, terms);
  }

  /** With no terms, "and" is true and "or" is false. */
  #join(kind: "and" | "or", given: Term[]): Term {
    const terms = [...new Set(given.flatMap((term) => (term.kind === kind ? term.terms : term)))];
    const decisive = terms.length === 1 ? terms[0] : terms.find((term) => "terms" in term && term.terms.length === 0);
    if (decisive) return decisive;
    terms.sort((a, b) => a.id - b.id);
    return this.#intern(`${kind} ${terms.map(({ id }) => id)}`, { id: this.#terms.size, kind, terms });
  }

  #not(term: Term): Term {
    if ("terms" in term && term.terms.length === 0) return this.#join(term.kind === "and" ? "or" : "and", []);
    return this.#intern(`not ${term.id}`, { id: this.#terms.size, kind: "not", terms: [term] });
  }

  #intern(key: Node | string, term: Term): Term {
    if (!this.#terms.has(key)) this.#terms.set(key, term);
    return this.#terms.get(key) as Term;
  }
}

/** The states from which a text can end. */
function findLive(states: readonly State[]): Set<State> {
  const sources = new Map(states.map((state): [State, State[]] => [state, []]));
  for (const state of states) for (const target of state.edges.keys()) sources.get(target)?.push(state);
  const live = new Set(states.filter((state) => state.mayEnd));
  for (const state of live) for (const source of sources.get(state) ?? []) live.add(source);
  return live;
}

/**
 * Gives the symbol for a text of these lengths that matches all of `regexes`, and is followed by `next`. A maximum that
 * takes too many states is lowered.
 */
export function writeMatch(
  rules: Rules,
  regexes: readonly Regex[],
  { min, max }: LengthRange,
  write: CharWriter,
  next: string,
): string {
  // A pattern that can be written as it stands makes a smaller grammar.
  const direct = regexes.length === 1 && regexes[0]?.toEbnf(rules, { min, max }, write, next);
  if (direct) return direct;

  const states = new StateBuilder().build(regexes);
  const live = findLive(states);
  const listAlternatives = (state: State, names: ReadonlyMap<State, string>, isLongEnough: boolean) => {
    const charsByName = new Map<string, CharSet>();
    for (const [target, chars] of state.edges) {
      const name = names.get(target);
      if (name) charsByName.set(name, union([...(charsByName.get(name) ?? []), ...chars]));
    }
    const longer = [...charsByName].flatMap(([name, chars]) => write(chars).map((item) => `${item} ${name}`));
    return state.mayEnd && isLongEnough ? [next, ...longer] : longer;
  };

  // Characters are counted by giving each length its own copy of the states that it can reach.
  const isBounded = max < Number.POSITIVE_INFINITY;
  const layers: State[][] = [];
  for (let layer = states.slice(0, 1), count = 0; layer.length > 0 && layers.length < (isBounded ? max + 1 : min); ) {
    count += layer.length;
    if (count > MAX_STATES && layers.length <= min) throw tooComplex();
    if (count > MAX_STATES) break;
    layers.push(layer);
    layer = [...new Set(layer.flatMap(({ edges }) => [...edges.keys()]))].filter((state) => live.has(state));
  }
  let names = new Map(isBounded ? [] : [...live].map((state) => [state, rules.declare()]));
  for (const [state, name] of names) rules.define(name, listAlternatives(state, names, true));
  for (const [length, layer] of [...layers.entries()].reverse()) {
    const later = names;
    names = new Map();
    for (const state of layer) {
      const alternatives = listAlternatives(state, later, length >= min);
      if (alternatives.length > 0) names.set(state, rules.add(...alternatives));
    }
  }
  const start = names.get(states[0] as State);
  if (start) return start;
  if (states.length > MAX_STATES) throw tooComplex();
  throw new InputError("no text that can be generated matches its pattern and other keywords");
}
