import { uniformAt } from "../../random.ts";
import type { Message } from "../datasets/conversation.ts";
import type { Lengths, SyntheticDataset } from "../datasets/synthetic.ts";
import { type Alphabet, branch, type Passage, spell } from "./alphabet.ts";
import { compose, type Prose } from "./prose.ts";
import { type SharedList, sizeOf, valueAt } from "./shared-list.ts";

/** What one turn adds to its conversation. */
export interface TurnSpec {
  /** The messages before this turn. Text and token prompts have them inside `content`. */
  history?: Message[];
  content: string | Int32Array;
  inputTokens: number;
  outputTokens: number;
  arrivalMs?: number;
}

/** Conversations from a file. */
export interface ListSource {
  kind: "list";
  conversations: SharedList<TurnSpec[]>;
  /** Cache busting: a few unique tokens go before each conversation, or only before warm-up requests. */
  tags?: { alphabet: Alphabet; key: number; warmUpOnly: boolean };
}

export interface SyntheticSource {
  kind: "synthetic";
  synthetic: SyntheticDataset;
  turns: number;
  prose: Prose;
  /** Picks the lengths. */
  seed: number;
  /** Picks the tokens. */
  key: number;
}

export interface TraceSource {
  kind: "trace";
  /** `TRACE_COLUMNS` numbers a request: its arrival, its two lengths, and where its `blocks` start and end. */
  rows: Float64Array;
  /** Numbered from 0, up to `blockCount`. */
  blocks: Float64Array;
  blockCount: number;
  blockTokens: number;
  /** From the start of one pass through the trace to that of the next. */
  lapMs: number;
  prose: Prose;
  key: number;
}

export type Source = ListSource | SyntheticSource | TraceSource;

export const TRACE_COLUMNS = 5;

/** The entropy of a cache-busting tag: enough that no two runs share one by chance. */
const TAG_BITS = 44;

export function tagLength(alphabet: Alphabet): number {
  return Math.ceil(TAG_BITS / Math.log2(alphabet.length));
}

/** A warm-up request has a negative index, and borrows the lengths of the timed request that this returns. */
const toRunIndex = (index: number) => (index < 0 ? -1 - index : index);

export function joined(...parts: ArrayLike<number>[]): Int32Array {
  const whole = new Int32Array(parts.reduce((sum, { length }) => sum + length, 0));
  let at = 0;
  for (const part of parts) {
    whole.set(part, at);
    at += part.length;
  }
  return whole;
}

function listTurn({ conversations, tags }: ListSource, index: number, turn: number): TurnSpec | undefined {
  const turnSpec = valueAt(conversations, toRunIndex(index) % sizeOf(conversations))[turn];
  if (!turnSpec || turn > 0 || !tags || (tags.warmUpOnly && index >= 0)) return turnSpec;
  const length = tagLength(tags.alphabet);
  const tag = spell(tags.alphabet, [{ key: tags.key, number: index, length }]);
  const opening = turnSpec.history?.[0] ?? turnSpec;
  const isText = typeof tag === "string";
  opening.content = isText ? `${tag}\n${opening.content}` : joined(tag, opening.content as Int32Array);
  turnSpec.inputTokens += length + (isText ? 1 : 0);
  return turnSpec;
}

function lengthAt({ min, max, normal }: Lengths, key: number, index: number): number {
  if (!normal) return min + Math.floor(uniformAt(key, index) * (max - min + 1));
  const radius = Math.sqrt(-2 * Math.log(1 - uniformAt(key, 2 * index)));
  const draw = normal.mean + normal.deviation * radius * Math.cos(2 * Math.PI * uniformAt(key, 2 * index + 1));
  return Math.min(max, Math.max(min, Math.round(draw)));
}

export function drawLengths({ synthetic, seed }: SyntheticSource, index: number, turn: number) {
  return {
    inputTokens: lengthAt(synthetic.input, branch(seed, 1 + 3 * turn), index),
    outputTokens: lengthAt(synthetic.output, branch(seed, 2 + 3 * turn), index),
  };
}

function syntheticTurn(source: SyntheticSource, index: number, turn: number): TurnSpec | undefined {
  const { synthetic, turns, prose, key } = source;
  if (turn >= turns) return undefined;
  const { inputTokens, outputTokens } = drawLengths(source, toRunIndex(index), turn);
  const prefix = { key: branch(key, 0), number: Math.min(index, 0), length: turn === 0 ? synthetic.prefix : 0 };
  const own = { key: turn === 0 ? key : branch(key, 3 * turn), number: index, length: inputTokens };
  return { content: compose(prose, [prefix], own, turn === 0), inputTokens: prefix.length + inputTokens, outputTokens };
}

function traceTurn(source: TraceSource, index: number, turn: number): TurnSpec | undefined {
  if (turn > 0) return undefined;
  const { rows, blocks, blockCount, blockTokens, lapMs, prose, key } = source;
  const size = rows.length / TRACE_COLUMNS;
  const [lap, row] = [Math.floor(toRunIndex(index) / size), toRunIndex(index) % size];
  const [atMs = 0, inputTokens = 0, outputTokens = 0, from, to] = rows.subarray(TRACE_COLUMNS * row);
  if (index < 0) {
    return { content: compose(prose, [], { key, number: index, length: inputTokens }), inputTokens, outputTokens };
  }
  // Each pass has passages of its own: first the blocks, then what no other request shares.
  const firstNumber = lap * (blockCount + size);
  let rest = inputTokens;
  const shared = Array.from(blocks.subarray(from, to), (block): Passage => {
    const length = Math.min(rest, blockTokens);
    rest -= length;
    return { key, number: firstNumber + block, length };
  });
  const content = compose(prose, shared, { key, number: firstNumber + blockCount + row, length: rest });
  return { content, inputTokens, outputTokens, arrivalMs: atMs + lap * lapMs };
}

/** Undefined after the conversation's last turn. A negative index is a warm-up's. */
export function turnSpecAt(source: Source, index: number, turn: number): TurnSpec | undefined {
  if (source.kind === "list") return listTurn(source, index, turn);
  return source.kind === "synthetic" ? syntheticTurn(source, index, turn) : traceTurn(source, index, turn);
}
