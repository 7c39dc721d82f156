import type { RequestRecord } from "../record.ts";

/** How an answer's chunks came. */
export interface Delivery {
  /** The tokens that were sent, as well as that is known. */
  tokens: number;
  longestGapMs: number;
  /**
   * `whole` and `clumps` were buffered on the way. `unknown` means too few chunks to say, or that this client delayed
   * them.
   */
  kind: "steady" | "whole" | "clumps" | "unknown";
}

/** Speculative decoding gives a few tokens at a step, so fewer than this at once prove nothing. */
const MIN_BUFFERED_TOKENS = 5;
/** No model makes one stream's tokens this close together. */
const INSTANT_MS = 0.1;
const INSTANT_ANSWER_MS = 1;
/** A proxy that writes held events one by one takes up to this long over each. */
const HURRIED_MS = 0.5;
const MIN_CLUMPED_GAPS = 20;
const CLUMPED_SHARE = 0.9;

/** The answer came in one piece and nobody counted its tokens, so its count of 1 says nothing. */
export function isOneUncountedChunk({
  tokenSource,
  chunksMs,
  askedTokens,
  finishReason = "length",
  run,
}: RequestRecord): boolean {
  const mayBeLonger = askedTokens > 1 && (finishReason === "length" || run.streamed === false);
  return tokenSource === "chunks" && chunksMs.length === 1 && mayBeLonger;
}

/** A server's parser may hold a tool call back until it is complete. That is neither buffering nor a pause. */
export function holdsToolCall({ toolCalls, outputTokens, hiddenTokens = 0, chunksMs }: RequestRecord): boolean {
  return toolCalls !== undefined && outputTokens - hiddenTokens - chunksMs.length >= MIN_BUFFERED_TOKENS - 1;
}

export function classifyDelivery(record: RequestRecord): Delivery {
  const { chunksMs, sentMs, outputTokens, askedTokens, hiddenTokens = 0, tokenSource, lag } = record;
  const gaps = chunksMs.length - 1;
  const tokens = isOneUncountedChunk(record) ? askedTokens : outputTokens - hiddenTokens;
  let longestGapMs = 0;
  let instantGaps = 0;
  for (let chunk = 1; chunk <= gaps; chunk++) {
    const gapMs = (chunksMs[chunk] as number) - (chunksMs[chunk - 1] as number);
    if (gapMs > longestGapMs) longestGapMs = gapMs;
    if (gapMs < INSTANT_MS) instantGaps++;
  }
  const delivery = (kind: Delivery["kind"]) => ({ tokens, longestGapMs, kind });
  if (gaps < 0 || record.run.streamed === false || lag?.suspendedMs) return delivery("unknown");
  if (tokenSource !== "engine" && tokens >= MIN_BUFFERED_TOKENS) {
    const waitMs = (chunksMs[0] as number) - sentMs;
    const spanMs = (chunksMs[gaps] as number) - (chunksMs[0] as number);
    const isInstant = spanMs < Math.max(INSTANT_ANSWER_MS, INSTANT_MS * tokens) && spanMs < waitMs / 10;
    if (isInstant || (spanMs < HURRIED_MS * gaps && spanMs < waitMs / 25))
      return delivery((lag?.firstReadMs ?? 0) < waitMs / 4 ? "whole" : "unknown");
    if (gaps >= MIN_CLUMPED_GAPS && instantGaps >= CLUMPED_SHARE * gaps && longestGapMs > 50 * INSTANT_MS)
      return delivery((lag?.worstReadMs ?? 0) < longestGapMs / 4 ? "clumps" : "unknown");
  }
  return delivery(gaps > 0 ? "steady" : "unknown");
}
