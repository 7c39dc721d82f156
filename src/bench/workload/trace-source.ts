import type { Passage } from "./alphabet.ts";
import { compose, type Prose } from "./prose.ts";
import { type TurnSpec, toRunIndex } from "./turn-spec.ts";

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

export const TRACE_COLUMNS = 5;

export function traceTurn(source: TraceSource, index: number, turn: number): TurnSpec | undefined {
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
