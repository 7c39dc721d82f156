import type { RequestSpec } from "./request.ts";

export interface Room {
  sessionLen: number;
  blockCount: number;
  blockSize: number;
}

/** Why a request could never run, even alone. */
export function whyUnfit(
  { prompt, minTokens }: Pick<RequestSpec, "prompt" | "minTokens">,
  { sessionLen, blockCount, blockSize }: Room,
): string | undefined {
  const needed = prompt.length + Math.max(1, minTokens);
  const limit =
    needed > sessionLen
      ? `the session length of ${sessionLen}. Shorten it, or raise sessionLen (--session-len)`
      : needed > blockCount * blockSize + 1
        ? `the whole cache of ${blockCount * blockSize} tokens. Shorten it, or raise cacheBlocks (--cache-blocks) ` +
          "or cacheMaxEntryCount (--cache-max-entry-count)"
        : undefined;
  const answer = minTokens > 1 ? `an answer of at least ${minTokens}` : "an answer";
  return limit && `A prompt of ${prompt.length} tokens and ${answer} do not fit ${limit}.`;
}
