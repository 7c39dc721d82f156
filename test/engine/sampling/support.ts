import type { Format } from "../../../src/engine/sampling/format.ts";
import { FormatCompiler } from "../../../src/engine/sampling/grammar/compile.ts";
import { GrammarMatchers } from "../../../src/engine/sampling/grammar-matcher.ts";

const BYTES = Array.from({ length: 256 }, (_, byte) => Buffer.from([byte]));
const SPECIALS = ["<eos>", "<|call|>", "[TOOL]"];
export const [EOS, CALL, TOOL] = SPECIALS.map((_, index) => 256 + index);

export const isAllowed = ({ bitmask }: { bitmask: Int32Array }, id: number) =>
  ((bitmask[id >> 5] >> (id & 31)) & 1) === 1;

/** A vocabulary of the 256 bytes, three special tokens, and then `words`. */
export function createVocabulary(words: Buffer[] = []) {
  const tokens = [...BYTES, ...SPECIALS.map(() => Buffer.alloc(0)), ...words];
  const offsets = new Uint32Array(tokens.length + 1);
  for (const [id, { length }] of tokens.entries()) offsets[id + 1] = offsets[id] + length;
  return {
    tokens,
    vocabulary: { bytes: Buffer.concat(tokens), offsets, dropsLeadingSpace: false },
    specialTokens: new Map(SPECIALS.map((text, index) => [256 + index, text])),
    vocabSize: tokens.length,
  };
}

/** Gives a function that starts an output in this format. */
export function compileFormat(format: Format, vocabulary = createVocabulary(), stopTokenIds = [EOS]) {
  const grammar = new FormatCompiler(vocabulary).compile({ id: "", json: JSON.stringify(format), continuesText: true });
  const matchers = new GrammarMatchers();
  return () => matchers.create(grammar, stopTokenIds);
}

/** Gives a function that says whether a whole output is allowed. A number is a token, and a string is sent byte by byte. */
export function createAcceptor(format: Format) {
  const start = compileFormat(format);
  return (...parts: (string | number)[]) => {
    const constraint = start();
    const ids = parts.flatMap((part) => (typeof part === "string" ? [...Buffer.from(part)] : part));
    const fits = ids.every((id) => isAllowed(constraint, id) && !void constraint.accept(id));
    const mayEnd = fits && isAllowed(constraint, EOS);
    constraint.free();
    if (constraint.error) throw new Error(constraint.error);
    return mayEnd;
  };
}
