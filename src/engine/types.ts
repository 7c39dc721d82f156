import type { ProgressListener } from "../progress.ts";
import type { TokenLogprob } from "./executor.ts";

export interface PipelineOptions {
  /** Default `auto`: the GPU if there is one that passes its checks, and else the CPU. `cuda` never falls back. */
  backend?: "auto" | "cpu" | "cuda";
  /** On a GPU, runs one step at a time, without CUDA graphs. */
  eager?: boolean;
  /** The CPU back end's. Default: the cores that this process may use. */
  threads?: number;
  /** A folder or hub id to take the tokenizer from, in place of the model's. */
  tokenizer?: string;
  /** Random weights in the model's shape; only `config.json` is needed. */
  dummyWeights?: boolean;
  /**
   * The precision of float weights. `half` means `float16` and `float` means `float32`, as in vLLM.
   * Default `auto`: the checkpoint's own, but a GPU runs an f32 or mixed checkpoint as bf16.
   */
  dtype?: "auto" | "bfloat16" | "float16" | "float32" | "half" | "float";
  /** Splits the model among so many GPUs, or groups of the CPU's threads. Default 1. */
  tp?: number;
  /** Keeps the cache in 8 or 4 bits. Default 0, which keeps it in floats. */
  quantPolicy?: 0 | 4 | 8;
  /** Refuses a checkpoint of any other kind. Default: what its config says. */
  modelFormat?: "hf" | "awq" | "gptq";
  /** Rounds matrices of floats to 8 bits as they load. */
  quantize?: "int8";
  /** The most sequences that run at once. Default 256. */
  maxBatchSize?: number;
  /** The limit on prompt plus output. Default 4,096, or the model's limit if lower. */
  sessionLen?: number;
  /** Stretches rope by dynamic NTK past the model's limit, so that `sessionLen` may exceed it. Default 0: as the model's config says. */
  ropeScalingFactor?: number;
  /** The share of the memory left after the weights that the cache may grow to. Default 0.8. */
  cacheMaxEntryCount?: number;
  /** Tokens in a cache block, a multiple of 16. Default 32. */
  cacheBlockSeqLen?: number;
  /** An exact number of cache blocks, in place of `cacheMaxEntryCount`. */
  cacheBlocks?: number;
  /** The most tokens kept only for prefix hits; 0 turns prefix caching off. Default 4,096, or the session length if higher; on a GPU, the whole cache. */
  prefixCacheTokens?: number;
  /** The most tokens in a step. Default: every running decode, plus 256 prompt tokens; on a GPU, 8,192. */
  numTokensPerIter?: number;
  /** Raises the step's budget so that a prompt takes at most this many steps. Default: no limit. */
  maxPrefillIters?: number;
  /** Hears of downloading, building and loading. */
  onProgress?: ProgressListener;
  /** Hears of a GPU passed over, weights narrowed or an option without effect. Default: `process.emitWarning`. */
  onNotice?: (message: string) => void;
}

export interface GenerationSettings {
  /** Default: whatever the session length leaves. */
  maxTokens?: number;
  /** EOS, stop ids and stop strings end nothing before this many tokens. */
  minTokens?: number;
  /** Default 0, which takes the likeliest token. */
  temperature?: number;
  /** 0 is off. */
  topK?: number;
  topP?: number;
  minP?: number;
  repetitionPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** Token id to the number added to its logit. */
  logitBias?: Record<number, number>;
  /** Text to the number added to the logit of each of its tokens. */
  biasWords?: Record<string, number>;
  /** Texts, with or without a space before them, and runs of token ids, that no answer may complete. */
  badWords?: readonly (string | readonly number[])[];
  /** Default: a fresh one for each request. */
  seed?: number;
  /** The text ends before the first of these. */
  stop?: string | string[];
  stopTokenIds?: number[];
  ignoreEos?: boolean;
  /** The token that ends an answer, in place of the model's EOS. */
  endId?: number;
  /** Report each token's log-probability, with this many of the likeliest tokens (at most 20). */
  logprobs?: number;
  /** How many answers to give, at most 128: drawn one by one, or the best beams. Default 1. */
  n?: number;
  /** Fills the `tokenIds` of each of several answers to the length of the longest. */
  padId?: number;
  /** Above 1, searches with this many beams, at most 128. Their tokens all come at the end. */
  beamWidth?: number;
  /** A beam scores its log-probability over its length to this power. Default 1. */
  lengthPenalty?: number;
  /** Embeddings, of which the token id `vocab_size + i` stands for row `i`. A prompt with no such id follows all the rows. */
  promptEmbeddingTable?: readonly (readonly number[] | Float32Array)[];
}

export interface ChatMessage {
  role: string;
  content: string;
}

/** `text` and `tokenIds` go in as they are; `messages` go through the model's chat template. */
type PromptContent = { text: string } | { tokenIds: readonly number[] } | { messages: readonly ChatMessage[] };

/** A string is `{ text }`. A prompt's own settings win over the call's. */
export type Prompt = string | (PromptContent & GenerationSettings);

export type Prompts = Prompt | Iterable<Prompt> | AsyncIterable<Prompt>;

export interface CallOptions extends GenerationSettings {
  /** Stops reading prompts, and ends the open ones with the finish reason `aborted`. The call then returns. */
  signal?: AbortSignal;
}

export type FinishReason = "stop" | "length" | "aborted" | "error";

export interface StepLogprobs extends TokenLogprob {
  top: TokenLogprob[];
}

/** One answer. */
export interface Choice {
  text: string;
  tokenIds: number[];
  outputTokens: number;
  finishReason: FinishReason;
  /** The cause, when `finishReason` is `error`. */
  error?: string;
  /** One for each token, when asked for. */
  logprobs?: StepLogprobs[];
  /** When each token reached the calling thread, on the clock of its `performance.now()`. */
  tokenTimesMs: number[];
  /** What a beam was ranked by. */
  score?: number;
}

/** A prompt's answer, or the first of its `choices`. */
export interface Result extends Choice {
  /** The prompt's place among those of the call. */
  index: number;
  promptTokens: number;
  /** Those of the prompt's tokens that came from the prefix cache. */
  cachedTokens: number;
  /** With `n` above 1, all the answers, unless the prompt was refused before it was tokenized. Beams come best first. */
  choices?: Choice[];
}

/** What a prompt has produced since its last update. Exactly one update of each prompt, its last, has `result`. */
export interface Update {
  index: number;
  /** With `n` above 1, which answer it continues. */
  choice?: number;
  text: string;
  tokenIds: number[];
  logprobs?: StepLogprobs[];
  result?: Result;
}

/** Where the model runs. */
export interface Placement {
  backend: "cpu" | "cuda";
  /** The GPU's name; null on the CPU, and with a prebuilt library. */
  device: string | null;
  /** Why `auto` did not take a GPU: in a few words, and in full with the fix. */
  whyNotCuda: { summary: string; message: string } | null;
}

export interface Pipeline extends Readonly<Placement> {
  /** One result for each prompt, in the prompts' order. A bad prompt fails alone, in its own result. */
  generate(prompts: Prompts, options?: CallOptions): Promise<Result[]>;
  /** Updates of all prompts as they come. Leaving the loop cancels what is still open. */
  stream(prompts: Prompts, options?: CallOptions): AsyncIterable<Update>;
  /** Aborts what is open and frees the model. An idle pipeline does not keep the process alive. */
  close(): Promise<void>;
}

/** The engine's settings, with every default filled in. */
export interface EngineInfo extends Placement {
  model: string;
  architecture: string;
  /** The instruction set of the kernels, such as `avx2` or `sm_90`. */
  kernels: string;
  threads: number;
  /** Whether steps run one at a time, without graphs. The CPU's always do. */
  eager: boolean;
  tp: number;
  weightFormat: string;
  /** This and `blockBytes` are over all ranks. */
  weightBytes: number;
  cacheFormat: string;
  blockSize: number;
  blockCount: number;
  blockBytes: number;
  /**
   * Above 1 for a model that mixes sliding-window and full-attention layers. The groups share one pool and a token
   * takes a slot in each, so the pool holds `blockCount * blockSize / cacheGroups` tokens of full context.
   */
  cacheGroups?: number;
  prefixCacheTokens: number;
  maxBatchSize: number;
  sessionLen: number;
  vocabSize: number;
  hiddenSize: number;
}

/** Counts and peaks are since the start, or since `Engine.reset`. */
export interface EngineStats {
  /** These two count answers. */
  running: number;
  waiting: number;
  /** These three sum to the pool. */
  heldBlocks: number;
  cachedBlocks: number;
  freeBlocks: number;
  peakHeldBlocks: number;
  /** Held and cached together: the cache's memory. */
  peakUsedBlocks: number;
  steps: number;
  outputTokens: number;
  /** Time during which requests were open. */
  activeMs: number;
  /** The part of it in which the device ran steps; a GPU measures this itself. */
  deviceMs: number;
  /** Time inside the executor: on a CPU computing, on a GPU launching and waiting. */
  executorMs: number;
  /** Time spent scheduling, checking stops and detokenizing. */
  schedulingMs: number;
  preemptions: number;
  recomputedTokens: number;
  prefixHitTokens: number;
}
