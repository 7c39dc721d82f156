import { type Merged, MergeTable, mergeSpan, mergeSymbols } from "../bpe.ts";
import { checkpoint } from "../job-queue.ts";
import { characterEnd, type PrefixIndex } from "../prefix-index.ts";
import { segmentUnigram, UNKNOWN_PENALTY } from "../unigram.ts";
import { damagedModelError, indexPieces, MODEL_TYPE, type ModelFile, PIECE_TYPE, type Piece } from "./model-file.ts";
import { SPACE_MARK } from "./normalizer.ts";

/**
 * Cuts normalized text into segments. A segment that is not in the vocabulary is an unknown token. It may call
 * `onCount` with a lower bound on their number.
 */
type Segmenter = (text: string, onCount: (count: number) => void) => string[];

const WORD_START = new RegExp(`(?=${SPACE_MARK})`);
/** The symbol of a segment that takes part in no merge. */
const UNMERGEABLE = -1;

/** One segment for each character, except that a user-defined symbol stays whole. */
function splitCharacters(text: string, userDefined: PrefixIndex): string[] {
  const segments = [];
  for (let start = 0; start < text.length; ) {
    checkpoint();
    const end = userDefined.findLongest(text, start)?.end ?? characterEnd(text, start);
    segments.push(text.slice(start, end));
    start = end;
  }
  return segments;
}

/** SentencePiece lists no merges: any two neighbours that spell a piece may merge, and the best score goes first. */
function deriveMerges(pieces: readonly Piece[]): { table: MergeTable; symbols: Map<string, number> } {
  const mergeable = pieces.filter(({ type }) => type === PIECE_TYPE.normal || type === PIECE_TYPE.unused);
  // A character can be a part of a piece without being one itself.
  const texts = new Set(mergeable.flatMap(({ text }) => [text, ...text]));
  for (const { text, type } of pieces) if (type === PIECE_TYPE.userDefined) texts.delete(text);
  const symbols = new Map([...texts].map((text, symbol) => [text, symbol]));
  const scores = [...new Set(mergeable.map(({ score }) => score))].sort((a, b) => b - a);
  const ranks = new Map(scores.map((score, rank) => [score, rank]));

  const merges: Parameters<MergeTable["add"]>[] = [];
  for (const { text, score } of mergeable) {
    for (let cut = 1; cut < text.length; cut++) {
      const [left, right] = [symbols.get(text.slice(0, cut)), symbols.get(text.slice(cut))];
      if (left === undefined || right === undefined) continue;
      merges.push([left, right, ranks.get(score) as number, symbols.get(text) ?? UNMERGEABLE]);
    }
  }
  const table = new MergeTable(merges.length);
  for (const merge of merges) table.add(...merge);
  return { table, symbols };
}

function createBpeSegmenter(pieces: readonly Piece[], userDefined: PrefixIndex): Segmenter {
  const { table, symbols } = deriveMerges(pieces);
  const unused = new Set(pieces.filter(({ type }) => type === PIECE_TYPE.unused).map(({ text }) => text));

  function mergeText(text: string, merge: (symbols: number[]) => Merged): string[] {
    const characters = splitCharacters(text, userDefined);
    const { ends } = merge(characters.map((character) => symbols.get(character) ?? UNMERGEABLE));
    return ends.map((end, at) => characters.slice(ends[at - 1] ?? 0, end).join(""));
  }

  /** An unused piece may be a step towards a longer one. If it remains at the end, its last merge is undone. */
  function splitUnused(segment: string): string[] {
    if (!unused.has(segment)) return [segment];
    const halves = mergeText(segment, (each) => mergeSpan(table, each, 0, each.length, 2));
    return halves.length > 1 ? halves.flatMap(splitUnused) : halves;
  }

  return (text, onCount) => {
    const segments = mergeText(text, (each) => mergeSymbols(table, each, onCount));
    return unused.size > 0 ? segments.flatMap(splitUnused) : segments;
  };
}

function createUnigramSegmenter(pieces: readonly Piece[]): Segmenter {
  const normalScores = pieces.filter(({ type }) => type === PIECE_TYPE.normal).map(({ score }) => score);
  const highest = normalScores.reduce((a, b) => Math.max(a, b), 0);
  const model = {
    pieces: indexPieces(pieces, [PIECE_TYPE.normal, PIECE_TYPE.userDefined]),
    scores: pieces.map(({ text, score, type }) =>
      type === PIECE_TYPE.userDefined ? Buffer.byteLength(text) * highest - 0.1 : score,
    ),
    unknownScore: Math.fround(normalScores.reduce((a, b) => Math.min(a, b), Number.MAX_VALUE) - UNKNOWN_PENALTY),
    round: Math.fround,
  };
  return (text) => segmentUnigram(model, text);
}

export function createSegmenter({ pieces, trainer }: ModelFile, userDefined: PrefixIndex): Segmenter {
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
