// SentencePiece's encoding, written here because Google publishes no JavaScript build. Converting the model for
// `@huggingface/tokenizers` would change ids: that library ignores a model's normalization rules and applies NFKC.

import { nameByteToken, type TokenOutput } from "../backend.ts";
import { damagedModelError, indexPieces, MODEL_TYPE, type ModelFile, PIECE_TYPE } from "./model-file.ts";
import { createNormalizer } from "./normalizer.ts";
import { createSegmenter } from "./segmenters.ts";

/** The ids of `<0x00>` to `<0xFF>`. */
function findByteIds(ids: ReadonlyMap<string, number>): number[] {
  return Array.from({ length: 256 }, (_, byte) => {
    const id = ids.get(nameByteToken(byte));
    if (id === undefined) throw damagedModelError();
    return id;
  });
}

/** Returns a function that gives the ids of `SentencePieceProcessor.encode` in sentencepiece 0.2.1. */
export function createProcessor(file: ModelFile): (text: string, output: TokenOutput) => void {
  const userDefined = indexPieces(file.pieces, [PIECE_TYPE.userDefined]);
  const normalize = createNormalizer(file, userDefined);
  const segment = createSegmenter(file, userDefined);
  const ids = new Map(file.pieces.map(({ text }, id) => [text, id]));
  // Unigram reads a character whose piece is marked unused as unknown. The other models emit that piece.
  if (file.trainer.modelType === MODEL_TYPE.unigram) {
    for (const { text, type } of file.pieces) if (type === PIECE_TYPE.unused) ids.delete(text);
  }
  const unknownId = file.pieces.findIndex(({ type }) => type === PIECE_TYPE.unknown);
  const byteIds = file.trainer.byteFallback ? findByteIds(ids) : undefined;

  return (text, output) => {
    let followsUnknown = false;
    // Without byte fallback a run of unknown segments is one token, so the count of segments is no lower bound.
    for (const piece of segment(normalize(text), byteIds ? output.checkRoom : () => {})) {
      const id = ids.get(piece) ?? unknownId;
      if (id !== unknownId) output.push(id);
      else if (byteIds) for (const byte of Buffer.from(piece)) output.push(byteIds[byte] as number);
      else if (!followsUnknown) output.push(unknownId);
      followsUnknown = id === unknownId;
    }
  };
}
