import type { ProgressListener } from "../../progress.ts";

/** What the harness needs of a tokenizer. */
export interface BenchTokenizer {
  encode(text: string, options?: { addSpecialTokens?: boolean }): Promise<Int32Array>;
  readonly vocabSize: number;
  readonly specialTokenIds: Iterable<number>;
}

export interface BenchRequest {
  /** Its place in the workload. */
  index: number;
  promptIds: Int32Array;
  /** The exact length to generate. */
  outputTokens: number;
}

/** Requests are made on demand, so a long run need not hold them, and any slice can be taken. */
export interface Workload {
  count: number;
  requestAt(index: number): BenchRequest;
  /** Equal for workloads that send the same prompts and ask for the same lengths, in the same order. */
  fingerprint: string;
  /** Requests whose prompt an earlier one also has. */
  repeatedPrompts: number;
  /** What the user should hear about how the workload differs from what they may expect. */
  notices: string[];
}

export interface LengthLimits {
  maxPromptLen: number;
  maxTotalLen: number;
}

export interface WorkloadOptions extends Partial<LengthLimits> {
  /** Shapes can do without. */
  tokenizer: BenchTokenizer | undefined;
  vocabSize: number;
  sessionLen: number;
  /** Default: 5,000, or as many as the dataset has if that is fewer. */
  count?: number;
  seed?: number;
  shuffle?: boolean;
  /** Go through the dataset again, if `count` needs it. */
  repeat?: boolean;
  onProgress?: ProgressListener;
}

export const DEFAULT_COUNT = 5000;
export const DEFAULT_LIMITS: LengthLimits = { maxPromptLen: 1024, maxTotalLen: 2048 };
