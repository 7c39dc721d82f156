// Most tokens are alike to a grammar: "hello" and "world" fit the same places in most JSON schemas. XGrammar's work grows
// with the vocabulary, so it is given one token of each class, and its masks are expanded afterwards.
import type { Vocabulary } from "../../text/vocabulary.ts";
import { type CharSet, includes } from "./char-set.ts";
import type { PositionGraph } from "./position-graph.ts";

export const NO_CLASS = -1;

/** The grammar positions that one byte of a token can be at. */
interface PositionSet {
  id: number;
  positions: readonly number[];
  /** The positions that can follow, once they are needed. */
  next?: readonly number[];
  /** By the next byte's interval. */
  successors: (PositionSet | undefined)[];
  /** By the id of the next byte's set: this set without the positions that do not lead there. */
  narrowed: Map<number, PositionSet>;
}

/** A node of the trie of the sequences of position sets that tokens go through. */
interface Path {
  parent: Path | undefined;
  set: PositionSet;
  /** By the next byte's interval, and by the next set's id. */
  byInterval: (Path | undefined)[];
  bySet: Map<number, Path>;
  tokenClass: number | undefined;
}

/**
 * Two tokens are in one class if, byte by byte, they can be at the same positions of the grammar. Any parse
 * of one is then a parse of the other.
 */
class Classifier {
  readonly #graph: PositionGraph;
  /** The bytes at which some class of the grammar starts or stops. They bound the intervals. */
  readonly #cuts: number[];
  readonly #intervals = new Uint8Array(256);
  readonly #sets = new Map<string, PositionSet>();
  readonly #next = new Map<number, readonly number[]>();
  readonly #classes = new Map<string, number>();
  readonly #root: Path;

  constructor(graph: PositionGraph) {
    this.#graph = graph;
    const bounds = [...new Set(graph.chars)].flatMap((set) => set?.flatMap(([first, last]) => [first, last + 1]) ?? []);
    this.#cuts = [...new Set([0, ...bounds])].filter((cut) => cut < 256).sort((a, b) => a - b);
    for (const [interval, cut] of this.#cuts.entries()) this.#intervals.fill(interval, cut, this.#cuts[interval + 1]);
    // A token can start anywhere.
    const everywhere = [...graph.chars.keys()].filter((node) => graph.chars[node]);
    this.#root = createPath(undefined, {
      id: -1,
      positions: [],
      next: everywhere,
      successors: [],
      narrowed: new Map(),
    });
  }

  classifyAll({ bytes, offsets }: Vocabulary, classes: Int32Array): void {
    const intervals = this.#intervals;
    for (let id = 0, at = 0; id < classes.length; id++) {
      let path = this.#root;
      for (const end = offsets[id + 1] as number; at < end; at++) {
        const interval = intervals[bytes[at] as number] as number;
        path = path.byInterval[interval] ?? this.#extend(path, interval);
      }
      classes[id] = path.tokenClass ?? this.#classify(path);
    }
  }

  #extend(path: Path, interval: number): Path {
    const from = path.set;
    let set = from.successors[interval];
    if (!set) {
      from.next ??= this.#graph.findNext(from.positions);
      const char = this.#cuts[interval] as number;
      set = this.#findSet(from.next.filter((position) => includes(this.#graph.chars[position] as CharSet, char)));
      from.successors[interval] = set;
    }
    const isDead = set === from && set.positions.length === 0;
    const child = isDead ? path : (path.bySet.get(set.id) ?? createPath(path, set));
    path.bySet.set(set.id, child);
    path.byInterval[interval] = child;
    return child;
  }

  /** Walks back from the token's end, and drops the positions that led nowhere. */
  #classify(path: Path): number {
    let { set } = path;
    let key = `${set.id}`;
    for (let before = path.parent; before?.parent; before = before.parent) {
      set = this.#narrow(before.set, set);
      key += `,${set.id}`;
    }
    path.tokenClass = path.set.positions.length > 0 ? this.#findClass(key) : NO_CLASS;
    return path.tokenClass;
  }

  #narrow(set: PositionSet, after: PositionSet): PositionSet {
    let narrowed = set.narrowed.get(after.id);
    if (!narrowed) {
      const targets = new Set(after.positions);
      narrowed = this.#findSet(
        set.positions.filter((position) => this.#findNext(position).some((next) => targets.has(next))),
      );
      set.narrowed.set(after.id, narrowed);
    }
    return narrowed;
  }

  #findNext(position: number): readonly number[] {
    if (!this.#next.has(position)) this.#next.set(position, this.#graph.findNext([position]));
    return this.#next.get(position) as number[];
  }

  #findSet(positions: number[]): PositionSet {
    const key = positions.join();
    const set = this.#sets.get(key) ?? { id: this.#sets.size, positions, successors: [], narrowed: new Map() };
    this.#sets.set(key, set);
    return set;
  }

  #findClass(key: string): number {
    if (!this.#classes.has(key)) this.#classes.set(key, this.#classes.size);
    return this.#classes.get(key) as number;
  }
}

function createPath(parent: Path | undefined, set: PositionSet): Path {
  return { parent, set, byInterval: [], bySet: new Map(), tokenClass: undefined };
}

/** Gives each token a class, counted from 0. Empty tokens, and those that fit nowhere in the grammar, get `NO_CLASS`. */
export function classifyTokens(graph: PositionGraph, vocabulary: Vocabulary): Int32Array {
  const classes = new Int32Array(vocabulary.offsets.length - 1);
  new Classifier(graph).classifyAll(vocabulary, classes);
  return classes;
}
