import type { Fields } from "../../json.ts";
import type { ProgressListener } from "../../progress.ts";
import type { Api, PromptForm } from "../apis.ts";
import type { Inputs, Message } from "../datasets/conversation.ts";
import type { SkipCounts } from "../datasets/skips.ts";
import type { ReadingOptions } from "../datasets/source.ts";

/** What the harness needs of a tokenizer. */
export interface BenchTokenizer {
  encode(text: string, options?: { addSpecialTokens?: boolean }): Promise<Int32Array>;
  readonly vocabSize: number;
  readonly specialTokenIds: Iterable<number>;
  /** Token `id` is `bytes` from `offsets[id]` to `offsets[id + 1]`. */
  readonly vocabulary?: { bytes: Uint8Array; offsets: Uint32Array };
}

/**
 * A prompt has the form that `WorkloadOptions.form` asked for, unless its record names an API. Then it has that API's
 * form: text for `completions`, inputs for `embeddings` and `rerank`, and messages for the others.
 */
export type BenchPrompt = Int32Array | string | Message[] | Inputs;

export interface BenchRequest {
  /** Its place in the workload. The turns of a conversation share one, and a warm-up's is negative. */
  index: number;
  /** Its place in its conversation, from 0. */
  turn: number;
  prompt: BenchPrompt;
  /** Without a chat template's own tokens. An estimate unless the workload has `exactLengths`. */
  inputTokens: number;
  /** The length to ask for. 0 for inputs. */
  outputTokens: number;
  /** When a trace has it arrive, in milliseconds from the run's start, with the speed applied. It never falls. */
  arrivalMs?: number;
  /** Think time: how long to wait after the previous turn has ended, with the speed applied. */
  delayMs?: number;
  /** The API that the record was written for. Absent means any. */
  api?: Api;
  /**
   * The record's own request fields, such as `model` and `tools`, as `api` spells them (OpenAI chat by default). The
   * prompt, the output limit and `stream` are not among them.
   */
  fields?: Fields;
  /** The subagent that sends it, from 1. */
  agent?: number;
  /** The leading tokens of `inputTokens` that an earlier request of the run also had. */
  cacheableTokens?: number;
  /** More tokens that a cache may hit on, depending on its block size and the template. Such hits are no warm cache. */
  mayHitTokens?: number;
  /** Set by the driver: the client hangs up after so many chunks. */
  cancelAfterChunks?: number;
  /** Set by `--verify`: the request is greedy, adds these fields, and its answer is kept. */
  greedy?: Fields;
}

/** What one turn adds to its conversation. */
export interface TurnSpec extends Omit<BenchRequest, "index" | "turn" | "prompt"> {
  /** Where prompts are messages, a string is what the user says. */
  content: BenchPrompt;
  /** A later turn whose content is its whole prompt, with no earlier turn before it. */
  standsAlone?: boolean;
  /** Its content starts with a recorded tool call, which takes the place of the server's last answer. */
  followsToolCall?: boolean;
}

/** A warm-up request has a negative index, and borrows the lengths of the timed request that this returns. */
export const toRunIndex = (index: number) => (index < 0 ? -1 - index : index);

/** What the target answered, for the next turn to follow. */
export interface PreviousResponse {
  /** The answer, without its reasoning. */
  text: string;
  /** The assistant's message with its tool calls, as OpenAI chat spells it. Default: `text` as its content. */
  message?: Message | undefined;
  outputTokens: number;
  /** Those of `outputTokens` that were reasoning, which the next turn leaves out. */
  reasoningTokens?: number | undefined;
  /** Needed where prompts are ids. */
  tokenIds?: ArrayLike<number>;
}

/** What occurs in a workload's requests, so that a target can refuse what it can't carry. */
export interface WorkloadUses {
  /** Those that records name. */
  apis: Api[];
  /** The keys of `BenchRequest.fields`. */
  fields: string[];
  /** The types of content parts, such as `image_url`, and `tool_calls` if a message has those. */
  parts: string[];
  models: string[];
}

/** What is known of a workload before any request is made. */
export interface WorkloadFacts {
  /** How many indices there are: requests, or conversations if `multiTurn`. Infinity if only time ends the run. */
  count: number;
  /** `count`, with the later turns. */
  requestCount: number;
  /** Some requests have a next turn, so the target must keep the text of its answers. */
  multiTurn: boolean;
  /** Every first turn has an `arrivalMs`. */
  timed: boolean;
  /** Lengths were counted by a tokenizer, not estimated. */
  exactLengths: boolean;
  /** Prompts share prefixes on purpose, so hits in a prefix cache are no fault of the run. */
  expectsCacheHits: boolean;
  /** Equal for workloads that send the same prompts, cache busting aside, and ask for the same lengths in order. */
  fingerprint: string;
  /** Requests whose prompt an earlier one also has, cache busting aside. */
  repeatedPrompts: number;
  /** The records that could not be sent. Lengths are checked only in those that were drawn. */
  skipped: SkipCounts;
  /** What the user should hear about how the workload differs from what they may expect. */
  notices: string[];
  uses: WorkloadUses;
  /** How the requests depart from the dataset, in sentences. Any of them makes the run `workload-changed`. */
  changes: string[];
}

/** A request of an agent session. Its prompt holds no earlier answer, so steps may run side by side. */
export interface Step {
  /** The earlier steps that must end first. */
  after: number[];
  /** From the end of the last of them, or from the start of the session. */
  delayMs: number;
  /** From the start of the session: it is sent no sooner. */
  offsetMs?: number;
  request(): BenchRequest;
}

/** Each request is a pure function of its index, made on demand: a long run need not hold them. */
export interface Workload extends WorkloadFacts {
  /** The first turn of conversation `index`. */
  requestAt(index: number): BenchRequest;
  /** The turn that follows `request`, with `answer` in its history. Undefined after the last. */
  nextTurn(request: BenchRequest, answer: PreviousResponse): BenchRequest | undefined;
  /** The requests of an agent session, in place of `nextTurn`. Undefined for any other conversation. */
  stepsAt?(index: number): Step[] | undefined;
  /** For a check or a warm-up, with any index from 0: like the run's requests, but sharing no prefix with any other. */
  warmUpAt(index: number): BenchRequest;
}

export interface LengthLimits {
  maxPromptLen: number;
  maxTotalLen: number;
}

export interface WorkloadOptions extends Partial<LengthLimits>, Pick<ReadingOptions, "imageDir" | "timeUnit"> {
  /** Default: ids, which need a tokenizer for a file, and `vocabSize` or a tokenizer for a synthetic dataset. */
  form?: PromptForm;
  /** The target's API. With the form `inputs`, `rerank` gives each request a query. */
  api?: Api | undefined;
  /** With the form `inputs`: how many texts one request has. Default: 1. */
  inputsPerRequest?: number | undefined;
  /**
   * Build the workload as for a server, whose cache may have seen the dataset: all of a file is used, and prompts are
   * made new unless `cacheBust` is false. A sweep of the engine asks for this too, since it reuses a file's records.
   */
  remote?: boolean;
  cacheBust?: boolean;
  /** Seeds the cache busting, for shards that must agree on it. Below 2 ** 47. Default: random. */
  cacheKey?: number | undefined;
  tokenizer?: BenchTokenizer | undefined;
  vocabSize?: number;
  sessionLen?: number | undefined;
  /** As `-n` gave it, or Infinity if only time ends the run. A trace that is not repeated still ends at its end. */
  count?: number | undefined;
  /** How long the run may last. A trace is read no further. */
  durationS?: number | undefined;
  /**
   * The default `count` for a synthetic dataset or one prompt (5,000). A file gives up to 5,000, or all of its records
   * if `remote`.
   */
  defaultCount?: number;
  /** Replaces every request's own output length. */
  maxTokens?: number | undefined;
  /** The most turns of a conversation to send. Default: 1, or all the rows of a session. */
  turns?: number | undefined;
  /** How many times faster than recorded a trace is replayed. */
  speed?: number | undefined;
  seed?: number;
  shuffle?: boolean;
  /** Go through the dataset again, if `count` needs it. */
  repeat?: boolean;
  onProgress?: ProgressListener;
}

export const DEFAULT_COUNT = 5000;
export const DEFAULT_LIMITS: LengthLimits = { maxPromptLen: 1024, maxTotalLen: 2048 };
