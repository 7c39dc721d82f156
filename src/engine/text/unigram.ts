import { checkpoint } from "./job-queue.ts";
import { characterEnd, type PrefixIndex } from "./prefix-index.ts";

/** An unknown character scores this much below the least likely piece. */
export const UNKNOWN_PENALTY = 10;

export interface UnigramModel {
  pieces: PrefixIndex;
  /** By id. */
  scores: readonly number[];
  unknownScore: number;
  /** Rounding decides near ties. SentencePiece keeps totals in f32, and the Rust `tokenizers` in f64. */
  round(total: number): number;
}

/** Finds the segmentation with the highest total score, by the Viterbi algorithm. */
export function segmentUnigram({ pieces, scores, unknownScore, round }: UnigramModel, text: string): string[] {
  // For each offset: the best total up to it, and where that path's last segment starts.
  const totals = new Float64Array(text.length + 1);
  const starts = new Int32Array(text.length + 1).fill(-1);
  function offerPath(start: number, end: number, total: number): void {
    if (starts[end] !== -1 && total <= (totals[end] as number)) return;
    totals[end] = round(total);
    starts[end] = start;
  }
  for (let start = 0; start < text.length; ) {
    checkpoint();
    const next = characterEnd(text, start);
    const before = totals[start] as number;
    let isKnown = false;
    pieces.forEachMatch(text, start, (end, id) => {
      offerPath(start, end, before + (scores[id] as number));
      isKnown ||= end === next;
    });
    if (!isKnown) offerPath(start, next, round(before + unknownScore));
    start = next;
  }

  const segments = [];
  for (let end = text.length; end > 0; end = starts[end] as number) segments.push(text.slice(starts[end], end));
  return segments.reverse();
}
