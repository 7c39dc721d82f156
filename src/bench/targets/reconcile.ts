// Reconciles what a request asked for, what arrived, and what the server claimed.
import type { RequestRecord, TokenCounts } from "../record.ts";
import type { BenchRequest } from "../workload/types.ts";
import type { Usage } from "./protocol.ts";
import type { StreamLog } from "./stream-log.ts";
import {
  countFirstTokens,
  countPacedEmpties,
  countSilentSteps,
  isBundled,
  isProse,
  pickTokenChunks,
  type TokenChunks,
} from "./token-timing.ts";

/** All that is known of one response's output. It is plain data, since the tokenizer runs on another thread. */
export interface OutputEvidence {
  askedTokens: number;
  streamed: boolean;
  log: StreamLog;
  usage: Usage<number>;
  finishReason: string | undefined;
  finishMs: number | undefined;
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
    | "uncounted"
  >;

/** Servers count a few tokens that they never send, such as the markers around reasoning. */
const UNSENT_MARKERS = { usual: 3, withHiddenReasoning: 12 };
/** In prose, at least one token in this many starts a word. */
const TOKENS_PER_WORD = 4;
/** Text that is tokenized again may differ from the generated tokens by this factor. */
const RETOKENIZING = 1.2;

/** The reasoning tokens that the usage counts, and that no delta stands for. */
function countHidden({ usage: { output = 0, reasoning = 0 }, log }: OutputEvidence): number {
  // Reasoning may also arrive as plain content, or as an empty delta for each token.
  const arrived = log.hasReasoning || log.textChunks > output - reasoning + 1 || log.sizes.length >= output - 1;
  const firstCount = log.runningCounts.find(Boolean) ?? reasoning;
  return arrived || firstCount < reasoning ? 0 : Math.min(reasoning, output);
}

/** A generous upper bound on the tokens that the chunks can hold. */
function computeCapacity({ log, usage, tokenized }: OutputEvidence, chunks: TokenChunks, hidden: number): number {
  const markers = hidden > 0 ? UNSENT_MARKERS.withHiddenReasoning : UNSENT_MARKERS.usual;
  const inProse = log.textChunks + TOKENS_PER_WORD * log.innerWordStarts + log.continuationBytes;
  const byText = isProse(log) ? Math.min(log.bytes, inProse) : log.bytes;
  const inText = tokenized === undefined ? byText : Math.max(log.textChunks, RETOKENIZING * tokenized);
  const perStep = isBundled(log) ? chunks.sizes.reduce((most, size) => Math.max(most, size), 0) / 3 : 1;
  // A stream speeds up when its batch empties, so its tail may hold twice the steps that its usual pace suggests.
  const { all, tail } = countSilentSteps(chunks);
  const textlessSteps = chunks.sizes.length - log.textChunks + 1.25 * all + 0.75 * tail;
  // A running count accounts for whatever was generated before the first chunk.
  const beforeFirst = chunks.firstCount < (usage.output ?? 0) ? Math.max(0, chunks.firstCount - hidden - 1) : 0;
  return inText + textlessSteps * Math.max(1, perStep) + beforeFirst + markers;
}

function pickChunks({ log, usage, streamed, finishMs, finishReason }: OutputEvidence, tokens: number): TokenChunks {
  // Without a finish reason, a late end may be the server's own bookkeeping, unless counted tokens have no other place.
  const mayHoldTokens = streamed && (finishReason !== undefined || (usage.output !== undefined && !isBundled(log)));
  return pickTokenChunks(log, streamed ? tokens : 0, mayHoldTokens ? finishMs : undefined);
}

function timeTokens({ log }: OutputEvidence, chunks: TokenChunks, outputTokens: number, hidden = 0) {
  const first = countFirstTokens(chunks, log, outputTokens, hidden);
  const unplaced = outputTokens - first - (chunks.timesMs.length - 1);
  const silentTailTokens = unplaced > 0 ? Math.min(unplaced, countSilentSteps(chunks).tail) || undefined : undefined;
  return { silentTailTokens, chunksMs: chunks.timesMs, outputTokens, firstChunkTokens: first > 1 ? first : undefined };
}

/** By how many tokens the usage exceeds the most that can have arrived. Negative if it is below the fewest. */
function countUnexplained(evidence: OutputEvidence, chunks: TokenChunks, claimed: number, hidden: number): number {
  const { log, askedTokens, streamed, tokenized = 0 } = evidence;
  const visible = claimed - hidden;
  const least = Math.max(
    log.textChunks + Math.floor(0.8 * countPacedEmpties(log)),
    Math.floor(log.wordStarts / RETOKENIZING),
    Math.floor(tokenized / RETOKENIZING),
  );
  if (claimed < least - 1) return claimed - least;
  const count = chunks.timesMs.length;
  if (!streamed || count === 0 || visible <= count) return 0;
  // As many chunks as were asked for, and a count beyond that: it includes the prompt, or the like.
  if (count > 1 && count === askedTokens && visible > askedTokens + 1 && !isBundled(log)) return visible - count;
  return Math.max(0, Math.ceil(visible - computeCapacity(evidence, chunks, hidden)));
}

function reconcileWithUsage(evidence: OutputEvidence, claimed: number): ReconciledOutput {
  const hidden = countHidden(evidence);
  const chunks = pickChunks(evidence, claimed - hidden);
  return {
    ...timeTokens(evidence, chunks, claimed, hidden),
    tokenSource: "usage",
    hiddenTokens: hidden || undefined,
    unexplainedTokens: countUnexplained(evidence, chunks, claimed, hidden) || undefined,
  };
}

function reconcileWithoutUsage(evidence: OutputEvidence): ReconciledOutput {
  const { log, askedTokens, finishReason, streamed, tokenized } = evidence;
  const chunks = pickChunks(evidence, askedTokens);
  const count = chunks.timesMs.length;
  if (finishReason === "length" && count > 0 && count <= askedTokens) {
    // An output that ran to its limit has that many tokens, unless the text is too short or too long for that.
    const isTooLong = (tokenized ?? log.wordStarts) > RETOKENIZING * askedTokens + 1;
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
export function countMinInputTokens({ prompt, inputTokens, turn }: BenchRequest, isExact: boolean): number {
  if (prompt instanceof Int32Array) return prompt.length;
  const text = typeof prompt === "string" ? prompt : prompt.map(({ content }) => content).join(" ");
  const count = (pattern: RegExp) => text.match(pattern)?.length ?? 0;
  const byText = count(/\S+/g) + count(/[\u3040-\u9fff]/g) / MOST_CJK_PER_TOKEN;
  // A later turn's `inputTokens` include earlier output that had no text, and so was not sent back.
  const byTokenizer = isExact && turn === 0 ? LEAST_OF_TOKENIZED * inputTokens : 0;
  return Math.floor(Math.min(inputTokens, Math.max(byText, byTokenizer)));
}
