import { grouped } from "../words.ts";

const SKIP_REASONS = {
  "no-conversation": 'no "conversations" list, or an empty one',
  "no-prompt": "no field holds a prompt",
  "answer-first": "the model speaks first",
  "no-answer": "no answer follows the first prompt; --max-tokens sends a prompt that stands alone",
  "not-text": "a prompt or a turn is not text",
  "empty-prompt": "the prompt is blank",
  "empty-answer": "the answer is blank",
  "bad-length": "a length is missing, or is not a whole number of tokens",
  "bad-delay": "a delay is not a number from 0",
  "other-route": "its url is a route that llmbench does not measure",
  "no-time": "the row has no time",
  "session-skipped": "the first turn of its session was skipped",
  "no-tokens": "a length is 0, as for a request that failed",
  "prompt-too-short": "the prompt has fewer than 4 tokens",
  "answer-too-short": "the answer has fewer than 4 tokens",
  "prompt-too-long": "the prompt is over --max-prompt-len",
  "total-too-long": "prompt and answer are over --max-total-len or the context length",
} as const;

export type SkipReason = keyof typeof SKIP_REASONS;
export type SkipCounts = Partial<Record<SkipReason, number>>;

export function countSkip(counts: SkipCounts, reason: SkipReason): void {
  counts[reason] = (counts[reason] ?? 0) + 1;
}

/** One line a reason, commonest first. */
export function describeSkips(counts: SkipCounts): string[] {
  return (Object.entries(counts) as [SkipReason, number][])
    .sort(([, a], [, b]) => b - a)
    .map(([reason, count]) => `  ${grouped(count)} ${reason}: ${SKIP_REASONS[reason]}`);
}
