// SentencePiece's encoding, written here because Google publishes no JavaScript build. Converting the model for
// `@huggingface/tokenizers` would change ids: that library ignores a model's normalization rules and applies NFKC.
import { damagedModelError, MODEL_TYPE, type ModelFile, PIECE_TYPE } from "./model-file.ts";
import { createNormalizer } from "./normalizer.ts";
import { PieceIndex } from "./piece-index.ts";
import { createSegmenter } from "./segmenters.ts";

/** The ids of `<0x00>` to `<0xFF>`. */
function findByteIds(ids: ReadonlyMap<string, number>): number[] {
  return Array.from({ length: 256 }, (_, byte) => {
    const id = ids.get(`<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
    if (id === undefined) throw damagedModelError();
    return id;
  });
}

/** Returns a function that gives the ids of `SentencePieceProcessor.encode` in sentencepiece 0.2.1. */
export function createProcessor(file: ModelFile): (text: string) => number[] {
  const userDefined = new PieceIndex(file.pieces, [PIECE_TYPE.userDefined]);
  const normalize = createNormalizer(file, userDefined);
  const segment = createSegmenter(file, userDefined);
  const ids = new Map(file.pieces.map(({ text }, id) => [text, id]));
  // Unigram reads a character whose piece is marked unused as unknown. The other models emit that piece.
  if (file.trainer.modelType === MODEL_TYPE.unigram) {
    for (const { text, type } of file.pieces) if (type === PIECE_TYPE.unused) ids.delete(text);
  }
  const unknownId = file.pieces.findIndex(({ type }) => type === PIECE_TYPE.unknown);
  const byteIds = file.trainer.byteFallback ? findByteIds(ids) : undefined;

  return (text) => {
    const encoded: number[] = [];
    // The round trip through UTF-8 turns lone surrogates into U+FFFD.
    for (const piece of segment(normalize(Buffer.from(text).toString()))) {
      const id = ids.get(piece) ?? unknownId;
      if (id !== unknownId) encoded.push(id);
      else if (byteIds) for (const byte of Buffer.from(piece)) encoded.push(byteIds[byte] as number);
      // A run of unknown segments is one token.
      else if (encoded.at(-1) !== unknownId) encoded.push(unknownId);
    }
    return encoded;
  };
}
