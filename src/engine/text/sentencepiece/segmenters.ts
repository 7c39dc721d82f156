import TinyQueue from "tinyqueue";
import { damagedModelError, MODEL_TYPE, type ModelFile, PIECE_TYPE, type Piece } from "./model-file.ts";
import { SPACE_MARK } from "./normalizer.ts";
import { characterEnd, PieceIndex } from "./piece-index.ts";

/** Cuts normalized text into segments. A segment that is not in the vocabulary is an unknown token. */
type Segmenter = (text: string) => string[];

const WORD_START = new RegExp(`(?=${SPACE_MARK})`);
/** An unknown character scores this much below the least likely piece. */
const UNKNOWN_PENALTY = 10;

/** One segment for each character, except that a user-defined symbol stays whole. */
function splitCharacters(text: string, userDefined: PieceIndex): string[] {
  const segments = [];
  for (let start = 0; start < text.length; ) {
    const end = userDefined.longestMatchEnd(text, start) ?? characterEnd(text, start);
    segments.push(text.slice(start, end));
    start = end;
  }
  return segments;
}

/** A node in BPE's linked list of segments. */
interface BpeSymbol {
  /** Empty once the symbol is merged into the one before it. */
  text: string;
  position: number;
  previous: BpeSymbol | undefined;
  next: BpeSymbol | undefined;
}

/** Repeatedly merges the two neighbours that form the piece with the best score, leftmost first. O(n log n). */
function createBpeSegmenter(pieces: readonly Piece[], userDefined: PieceIndex): Segmenter {
  const mergeable = [PIECE_TYPE.normal, PIECE_TYPE.unused];
  const mergeResults = new Map(pieces.filter(({ type }) => mergeable.includes(type)).map((each) => [each.text, each]));
  const frozen = new Set(pieces.filter(({ type }) => type === PIECE_TYPE.userDefined).map(({ text }) => text));

  return (text) => {
    const queue = new TinyQueue<{ left: BpeSymbol; piece: Piece }>(
      [],
      (a, b) => b.piece.score - a.piece.score || a.left.position - b.left.position,
    );
    // An unused piece may be a step towards a longer one. If it remains at the end, it is split again.
    const unusedHalves = new Map<string, string[]>();
    function offerMerge(left: BpeSymbol | undefined): void {
      const piece = left?.next && mergeResults.get(left.text + left.next.text);
      if (!piece || !left.next || frozen.has(left.text) || frozen.has(left.next.text)) return;
      queue.push({ left, piece });
      if (piece.type === PIECE_TYPE.unused) unusedHalves.set(piece.text, [left.text, left.next.text]);
    }

    const symbols: BpeSymbol[] = [];
    for (const segment of splitCharacters(text, userDefined)) {
      const previous = symbols.at(-1);
      const symbol = { text: segment, position: symbols.length, previous, next: undefined };
      symbols.push(symbol);
      if (previous) previous.next = symbol;
      offerMerge(previous);
    }
    for (let merge = queue.pop(); merge; merge = queue.pop()) {
      const { left, piece } = merge;
      const right = left.next;
      // The entry is stale if either side took part in another merge after it was queued.
      if (left.text === "" || !right || left.text.length + right.text.length !== piece.text.length) continue;
      left.text = piece.text;
      right.text = "";
      left.next = right.next;
      if (left.next) left.next.previous = left;
      offerMerge(left.previous);
      offerMerge(left);
    }

    const splitUnused = (segment: string): string[] => unusedHalves.get(segment)?.flatMap(splitUnused) ?? [segment];
    return symbols.filter((symbol) => symbol.text !== "").flatMap((symbol) => splitUnused(symbol.text));
  };
}

/** Finds the segmentation with the highest total score, by the Viterbi algorithm. */
function createUnigramSegmenter(pieces: readonly Piece[]): Segmenter {
  const index = new PieceIndex(pieces, [PIECE_TYPE.normal, PIECE_TYPE.userDefined]);
  const normalScores = pieces.filter(({ type }) => type === PIECE_TYPE.normal).map(({ score }) => score);
  const unknownScore = Math.fround(normalScores.reduce((a, b) => Math.min(a, b), Number.MAX_VALUE) - UNKNOWN_PENALTY);
  const highest = normalScores.reduce((a, b) => Math.max(a, b), 0);
  const scores = pieces.map(({ text, score, type }) =>
    type === PIECE_TYPE.userDefined ? Buffer.byteLength(text) * highest - 0.1 : score,
  );

  return (text) => {
    // For each offset: the best total up to it, and where that path's last segment starts.
    // Totals are f32, as in SentencePiece, since the rounding decides near ties.
    const totals = new Float32Array(text.length + 1);
    const starts = new Int32Array(text.length + 1).fill(-1);
    function offerPath(start: number, end: number, total: number): void {
      if (starts[end] !== -1 && total <= (totals[end] as number)) return;
      totals[end] = total;
      starts[end] = start;
    }
    for (let start = 0; start < text.length; ) {
      const next = characterEnd(text, start);
      const before = totals[start] as number;
      let isKnown = false;
      index.forEachMatch(text, start, (end, id) => {
        offerPath(start, end, before + (scores[id] as number));
        isKnown ||= end === next;
      });
      if (!isKnown) offerPath(start, next, Math.fround(before + unknownScore));
      start = next;
    }

    const segments = [];
    for (let end = text.length; end > 0; end = starts[end] as number) segments.push(text.slice(starts[end], end));
    return segments.reverse();
  };
}

export function createSegmenter({ pieces, trainer }: ModelFile, userDefined: PieceIndex): Segmenter {
  switch (trainer.modelType) {
    case MODEL_TYPE.unigram:
      return createUnigramSegmenter(pieces);
    case MODEL_TYPE.bpe:
      return createBpeSegmenter(pieces, userDefined);
    case MODEL_TYPE.word:
      return (text) => (text === "" ? [] : text.split(WORD_START));
    case MODEL_TYPE.character:
      return (text) => splitCharacters(text, userDefined);
    default:
      throw damagedModelError();
  }
}
