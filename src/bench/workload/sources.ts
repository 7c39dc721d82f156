import { uniformAt } from "../../random.ts";
import type { Lengths, SyntheticDataset } from "../datasets/synthetic.ts";
import { type Alphabet, branch, spell } from "./alphabet.ts";
import { compose, type Prose } from "./prose.ts";
import { type SharedList, sizeOf, valueAt } from "./shared-list.ts";
import { type TraceSource, traceTurn } from "./trace-source.ts";
import { type TurnSpec, toRunIndex } from "./turn-spec.ts";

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

export type Source = ListSource | SyntheticSource | TraceSource;

/** The entropy of a cache-busting tag: enough that no two runs share one by chance. */
const TAG_BITS = 44;

export function tagLength(alphabet: Alphabet): number {
  return Math.ceil(TAG_BITS / Math.log2(alphabet.length));
}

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

/** Undefined after the conversation's last turn. A negative index is a warm-up's. */
export function turnSpecAt(source: Source, index: number, turn: number): TurnSpec | undefined {
  if (source.kind === "list") return listTurn(source, index, turn);
  return source.kind === "synthetic" ? syntheticTurn(source, index, turn) : traceTurn(source, index, turn);
}
