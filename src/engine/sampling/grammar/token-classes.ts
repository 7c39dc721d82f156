// Most tokens are alike to a grammar: "hello" and "world" fit the same places in most JSON schemas. XGrammar's work grows
// with the vocabulary, so it is given one token of each class, and its masks are expanded afterwards.
import type { Vocabulary } from "../../text/vocabulary.ts";
import { type CharSet, includes } from "./char-set.ts";
import type { PositionGraph } from "./position-graph.ts";

export const NO_CLASS = -1;

export interface TokenClasses {
  /** By token id. Empty tokens, and those that fit nowhere in the grammar, have `NO_CLASS`. */
  classes: Int32Array;
  /** By class: bytes that belong to it, in Latin-1. */
  examples: string[];
}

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

/** A sequence of position sets, one for each byte of a token. Each holds only the positions that lead to the next set. */
interface Path {
  id: number;
  parent: Path | undefined;
  set: PositionSet;
  /** By the next set's id. */
  children: Map<number, Path>;
  /** Bytes that take this path, in Latin-1. They extend another path's, so XGrammar shares the work on their prefix. */
  example?: string;
}

/** The ids of the path of no bytes, and of the one that fits nowhere in the grammar. */
const [EMPTY_PATH, DEAD_PATH] = [0, 1];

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
  /** By id. A token's class is the id of its path. */
  readonly #paths: Path[] = [];
  /** The id of the path that follows each path and interval, or 0 until that is needed. */
  #transitions = new Int32Array(2 ** 16);

  constructor(graph: PositionGraph) {
    this.#graph = graph;
    const bounds = [...new Set(graph.chars)].flatMap((set) => set?.flatMap(([first, last]) => [first, last + 1]) ?? []);
    this.#cuts = [...new Set([0, ...bounds])].filter((cut) => cut < 256).sort((a, b) => a - b);
    for (const [interval, cut] of this.#cuts.entries()) this.#intervals.fill(interval, cut, this.#cuts[interval + 1]);
    // A token can start anywhere.
    const everywhere = [...graph.chars.keys()].filter((node) => graph.chars[node]);
    const root = this.#addPath(undefined, {
      id: -1,
      positions: [],
      next: everywhere,
      successors: [],
      narrowed: new Map(),
    });
    this.#addPath(root, this.#findSet([]));
  }

  classifyAll({ bytes, offsets }: Vocabulary): TokenClasses {
    const classes = new Int32Array(offsets.length - 1);
    const intervals = this.#intervals;
    const width = this.#cuts.length;
    for (let id = 0, at = 0; id < classes.length; id++) {
      let path = EMPTY_PATH;
      for (const end = offsets[id + 1] as number; at < end; at++) {
        const interval = intervals[bytes[at] as number] as number;
        path = this.#transitions[path * width + interval] || this.#addTransition(path, interval);
      }
      classes[id] = path > DEAD_PATH ? path : NO_CLASS;
    }
    return { classes, examples: this.#paths.map(({ example = "" }) => example) };
  }

  #addTransition(pathId: number, interval: number): number {
    const path = this.#paths[pathId] as Path;
    const byte = this.#cuts[interval] as number;
    const from = path.set;
    let set = from.successors[interval];
    if (!set) {
      from.next ??= this.#graph.findNext(from.positions);
      set = this.#findSet(from.next.filter((position) => includes(this.#graph.chars[position] as CharSet, byte)));
      from.successors[interval] = set;
    }
    const next = set.positions.length > 0 ? this.#extend(path, set) : (this.#paths[DEAD_PATH] as Path);
    next.example ??= (path.example ?? "") + String.fromCharCode(byte);
    this.#transitions[pathId * this.#cuts.length + interval] = next.id;
    return next.id;
  }

  /** Drops the positions of `path` that do not lead to `set`. That keeps the paths few. */
  #extend(path: Path, set: PositionSet): Path {
    const narrowed = path.parent ? this.#narrow(path.set, set) : path.set;
    const parent = narrowed === path.set ? path : this.#extend(path.parent as Path, narrowed);
    return parent.children.get(set.id) ?? this.#addPath(parent, set);
  }

  #addPath(parent: Path | undefined, set: PositionSet): Path {
    const path = { id: this.#paths.length, parent, set, children: new Map() };
    parent?.children.set(set.id, path);
    if (this.#paths.push(path) * this.#cuts.length > this.#transitions.length) {
      const grown = new Int32Array(2 * this.#transitions.length);
      grown.set(this.#transitions);
      this.#transitions = grown;
    }
    return path;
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
}

export function classifyTokens(graph: PositionGraph, vocabulary: Vocabulary): TokenClasses {
  return new Classifier(graph).classifyAll(vocabulary);
}
