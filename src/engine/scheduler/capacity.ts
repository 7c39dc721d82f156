import type { RequestSpec } from "./request.ts";

export interface Capacity {
  sessionLen: number;
  blockCount: number;
  blockSize: number;
  maxBatchSize: number;
  numTokensPerIter?: number | undefined;
}

type Demand = Pick<RequestSpec, "prompt" | "minTokens" | "beams">;

/** The most sequences that run at once. Each needs a token of every step. */
export function batchSlots({ maxBatchSize, numTokensPerIter = maxBatchSize }: Capacity): number {
  return Math.min(maxBatchSize, numTokensPerIter);
}

/** The longest answer that an empty pool holds. At worst, beams share only the prompt's full blocks. */
export function cacheOutputCapacity({ prompt, beams }: Demand, { blockCount, blockSize }: Capacity): number {
  const shared = Math.min(Math.floor(prompt.length / blockSize), blockCount);
  const blocksEach = shared + Math.floor((blockCount - shared) / (beams?.width ?? 1));
  // The last token of an answer is never run, so it needs no place in the cache.
  return blocksEach * blockSize + 1 - prompt.length;
}

export function outputCapacity(demand: Demand, capacity: Capacity): number {
  return Math.min(capacity.sessionLen - demand.prompt.length, cacheOutputCapacity(demand, capacity));
}

/** Why a request could never run, even alone. */
export function whyUnfit(demand: Demand, capacity: Capacity): string | undefined {
  const { prompt, minTokens, beams } = demand;
  const { sessionLen, blockCount, blockSize, maxBatchSize } = capacity;
  if (beams && beams.width > batchSlots(capacity)) {
    const option =
      beams.width > maxBatchSize ? "maxBatchSize (--max-batch-size)" : "numTokensPerIter (--num-tokens-per-iter)";
    return `${beams.width} beams do not fit a step of ${batchSlots(capacity)} sequences. Use fewer, or raise ${option}.`;
  }
  const least = Math.max(1, minTokens);
  const less = beams ? "Shorten it, use fewer beams" : "Shorten it";
  const limit =
    prompt.length + least > sessionLen
      ? `the session length of ${sessionLen}. Shorten it, or raise sessionLen (--session-len)`
      : least > cacheOutputCapacity(demand, capacity)
        ? `the whole cache of ${blockCount * blockSize} tokens. ${less}, or raise cacheBlocks (--cache-blocks) ` +
          "or cacheMaxEntryCount (--cache-max-entry-count)"
        : undefined;
  const answer = `${beams ? `${beams.width} beams` : "an answer"}${minTokens > 1 ? ` of at least ${minTokens}` : ""}`;
  return limit && `A prompt of ${prompt.length} tokens and ${answer} do not fit ${limit}.`;
}
