import { InputError } from "../../errors.ts";

/** The bytes that each token adds to the output. Two flat arrays are cheap to copy between threads. */
export interface Vocabulary {
  /** Token `id` is `bytes` from `offsets[id]` to `offsets[id + 1]`. Special tokens are empty. */
  bytes: Uint8Array;
  offsets: Uint32Array;
  /** The tokenizer puts a space before a text, and its decoder drops it again. */
  dropsLeadingSpace: boolean;
}

/** The part of a tokenizer that is plain data, so that every thread can hold a copy. */
export interface TokenizerInfo {
  hasChatTemplate: boolean;
  /** The text of all its chat templates, and its `response_template`. They say how replies are marked up. */
  chatTemplateText: string;
  responseTemplate: unknown;
  eosTokenId: number | undefined;
  /** The highest id, plus one. */
  vocabSize: number;
  /** An upper bound on the number of characters that one token covers. */
  longestToken: number;
  specialTokenIds: number[];
  /** The text of each special token, which `vocabulary` leaves empty. */
  specialTokens: Map<number, string>;
  vocabulary: Vocabulary;
}

/** The `decoder` of a `tokenizer.json`. */
export interface DecoderDefinition {
  type: string;
  decoders?: DecoderDefinition[];
  pattern?: { String?: string };
  content?: string;
  replacement?: string;
  prepend_scheme?: string;
  add_prefix_space?: boolean;
  start?: number;
  stop?: number;
}

interface TokenDecoder {
  /** Writes a token's bytes, and returns their count. */
  write(token: string, target: Buffer, offset: number): number;
  dropsLeadingSpace: boolean;
}

const BYTE_TOKEN = /^<0x([0-9A-Fa-f]{2})>$/;

const BYTES = Array.from({ length: 0x100 }, (_, byte) => byte);
const UNPRINTABLE = BYTES.filter((byte) => byte <= 0x20 || (byte >= 0x7f && byte <= 0xa0) || byte === 0xad);

/** Byte-level BPE writes a printable Latin-1 byte as that character, and numbers the other bytes from U+0100. */
export const BYTE_LEVEL_CODES = BYTES.map((byte) =>
  UNPRINTABLE.includes(byte) ? 0x100 + UNPRINTABLE.indexOf(byte) : byte,
);

function createByteLevelDecoder(): TokenDecoder {
  const byteOfCode: number[] = [];
  for (const [byte, code] of BYTE_LEVEL_CODES.entries()) byteOfCode[code] = byte;
  return {
    dropsLeadingSpace: false,
    write(token, target, offset) {
      for (let at = 0; at < token.length; at++) {
        const byte = byteOfCode[token.charCodeAt(at)];
        // Added tokens are plain text.
        if (byte === undefined) return target.write(token, offset);
        target[offset + at] = byte;
      }
      return token.length;
    },
  };
}

function unsupportedDecoderError(step: DecoderDefinition | null): InputError {
  return new InputError(
    `the decoder ${JSON.stringify(step)} is not supported; only byte-level and SentencePiece-style ones are`,
  );
}

function createSentencePieceDecoder(steps: DecoderDefinition[]): TokenDecoder {
  const replacements: [string, string][] = [];
  let byteFallback = false;
  let fused = false;
  let dropsLeadingSpace = false;
  for (const step of steps) {
    if (step.type === "Replace" && step.pattern?.String !== undefined && !fused) {
      replacements.push([step.pattern.String, step.content ?? ""]);
    } else if (step.type === "Metaspace" && !fused) {
      replacements.push([step.replacement ?? "▁", " "]);
      dropsLeadingSpace = step.prepend_scheme !== "never" && step.add_prefix_space !== false;
    } else if (step.type === "ByteFallback" && !fused) {
      byteFallback = true;
    } else if (step.type === "Fuse") {
      fused = true;
    } else if (step.type === "Strip" && fused && step.content === " " && step.start === 1 && step.stop === 0) {
      dropsLeadingSpace = true;
    } else {
      throw unsupportedDecoderError(step);
    }
  }
  return {
    dropsLeadingSpace,
    write(token, target, offset) {
      const hex = byteFallback ? BYTE_TOKEN.exec(token)?.[1] : undefined;
      if (hex !== undefined) return target.write(hex, offset, "hex");
      return target.write(
        replacements.reduce((text, [from, to]) => text.replaceAll(from, to), token),
        offset,
      );
    },
  };
}

function createDecoder(decoder: DecoderDefinition | null): TokenDecoder {
  if (!decoder) throw unsupportedDecoderError(decoder);
  const steps = decoder.decoders ?? [decoder];
  return steps.length === 1 && steps[0]?.type === "ByteLevel"
    ? createByteLevelDecoder()
    : createSentencePieceDecoder(steps);
}

/** `tokens` is indexed by id, and may have holes. */
export function buildVocabulary(
  tokens: readonly (string | undefined)[],
  specialIds: ReadonlySet<number>,
  decoder: DecoderDefinition | null,
): Vocabulary {
  const { write, dropsLeadingSpace } = createDecoder(decoder);
  // A UTF-16 unit takes at most three bytes.
  const scratch = Buffer.alloc(3 * tokens.reduce((sum, token) => sum + (token?.length ?? 0), 0));
  const offsets = new Uint32Array(tokens.length + 1);
  let end = 0;
  for (let id = 0; id < tokens.length; id++) {
    const token = tokens[id];
    if (token !== undefined && !specialIds.has(id)) end += write(token, scratch, end);
    offsets[id + 1] = end;
  }
  return { bytes: new Uint8Array(scratch.subarray(0, end)), offsets, dropsLeadingSpace };
}
