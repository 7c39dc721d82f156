import type { ProgressListener } from "../../progress.ts";
import { type DatasetFile, readExchanges } from "../datasets/file.ts";
import type { Exchange } from "../datasets/sharegpt.ts";
import { countSkip, type SkipCounts, type SkipReason } from "../datasets/skips.ts";
import type { BenchTokenizer, LengthLimits } from "./types.ts";

export interface TokenizedExchange {
  promptIds: Int32Array;
  outputTokens: number;
}

const MIN_TOKENS = 4;

export async function tokenizeWithin(
  limits: LengthLimits,
  tokenizer: BenchTokenizer,
  exchange: Exchange,
): Promise<TokenizedExchange | SkipReason> {
  const promptIds = await tokenizer.encode(exchange.prompt, { addSpecialTokens: true });
  if (promptIds.length < MIN_TOKENS) return "prompt-too-short";
  if (promptIds.length > limits.maxPromptLen) return "prompt-too-long";
  const outputTokens = (await tokenizer.encode(exchange.answer, { addSpecialTokens: false })).length;
  if (outputTokens < MIN_TOKENS) return "answer-too-short";
  if (promptIds.length + outputTokens > limits.maxTotalLen) return "total-too-long";
  return { promptIds, outputTokens };
}

/** The file's skipped records, with those that the length filter drops. It tokenizes every exchange. */
export async function skipsWithLengths(
  file: DatasetFile,
  limits: LengthLimits,
  tokenizer: BenchTokenizer,
  onProgress: ProgressListener,
): Promise<SkipCounts> {
  const skipped = { ...file.skipped };
  const total = file.exchanges.length;
  let done = 0;
  for await (const exchange of readExchanges(file.name, file.exchanges)) {
    const tokenized = await tokenizeWithin(limits, tokenizer, exchange);
    if (typeof tokenized === "string") countSkip(skipped, tokenized);
    onProgress({ label: "Tokenizing", done: ++done, total, unit: "steps", finished: done === total });
  }
  return skipped;
}
