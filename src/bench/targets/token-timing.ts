// A delta is not a token: it may hold none, one or several. This works out when a stream's tokens arrived.
import type { StreamLog } from "./stream-log.ts";

/** The deltas that carried tokens. */
export interface TokenChunks {
  timesMs: number[];
  sizes: number[];
  /** The server's running count at the first of them, or 0 where it gave none. */
  firstCount: number;
}

/** Deltas that are closer than this came in one read or one flush, not from two decode steps. */
const SAME_FLUSH_MS = 0.1;
/** A gap of this many usual gaps may hide decode steps whose tokens were not sent. */
const LONG_GAP = 1.6;
/** A longer gap between two chunks is a stall. Partial UTF-8 and markers are only a few tokens long. */
const MOST_UNSENT_STEPS = 8;
const LEAST_PACED_CHUNKS = 4;
/** A tool call whose name and arguments come within this time was sent whole. */
const WHOLE_CALL_MS = 1;
const TYPICAL_BYTES_PER_TOKEN = 4.2;
const TYPICAL_TOKENS_PER_WORD = 1.3;
/** The standard deviation of a token's length, as a share of the mean. */
const TOKEN_LENGTH_SPREAD = 0.5;

const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
const clamp = (value: number, least: number, most: number) => Math.max(least, Math.min(most, value));
const listGaps = (timesMs: number[]) => timesMs.slice(1).map((ms, at) => ms - (timesMs[at] as number));

/** The time between decode steps, at a quantile. Undefined if all the deltas came at once. */
function measureStepMs(timesMs: number[], quantile = 0.5): number | undefined {
  const gaps = listGaps(timesMs).filter((gap) => gap >= SAME_FLUSH_MS);
  return gaps.sort((a, b) => a - b)[Math.floor((gaps.length - 1) * quantile)];
}

/**
 * How many decode steps fit in the stream's long gaps, since some servers send nothing for a token with no text. `tail`
 * counts those before an empty last chunk: under `ignore_eos`, a model may repeat its end token up to the limit.
 */
export function countSilentSteps({ timesMs, sizes }: TokenChunks): { all: number; tail: number } {
  const stepMs = measureStepMs(timesMs) ?? Number.POSITIVE_INFINITY;
  const steps = listGaps(timesMs).map((gap) => (gap > LONG_GAP * stepMs ? Math.round(gap / stepMs - 1) : 0));
  const tail = sizes.at(-1) === 0 ? (steps.pop() ?? 0) : 0;
  return { all: tail + sum(steps.filter((count) => count <= MOST_UNSENT_STEPS)), tail };
}

/**
 * How many tokens fit, at the stream's own pace, in the wait for its first chunk and in its longest gap. Undefined if
 * the stream is too short to have a pace.
 */
export function measureRoom({ timesMs }: TokenChunks, tokens: number, sentMs: number) {
  const stepMs = timesMs.length < LEAST_PACED_CHUNKS ? undefined : measureStepMs(timesMs);
  if (stepMs === undefined) return undefined;
  const tokenMs = stepMs / Math.max(1, tokens / timesMs.length);
  const longestGapMs = listGaps(timesMs).reduce((most, gap) => Math.max(most, gap));
  return { inWait: ((timesMs[0] as number) - sentMs) / tokenMs, inGap: (longestGapMs - stepMs) / tokenMs };
}

/** Whether the text is words with spaces between, so that a chunk of several tokens would show it. */
export function isProse({ wordStarts, bytes }: StreamLog): boolean {
  return wordStarts > 0 && wordStarts >= bytes / 10;
}

/** Whether the text shows that chunks hold more than one token. */
export function isBundled({ innerWordStarts, textChunks, bytes, sizes, runningCounts }: StreamLog): boolean {
  const firstTextBytes = sizes[runningCounts.length - 1] ?? 0;
  return (
    innerWordStarts > 0.01 * textChunks ||
    bytes > 2 * TYPICAL_BYTES_PER_TOKEN * textChunks ||
    firstTextBytes > 5 * TYPICAL_BYTES_PER_TOKEN
  );
}

/** How many empty deltas came a decode step from those on either side, as tokens do and keep-alives do not. */
export function countPacedEmpties({ timesMs, sizes, textChunks }: StreamLog): number {
  if (textChunks === sizes.length) return 0;
  const stepMs = measureStepMs(timesMs.filter((_, at) => (sizes[at] as number) > 0)) ?? 0;
  const gaps = listGaps(timesMs);
  const isApart = (gap = stepMs) => gap > stepMs / LONG_GAP;
  return gaps.filter((gap, at) => sizes[at] === 0 && isApart(gaps[at - 1]) && isApart(gap) && gap < 1.3 * stepMs)
    .length;
}

/** Keep-alives come on a timer, which shows as equal gaps that are longer than a decode step. */
function countKeepAlives(gaps: number[], slowStepMs: number): number {
  const [periodMs = 0] = gaps;
  if (periodMs <= (gaps.length > 1 ? 1.1 : LONG_GAP) * slowStepMs) return 0;
  const offBeat = gaps.findIndex((gap) => Math.abs(gap / periodMs - 1) > 0.03);
  if (offBeat === 1) return 0;
  return 1 + (offBeat < 0 ? gaps.length : offBeat);
}

/** Empty deltas before the first text are tokens if they keep the stream's pace. Otherwise they are keep-alives. */
function findFirstToken({ timesMs, runningCounts, textChunks }: StreamLog, spareTokens: number): number {
  const counted = runningCounts.findIndex((count) => count > 0);
  if (counted >= 0) return counted;
  const firstText = textChunks > 0 ? runningCounts.length - 1 : 0;
  if (firstText === 0) return 0;
  const slowStepMs = measureStepMs(timesMs.slice(firstText), 0.9) ?? measureStepMs(timesMs) ?? 0;
  const gaps = listGaps(timesMs.slice(0, firstText + 1));
  const keepAlives = countKeepAlives(gaps.slice(0, -1), slowStepMs);
  if (firstText - keepAlives > 1 && firstText - keepAlives === spareTokens) return keepAlives;
  let first = firstText;
  const earliest = Math.max(keepAlives, firstText - spareTokens);
  const isShort = (gap = Number.POSITIVE_INFINITY) => gap <= LONG_GAP * slowStepMs;
  // A long gap is a stall among the tokens if those before it kept the pace.
  const isStall = (at: number) => [1, 2, 3].every((back) => isShort(gaps[at - back]));
  while (first > earliest && (isShort(gaps[first - 1]) || isStall(first - 1))) first--;
  return first;
}

/**
 * Picks the deltas that carried tokens: each with text, and as many empty ones as `tokens` leaves room for. Special
 * tokens and partial UTF-8 have no text. The finish event, at `finishMs`, counts if it came a decode step later.
 */
export function pickTokenChunks(log: StreamLog, tokens: number, finishMs: number | undefined): TokenChunks {
  const { timesMs, sizes, runningCounts, textChunks } = log;
  let spare = tokens - textChunks;
  if (spare <= 0 && textChunks === sizes.length) return { timesMs, sizes, firstCount: runningCounts[0] ?? 0 };

  const lastMs = timesMs.at(-1);
  // The last bundle may hold a single token.
  const leastStepMs = () => Math.max(1, (measureStepMs(timesMs) ?? 0) / (isBundled(log) ? 8 : 2));
  const finishHasToken =
    finishMs !== undefined && spare > 0 && (lastMs === undefined ? tokens === 1 : finishMs - lastMs > leastStepMs());
  if (finishHasToken) spare--;
  const laterEmpties = sizes.length - textChunks - (textChunks > 0 ? runningCounts.length - 1 : 0);
  const first = findFirstToken(log, spare - laterEmpties);

  // If there are more empty deltas than tokens, the last ones are kept, since they decide when the output ended.
  const kept: number[] = [];
  for (let at = sizes.length - 1; at >= first; at--) if ((sizes[at] as number) > 0 || spare-- > 0) kept.push(at);
  kept.reverse();
  return {
    timesMs: [...kept.map((at) => timesMs[at] as number), ...(finishHasToken ? [finishMs] : [])],
    sizes: [...kept.map((at) => sizes[at] as number), ...(finishHasToken ? [0] : [])],
    firstCount: runningCounts[kept[0] ?? 0] ?? 0,
  };
}

/** How many chunks arrived together with the first, as when a server or proxy holds back the start of a stream. */
function countFirstFlush(timesMs: number[]): number {
  const meanGapMs = ((timesMs.at(-1) as number) - (timesMs[0] as number)) / (timesMs.length - 1);
  let count = 1;
  while ((timesMs[count] as number) - (timesMs[count - 1] as number) < Math.min(0.5, meanGapMs / 20)) count++;
  return count;
}

/**
 * Estimates the tokens in the first `flush` chunks from their share of the text. Token lengths vary, so the estimate is
 * snapped to the likeliest way that servers bundle: not in the first chunk, evenly, or only in the first chunk.
 */
function estimateFromText(chunks: TokenChunks, log: StreamLog, tokens: number, flush: number): number {
  const { sizes } = chunks;
  const most = flush + tokens - sizes.length;
  const emptyChunks = sizes.length - log.textChunks;
  const textless = (emptyChunks + countSilentSteps(chunks).all) * (tokens / sizes.length);
  const bytesPerToken = clamp(
    TYPICAL_BYTES_PER_TOKEN,
    log.bytes / (tokens - emptyChunks),
    log.bytes / Math.max(log.textChunks, tokens - textless),
  );
  // The last chunk holds only what was left over.
  const full = sizes.filter(Boolean).slice(0, Math.max(1, log.textChunks - 1));
  const perChunk = Math.round(sum(full) / full.length / bytesPerToken);
  const [firstSize = 0] = sizes;
  const startsAlone = flush > 1 && firstSize > 0 && firstSize < (bytesPerToken * (1 + perChunk)) / 2;
  const even = clamp((flush - 1) * perChunk + (startsAlone ? 1 : perChunk), flush, most);
  if (firstSize === 0) return even;

  const estimate = sum(sizes.slice(0, flush)) / bytesPerToken;
  const deviations = (count: number) => Math.abs(estimate - count) / (TOKEN_LENGTH_SPREAD * Math.sqrt(count));
  const cost = (count: number) => deviations(count) ** 2 + Math.log(count);
  // A word that starts inside a later chunk shows that the first is not the only bundle.
  const isOnlyBundle = flush > 1 || log.innerWordStarts === log.firstInnerWordStarts;
  const candidates = [flush, even, ...(isOnlyBundle ? [most] : [])].filter(
    (count) => count > Math.min(log.firstInnerWordStarts, most - 1),
  );
  if (candidates.length === 0) return clamp(Math.round(estimate), flush, most);
  const likeliest = candidates.reduce((best, count) => (cost(count) < cost(best) ? count : best));
  return deviations(likeliest) <= 3 ? likeliest : clamp(Math.round(estimate), flush, most);
}

/** How many of the stream's `tokens` came in its first `flush` chunks, or were generated before them. */
function estimateFirstTokens(chunks: TokenChunks, log: StreamLog, tokens: number, flush: number): number {
  const surplus = tokens - chunks.sizes.length;
  if (surplus <= 0) return Math.min(flush, tokens);
  if (log.textChunks === 0) return flush * Math.round(tokens / chunks.sizes.length);
  if (!isProse(log) || log.toolCalls > 0 || log.innerWordStarts > log.firstInnerWordStarts)
    return estimateFromText(chunks, log, tokens, flush);
  // Each later chunk is one token. Unless long gaps explain it, the surplus came with the first chunk or before it.
  const unsent = countSilentSteps(chunks).all + log.continuationBytes;
  const inFirstText = Math.round(TYPICAL_TOKENS_PER_WORD * log.firstInnerWordStarts);
  const left = surplus - unsent;
  return flush + clamp(unsent > left / 2 ? inFirstText : left, Math.min(surplus, log.firstInnerWordStarts), surplus);
}

/**
 * The same for an output that is only tool calls. A parser holds back a call's opening tags, or the whole call, so the
 * first chunk stands for tokens that have no text. Undefined where the chunks do not show how many.
 */
function countFirstCallTokens({ timesMs, sizes }: TokenChunks, tokens: number): number | undefined {
  const sinceFirstMs = (at: number) => (timesMs[at] as number) - (timesMs[0] as number);
  const lastText = sizes.findLastIndex(Boolean);
  if (sinceFirstMs(lastText) < WHOLE_CALL_MS) return tokens - (sizes.length - 1 - lastText);
  const stepMs = measureStepMs(timesMs);
  const isTokenByToken = sizes.length >= LEAST_PACED_CHUNKS && sum(sizes) < 2 * TYPICAL_BYTES_PER_TOKEN * sizes.length;
  if (stepMs === undefined || !isTokenByToken) return undefined;
  const later = Math.max(sizes.length - 1, Math.round(sinceFirstMs(sizes.length - 1) / stepMs));
  return Math.max(1, tokens - later);
}

/** How many of the output's `tokens` had been generated when its first chunk arrived. TPOT is over the rest. */
export function countFirstTokens(chunks: TokenChunks, log: StreamLog, tokens: number, hidden: number): number {
  const { timesMs, firstCount } = chunks;
  const later = timesMs.length - 1;
  if (later < 1) return tokens;
  const flush = countFirstFlush(timesMs);
  // A running count is exact, unless the server sends its final count with every chunk.
  if (firstCount > hidden && firstCount <= tokens - later)
    return firstCount + Math.round(((flush - 1) * (tokens - firstCount)) / later);
  const inCall = log.toolCalls > 0 && log.callBytes === log.bytes ? countFirstCallTokens(chunks, tokens) : undefined;
  if (inCall !== undefined) return inCall;
  return hidden + estimateFirstTokens(chunks, log, tokens - hidden, flush);
}
