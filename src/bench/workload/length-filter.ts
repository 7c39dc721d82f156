import type { DatasetFile } from "../datasets/file.ts";
import { SHAREGPT } from "../datasets/sharegpt.ts";
import type { SkipReason } from "../datasets/skips.ts";
import { DEFAULT_LIMITS, type LengthLimits, type WorkloadOptions } from "./types.ts";

export interface LengthFilter extends LengthLimits {
  minTokens: number;
}

const SHAREGPT_MIN_TOKENS = 4;

/** Only ShareGPT is filtered unasked, as other tools filter it. Any file is held to the context length. */
export function resolveLengthLimits(
  file: DatasetFile,
  options: Pick<WorkloadOptions, keyof LengthLimits | "sessionLen">,
): LengthLimits {
  const defaults = file.layout === SHAREGPT ? DEFAULT_LIMITS : { maxPromptLen: Infinity, maxTotalLen: Infinity };
  return {
    maxPromptLen: options.maxPromptLen ?? defaults.maxPromptLen,
    maxTotalLen: Math.min(options.maxTotalLen ?? defaults.maxTotalLen, options.sessionLen ?? Infinity),
  };
}

export function buildLengthFilter(file: DatasetFile, options: WorkloadOptions): LengthFilter {
  // An estimate can't tell three tokens from four.
  const minTokens = file.layout === SHAREGPT && options.tokenizer ? SHAREGPT_MIN_TOKENS : 0;
  return { ...resolveLengthLimits(file, options), minTokens };
}

export function tooLong(limits: LengthLimits, inputTokens: number, outputTokens: number): SkipReason | undefined {
  if (inputTokens > limits.maxPromptLen) return "prompt-too-long";
  return inputTokens + outputTokens > limits.maxTotalLen ? "total-too-long" : undefined;
}
