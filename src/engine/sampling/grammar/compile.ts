import { InputError } from "../../../errors.ts";
import type { TokenizerInfo } from "../../text/vocabulary.ts";
import { type Format, SPECIAL_DELIMITER } from "../format.ts";
import { hasMatch, INCLUDED_PREFIX, readNormalizedRules } from "./ebnf.ts";
import { leftFactor } from "./left-factor.ts";
import { PositionGraph } from "./position-graph.ts";
import { classifyTokens, NO_CLASS } from "./token-classes.ts";
import { spellSpecialToken, translate } from "./translate.ts";
import { type Snapshot, STOP_TOKEN, XGrammar } from "./xgrammar.ts";

/** `vocabSize` is the model's, which may be larger than the tokenizer's. */
export type GrammarVocabulary = Pick<TokenizerInfo, "vocabulary" | "specialTokens" | "vocabSize">;

export interface CompileJob {
  /** A hash of the other fields. */
  id: string;
  /** A `Format`. */
  json: string;
  /** False if the output starts a text, where the detokenizer may drop a space. */
  continuesText: boolean;
}

/** Its arrays are shared memory, so sending it to another thread copies nothing. */
export interface CompiledGrammar {
  /** The job's. */
  id: string;
  /** XGrammar's tokens are the token classes. */
  snapshot: Snapshot;
  /** By token id. */
  classes: Int32Array;
  /** The special tokens that the format's markers name. */
  specialTokenIds: number[];
  /** Class `c` has the `members` from `memberOffsets[c]` to `memberOffsets[c + 1]`. */
  members: Int32Array;
  memberOffsets: Int32Array;
  /** A bitmask of the tokens that have a class. */
  allMembers: Int32Array;
}

const createShared = (length: number) => new Int32Array(new SharedArrayBuffer(length * Int32Array.BYTES_PER_ELEMENT));

/** Compiles formats for one vocabulary. It blocks, so it belongs on a thread of its own. */
export class FormatCompiler {
  readonly #tokenizer: GrammarVocabulary;

  constructor(tokenizer: GrammarVocabulary) {
    this.#tokenizer = tokenizer;
  }

  /** Throws an `InputError` whose message is a clause, if the format is at fault. */
  compile(job: CompileJob): CompiledGrammar {
    const { specialTokens, vocabulary, vocabSize } = this.#tokenizer;
    const format: Format = JSON.parse(job.json);
    const { ebnf, specialTokenIds } = translate(
      format,
      specialTokens,
      vocabulary.dropsLeadingSpace && !job.continuesText,
    );
    const xgrammar = new XGrammar();
    const rules = readNormalizedRules(normalize(xgrammar, ebnf));
    if (!hasMatch(rules)) throw new InputError("no output can match it, since its recursion has no end");
    const { classes: found, examples } = classifyTokens(new PositionGraph(rules), vocabulary);
    if (specialTokenIds.length > 0) this.#dropDelimiters(found);

    const classes = createShared(vocabSize).fill(NO_CLASS);
    const tokens = renumberClasses(found, examples.length, classes).map((at) =>
      Buffer.from(examples[at] ?? "", "latin1"),
    );
    for (const id of specialTokenIds) classes[id] = tokens.push(Buffer.from(spellSpecialToken(id))) - 1;
    const snapshot = xgrammar.compile(leftFactor(rules), [...tokens, ...findSeparators(tokens)]);
    return { id: job.id, snapshot, classes, specialTokenIds, ...listMembers(classes, tokens.length) };
  }

  #dropDelimiters(classes: Int32Array): void {
    const { bytes, offsets } = this.#tokenizer.vocabulary;
    const delimiter = SPECIAL_DELIMITER.charCodeAt(0);
    for (let at = bytes.indexOf(delimiter), id = 0; at >= 0; at = bytes.indexOf(delimiter, at + 1)) {
      while ((offsets[id + 1] as number) <= at) id++;
      classes[id] = NO_CLASS;
    }
  }
}

/** Numbers the classes that have members as XGrammar's tokens, into `target`. Gives the old number of each new one. */
function renumberClasses(classes: Int32Array, classCount: number, target: Int32Array): number[] {
  const oldNumbers: number[] = [];
  oldNumbers[STOP_TOKEN] = NO_CLASS;
  const newNumbers = new Int32Array(classCount);
  for (let id = 0; id < classes.length; id++) {
    const old = classes[id] as number;
    if (old === NO_CLASS) continue;
    newNumbers[old] ||= oldNumbers.push(old) - 1;
    target[id] = newNumbers[old] as number;
  }
  return oldNumbers;
}

function normalize(xgrammar: XGrammar, ebnf: string): string {
  try {
    return xgrammar.normalize(ebnf);
  } catch (error) {
    throw error instanceof InputError ? new InputError(error.message.replaceAll(INCLUDED_PREFIX, "")) : error;
  }
}

/**
 * XGrammar 0.1.27 takes a token to extend the one sorted before it, even if it only contains it, and then rejects the
 * two together. A token that sorts between them prevents that. It has no members, so it is never generated.
 */
function findSeparators(tokens: readonly Buffer[]): Buffer[] {
  const sorted = tokens.map((token) => token.toString("latin1")).sort();
  return sorted.flatMap((token, index) => {
    const previous = sorted[index - 1] ?? "";
    let common = 0;
    while (common < previous.length && previous[common] === token[common]) common++;
    const isConfused = common < previous.length && token.includes(previous.slice(0, common + 1));
    return isConfused ? Buffer.from(token.slice(0, common + 1), "latin1") : [];
  });
}

function listMembers(
  classes: Int32Array,
  classCount: number,
): Pick<CompiledGrammar, "members" | "memberOffsets" | "allMembers"> {
  // A counting sort, with the counts shifted so that each class's offset ends up at its start.
  const offsets = createShared(classCount + 2);
  for (let id = 0; id < classes.length; id++)
    if (classes[id] !== NO_CLASS) (offsets[(classes[id] as number) + 2] as number)++;
  for (let at = 2; at < offsets.length; at++) (offsets[at] as number) += offsets[at - 1] as number;
  const members = createShared(offsets.at(-1) as number);
  const allMembers = createShared(Math.ceil(classes.length / 32));
  for (let id = 0; id < classes.length; id++) {
    const tokenClass = classes[id] as number;
    if (tokenClass === NO_CLASS) continue;
    members[(offsets[tokenClass + 1] as number)++] = id;
    (allMembers[id >> 5] as number) |= 1 << (id & 31);
  }
  return { members, memberOffsets: offsets.subarray(0, -1), allMembers };
}
