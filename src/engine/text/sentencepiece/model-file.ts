import protobuf from "protobufjs";
import { PrefixIndex } from "../prefix-index.ts";

/** The fields of SentencePiece's `ModelProto` that affect token ids. */
const SCHEMA = `syntax = "proto2";
  message Piece {
    optional string text = 1;
    optional float score = 2;
    optional int32 type = 3 [default = 1];
  }
  message TrainerSpec {
    optional int32 modelType = 3 [default = 1];
    optional bool whitespaceAsSuffix = 24;
    optional bool byteFallback = 35;
  }
  message NormalizerSpec {
    optional bytes charsMap = 2;
    optional bool addDummyPrefix = 3 [default = true];
    optional bool removeExtraWhitespace = 4 [default = true];
    optional bool escapeWhitespace = 5 [default = true];
  }
  message Model {
    repeated Piece pieces = 1;
    required TrainerSpec trainer = 2;
    required NormalizerSpec normalizer = 3;
  }`;

export const PIECE_TYPE = { normal: 1, unknown: 2, control: 3, userDefined: 4, unused: 5, byte: 6 };
export const MODEL_TYPE = { unigram: 1, bpe: 2, word: 3, character: 4 };

export interface Piece {
  text: string;
  score: number;
  type: number;
}

export interface ModelFile {
  /** Indexed by token id. */
  pieces: Piece[];
  trainer: { modelType: number; whitespaceAsSuffix: boolean; byteFallback: boolean };
  normalizer: {
    /** The compiled normalization rules, such as NFKC. Empty if there are none. */
    charsMap: ArrayLike<number>;
    addDummyPrefix: boolean;
    removeExtraWhitespace: boolean;
    escapeWhitespace: boolean;
  };
}

/** The message continues "Cannot use FILE: ". */
export const damagedModelError = () => new Error("it is not a whole SentencePiece model. Download it again");

/** Parses a `tokenizer.model`. */
export function parseModelFile(bytes: Buffer): ModelFile {
  let file: ModelFile;
  try {
    file = protobuf.parse(SCHEMA).root.lookupType("Model").decode(bytes) as unknown as ModelFile;
  } catch {
    // protobufjs reports offsets and wire types, which would not help the user.
    throw damagedModelError();
  }
  const unknownPieces = file.pieces.filter(({ type }) => type === PIECE_TYPE.unknown);
  if (unknownPieces.length !== 1 || file.pieces.some(({ text }) => text === "")) throw damagedModelError();
  return file;
}

/** Indexes the pieces of the given types. */
export function indexPieces(pieces: readonly Piece[], types: readonly number[]): PrefixIndex {
  return new PrefixIndex(pieces.flatMap(({ text, type }, id) => (types.includes(type) ? [[text, id] as const] : [])));
}
