// Reconciles what a request asked for, what arrived, and what the server claimed.
import type { RequestRecord, TokenCounts } from "../record.ts";
import { textsIn } from "../workload/prompt-text.ts";
import type { BenchRequest } from "../workload/types.ts";
import type { Usage } from "./protocol.ts";
import type { StreamLog } from "./stream-log.ts";
import {
  countFirstTokens,
  countPacedEmpties,
  countSilentSteps,
  isBundled,
  isProse,
  measureRoom,
  pickTokenChunks,
  type TokenChunks,
} from "./token-timing.ts";

/** All that is known of one response's output. It is plain data, since the tokenizer runs on another thread. */
export interface OutputEvidence {
  askedTokens: number;
  streamed: boolean;
  sentMs: number;
  log: StreamLog;
  usage: Usage<number>;
  finishReason: string | undefined;
  finishMs: number | undefined;
  /** All that was generated, with reasoning and tool calls, where it is kept. */
  text?: string;
  /** The length of the text by `--tokenizer`. */
  tokenized?: number;
}

export type ReconciledOutput = Pick<RequestRecord, "chunksMs"> &
  Pick<
    TokenCounts,
    | "outputTokens"
    | "tokenSource"
    | "firstChunkTokens"
    | "hiddenTokens"
    | "silentTailTokens"
    | "unexplainedTokens"
    | "unconfirmed"
    | "uncounted"
  >;

/** Servers count a few tokens that they never send, such as the markers around reasoning. */
const UNSENT_MARKERS = { usual: 3, withHiddenReasoning: 12 };
/** A server's parser holds back the tags and keys around a tool call. */
const UNSENT_TOKENS_PER_CALL = 48;
/** In prose, at least one token in this many starts a word. */
const TOKENS_PER_WORD = 4;
/** Text that is tokenized again may differ from the generated tokens by this factor. */
const RETOKENIZING = 1.2;
const FEW_BYTES_PER_TOKEN = 3;
/** A first chunk is often the only bundle. If it has no text, nothing shows its size. */
const MOST_IN_EMPTY_FIRST = 8;
/** Few tokens hold more than one word. */
const MOST_WORDS_PER_TOKEN = 1.05;
/** Tokens that nobody saw may have come this much faster than the rest, as before a batch filled. */
const MOST_SPEEDUP = 3;
/** A count is confirmed if this share of it is seen in chunks, or in the text by a tokenizer. */
const CONFIRMED_SHARE = 0.96;

/** The reasoning tokens that the usage counts, and that no delta stands for. */
function countHidden({ usage: { output = 0, reasoning = 0 }, log }: OutputEvidence): number {
  // Reasoning may also arrive as plain content, or as an empty delta for each token.
  const arrived = log.hasReasoning || log.textChunks > output - reasoning + 1 || log.sizes.length >= output - 1;
  const firstCount = log.runningCounts.find(Boolean) ?? reasoning;
  return arrived || firstCount < reasoning ? 0 : Math.min(reasoning, output);
}

/**
 * Hidden reasoning takes time. It came before the first chunk, unless only a later gap has room for it. `excess` is
 * what had no time to be generated at all.
 */
function placeHidden({ sentMs }: OutputEvidence, chunks: TokenChunks, visible: number, hidden: number) {
  const room = hidden > UNSENT_MARKERS.usual ? measureRoom(chunks, visible, sentMs) : undefined;
  if (!room) return { later: 0, excess: 0, isAmbiguous: false };
  const [fitsWait, fitsGap] = [room.inWait >= hidden / 2, room.inGap >= hidden / 2];
  return {
    later: fitsGap && !fitsWait ? Math.min(hidden, Math.round(room.inGap)) : 0,
    excess: Math.max(0, Math.floor(hidden - MOST_SPEEDUP * (room.inWait + room.inGap))),
    isAmbiguous: fitsGap && fitsWait,
  };
}

/** The unsent tokens that a running count puts before the first chunk, as far as that can be true. */
function countBeforeFirst({ usage, sentMs }: OutputEvidence, chunks: TokenChunks): number {
  const { input = 0, output = 0 } = usage;
  const { firstCount, sizes } = chunks;
  // A server may send its final count with every chunk.
  if (firstCount <= 1 || firstCount >= output) return 0;
  const bytes = Math.max(1, sizes[0] ?? 0);
  const includesPrompt = firstCount > Math.max(input, bytes) && firstCount - input <= bytes;
  const { inWait = Number.POSITIVE_INFINITY } = measureRoom(chunks, output - firstCount, sentMs) ?? {};
  const unsent = Math.max(0, firstCount - bytes / FEW_BYTES_PER_TOKEN);
  return includesPrompt ? 0 : Math.min(unsent, MOST_SPEEDUP * inWait);
}

/** A generous upper bound on the tokens that the chunks can hold. */
function computeCapacity(evidence: OutputEvidence, chunks: TokenChunks, hidden: number): number {
  const { log, tokenized } = evidence;
  const markers = hidden > 0 ? UNSENT_MARKERS.withHiddenReasoning : UNSENT_MARKERS.usual;
  const inProse = log.textChunks + TOKENS_PER_WORD * log.innerWordStarts + log.continuationBytes;
  const byText = isProse(log) ? Math.min(log.bytes, inProse) : log.bytes;
  const inText = tokenized === undefined ? byText : Math.max(log.textChunks, RETOKENIZING * tokenized);
  const perStep = isBundled(log)
    ? chunks.sizes.reduce((most, size) => Math.max(most, size), 0) / FEW_BYTES_PER_TOKEN
    : 1;
  // A stream speeds up when its batch empties, so its tail may hold twice the steps that its usual pace suggests.
  const { all, tail } = countSilentSteps(chunks);
  const textlessSteps = chunks.sizes.length - log.textChunks + 1.25 * all + 0.75 * tail;
  const inEmptyFirst = chunks.sizes[0] === 0 && isProse(log) && !isBundled(log) ? MOST_IN_EMPTY_FIRST : 0;
  const beforeFirst = hidden > 0 ? 0 : Math.max(inEmptyFirst, countBeforeFirst(evidence, chunks));
  const inCalls = log.callBytes + UNSENT_TOKENS_PER_CALL * log.toolCalls;
  return inText + inCalls + textlessSteps * Math.max(1, perStep) + beforeFirst + markers;
}

function pickChunks({ log, usage, streamed, finishMs, finishReason }: OutputEvidence, tokens: number): TokenChunks {
  // Without a finish reason, a late end may be the server's own bookkeeping, unless counted tokens have no other place.
  const mayHoldTokens = streamed && (finishReason !== undefined || (usage.output !== undefined && !isBundled(log)));
  return pickTokenChunks(log, streamed ? tokens : 0, mayHoldTokens ? finishMs : undefined);
}

function timeTokens({ log }: OutputEvidence, chunks: TokenChunks, outputTokens: number, hidden = 0, later = 0) {
  const first = countFirstTokens(chunks, log, outputTokens - later, hidden - later);
  const unplaced = outputTokens - later - first - (chunks.timesMs.length - 1);
  const silentTailTokens = unplaced > 0 ? Math.min(unplaced, countSilentSteps(chunks).tail) || undefined : undefined;
  return { silentTailTokens, chunksMs: chunks.timesMs, outputTokens, firstChunkTokens: first > 1 ? first : undefined };
}

/** The fewest deltas that were tokens. A few empty ones may keep the pace by chance. */
function countTokenDeltas(log: StreamLog): number {
  return log.textChunks + Math.floor(0.8 * countPacedEmpties(log));
}

/** By how many tokens the usage exceeds the most that can have arrived. Negative if it is below the fewest. */
function countUnexplained(evidence: OutputEvidence, chunks: TokenChunks, claimed: number, hidden: number): number {
  const { log, askedTokens, streamed, tokenized = 0 } = evidence;
  const visible = claimed - hidden;
  const least = Math.max(
    countTokenDeltas(log),
    Math.floor(log.wordStarts / MOST_WORDS_PER_TOKEN),
    Math.round(tokenized / RETOKENIZING),
  );
  const { reasoning = 0 } = evidence.usage;
  if (claimed < reasoning) return claimed - reasoning;
  if (visible < least - 1) return visible - least;
  const count = chunks.timesMs.length;
  if (!streamed || count === 0 || visible <= count || log.isSummarized) return 0;
  // As many chunks as were asked for, and a count beyond that: it includes the prompt, or the like.
  if (count > 1 && count === askedTokens && visible > askedTokens + 1 && !isBundled(log)) return visible - count;
  return Math.max(0, Math.ceil(visible - computeCapacity(evidence, chunks, hidden)));
}

function reconcileWithUsage(evidence: OutputEvidence, claimed: number): ReconciledOutput {
  const hidden = countHidden(evidence);
  const visible = claimed - hidden;
  const chunks = pickChunks(evidence, visible);
  const { later, excess, isAmbiguous } = placeHidden(evidence, chunks, visible, hidden);
  const seen = Math.max(chunks.timesMs.length, evidence.tokenized ?? 0);
  return {
    ...timeTokens(evidence, chunks, claimed, hidden, later),
    tokenSource: "usage",
    hiddenTokens: hidden || undefined,
    unexplainedTokens: countUnexplained(evidence, chunks, claimed, hidden) || excess || undefined,
    unconfirmed: isAmbiguous || seen < Math.floor(CONFIRMED_SHARE * visible) || undefined,
  };
}

function reconcileWithoutUsage(evidence: OutputEvidence): ReconciledOutput {
  const { log, askedTokens, finishReason, streamed, tokenized } = evidence;
  const chunks = pickChunks(evidence, Math.max(askedTokens, countTokenDeltas(log)));
  const count = chunks.timesMs.length;
  if (finishReason === "length" && count > 0 && count <= askedTokens) {
    // An output that ran to its limit has that many tokens, unless the text is too short or too long for that.
    const isTooLong =
      Math.max((tokenized ?? 0) / RETOKENIZING, log.wordStarts / MOST_WORDS_PER_TOKEN) > askedTokens + 1;
    const fits = count === askedTokens || !streamed || askedTokens <= computeCapacity(evidence, chunks, 0);
    if (fits && !isTooLong) {
      const tokenSource = tokenized === askedTokens ? "tokenizer" : "limit";
      return { ...timeTokens(evidence, chunks, askedTokens), tokenSource };
    }
  }
  const isBundle = streamed ? isBundled(log) : askedTokens > 1;
  // No tokenizer can count tokens that have no text: those of an empty bundle, or of a silence before the finish.
  const textless = (isBundle ? count - log.textChunks : 0) + countSilentSteps(chunks).tail;
  const uncounted = (isBundle && tokenized === undefined) || textless > count / 25 || undefined;
  if (tokenized === undefined || (!isBundle && tokenized <= count))
    return { ...timeTokens(evidence, chunks, count), tokenSource: "chunks", uncounted };
  return { ...timeTokens(evidence, chunks, tokenized), tokenSource: "tokenizer", uncounted };
}

/** Counts and times a response's output tokens, and says where the evidence disagrees. */
export function reconcileOutput(evidence: OutputEvidence): ReconciledOutput {
  const claimed = evidence.usage.output;
  return claimed === undefined ? reconcileWithoutUsage(evidence) : reconcileWithUsage(evidence, claimed);
}

/** Whether a tokenizer would add evidence. It would not if the usage already matches the chunks one for one. */
export function needsTokenizer({ log, usage, streamed }: OutputEvidence): boolean {
  if (log.textChunks === 0) return false;
  return usage.output === undefined || (streamed && (usage.output > log.sizes.length + 1 || isBundled(log)));
}

/** Chinese and Japanese have no spaces. The best tokenizers fit fewer of their characters than this in a token. */
const MOST_CJK_PER_TOKEN = 2.5;
/** `--tokenizer` may name a relative of the server's, whose counts are lower by up to this factor. */
const LEAST_OF_TOKENIZED = 0.7;

/** A lower bound on a prompt's tokens under any tokenizer. `isExact` says that a tokenizer gave its `inputTokens`. */
export function countMinInputTokens({ prompt, inputTokens, turn, fields }: BenchRequest, isExact: boolean): number {
  if (prompt instanceof Int32Array) return prompt.length;
  const text = textsIn(prompt).join(" ");
  const count = (pattern: RegExp) => text.match(pattern)?.length ?? 0;
  const bySpaces = count(/\S+/g) + count(/[\u3040-\u9fff]/g) / MOST_CJK_PER_TOKEN;
  // Code and data may have few spaces, but tokenizers also split between words and numbers.
  const byText = Math.max(bySpaces, count(/\p{L}[\p{L}\p{M}'’]*|\p{N}+/gu));
  // A later turn's `inputTokens` include earlier output that had no text, and so was not sent back.
  // A chat template may render tools in far fewer tokens than their JSON has.
  const byTokenizer = isExact && turn === 0 && !fields?.tools ? LEAST_OF_TOKENIZED * inputTokens : 0;
  return Math.floor(Math.min(inputTokens, Math.max(byText, byTokenizer)));
}
