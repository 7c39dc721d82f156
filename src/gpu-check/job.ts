import type { PipelineOptions } from "../engine/types.ts";
import { type Lengths, shareGptLengths } from "./lengths.ts";

/** What a `config.json` holds. */
type ModelConfig = Record<string, unknown> & { vocab_size: number };

/** The sizes of all the work. Stages read it from `job.json`, in the folder that they share. */
export interface Job {
  /** The device that PyTorch uses. */
  device: "cuda" | "cpu";
  logits: {
    checkpoints: Record<string, ModelConfig>;
    /** Engine options by checkpoint name, and the extra logprob error that each is allowed. */
    variants: Record<string, { options: PipelineOptions; allowance: number }>;
    requests: Lengths[];
    /** Below the longest prompt, so that steps mix its chunks with decodes. */
    tokenBudget: number;
  };
  model: typeof LLAMA_3_1_8B;
  single: Lengths;
  /** Two prompt lengths to prefill, and a short chunk that then follows the longer one from the prefix cache. */
  prefill: { short: number; long: number; chunk: number };
  /** One full decode batch, for top-p sampling and for quantized weights. Its prompts fit one step. */
  batch: Lengths & { size: number };
  offline: Lengths[];
  /** transformers pads a batch to its longest request, so it gets only the first few. */
  comparedRequests: number;
  attention: { batch: number; context: number };
  roofline: { copyBytes: number; gemmSize: number };
}

const LLAMA_3_1_8B = {
  model_type: "llama",
  dtype: "bfloat16",
  vocab_size: 128_256,
  hidden_size: 4096,
  intermediate_size: 14_336,
  num_hidden_layers: 32,
  num_attention_heads: 32,
  num_key_value_heads: 8,
  head_dim: 128,
  rms_norm_eps: 1e-5,
  tie_word_embeddings: false,
  max_position_embeddings: 131_072,
  rope_theta: 500_000,
  rope_scaling: {
    rope_type: "llama3",
    factor: 8,
    low_freq_factor: 1,
    high_freq_factor: 4,
    original_max_position_embeddings: 8192,
  },
};

/** These cover bf16 and f16, both head sizes, GQA groups of 1 to 7, biases, a sliding window, dynamic RoPE and MoE. */
function checkpoints(llama: Job["model"], vocab_size: number, kvHeads: number, window: number) {
  const sized = (group: number, head_dim: number) => ({
    vocab_size,
    hidden_size: kvHeads * group * 64,
    intermediate_size: kvHeads * 200,
    num_hidden_layers: 2,
    num_attention_heads: kvHeads * group,
    num_key_value_heads: kvHeads,
    head_dim,
    max_position_embeddings: 4096,
  });
  const gpt2 = { vocab_size, n_embd: kvHeads * 64, n_head: kvHeads, n_layer: 2, n_positions: 4096 };
  return {
    llama: { ...llama, num_hidden_layers: 2 },
    qwen2: { model_type: "qwen2", dtype: "float16", ...sized(7, 64), tie_word_embeddings: true },
    qwen3: { model_type: "qwen3", dtype: "float16", ...sized(2, 128) },
    mistral: { model_type: "mistral", dtype: "bfloat16", ...sized(3, 64), sliding_window: window },
    dynamic: {
      model_type: "llama",
      dtype: "float16",
      ...sized(2, 64),
      max_position_embeddings: 40,
      rope_scaling: { rope_type: "dynamic", factor: 2 },
    },
    gpt2: { model_type: "gpt2", dtype: "float16", ...gpt2, bos_token_id: 0, eos_token_id: 0 },
    // Every expert is active, since rounding could flip a near tie in the router. The kernel tests check routing.
    mixtral: { model_type: "mixtral", dtype: "float16", ...sized(2, 64), num_local_experts: 3, num_experts_per_tok: 3 },
    int8: { model_type: "llama", dtype: "bfloat16", ...sized(2, 128) },
    "int8-cache": { model_type: "llama", dtype: "float16", ...sized(4, 128) },
    tp2: { model_type: "qwen2", dtype: "float16", ...sized(2, 64) },
  };
}

const VARIANTS: Job["logits"]["variants"] = {
  int8: { options: { quantize: "int8" }, allowance: 0.3 },
  "int8-cache": { options: { quantPolicy: 8 }, allowance: 0.2 },
  // Each request has one output token here, which underestimates transformers' own rounding error.
  dynamic: { options: {}, allowance: 0.01 },
  tp2: { options: { tp: 2 }, allowance: 0 },
};

/** Leaves out tensor parallelism, which needs a second GPU. */
export function forOneGpu(job: Job): Job {
  const { tp2: _, ...others } = job.logits.checkpoints;
  return { ...job, logits: { ...job.logits, checkpoints: others } };
}

const lengths = (...pairs: [number, number][]) => pairs.map(([prompt, output]) => ({ prompt, output }));

export const GPU_JOB: Job = {
  device: "cuda",
  logits: {
    checkpoints: checkpoints(LLAMA_3_1_8B, 50_257, 4, 300),
    variants: VARIANTS,
    // The outputs end one by one, so the shrinking batch uses several CUDA graphs.
    requests: lengths(
      [1, 70],
      [17, 40],
      [31, 36],
      [64, 9],
      [130, 20],
      [255, 30],
      [700, 50],
      [3000, 60],
      [5, 12],
      [90, 45],
    ),
    tokenBudget: 1024,
  },
  model: LLAMA_3_1_8B,
  single: { prompt: 128, output: 256 },
  prefill: { short: 8192, long: 32_768, chunk: 64 },
  batch: { size: 128, prompt: 32, output: 64 },
  offline: shareGptLengths(1000),
  comparedRequests: 64,
  attention: { batch: 64, context: 8192 },
  roofline: { copyBytes: 2 ** 32, gemmSize: 8192 },
};

const SMALL_LLAMA = {
  ...LLAMA_3_1_8B,
  vocab_size: 300,
  hidden_size: 128,
  intermediate_size: 192,
  num_hidden_layers: 2,
  num_attention_heads: 4,
  num_key_value_heads: 1,
};

export const REHEARSAL_JOB: Job = {
  device: "cpu",
  logits: {
    checkpoints: checkpoints(SMALL_LLAMA, 257, 1, 20),
    variants: VARIANTS,
    requests: lengths([1, 8], [17, 4], [70, 6]),
    tokenBudget: 48,
  },
  model: SMALL_LLAMA,
  single: { prompt: 8, output: 6 },
  prefill: { short: 32, long: 64, chunk: 4 },
  batch: { size: 3, prompt: 4, output: 6 },
  offline: shareGptLengths(8).map(({ prompt, output }) => ({
    prompt: Math.ceil(prompt / 16),
    output: Math.ceil(output / 64),
  })),
  comparedRequests: 3,
  attention: { batch: 2, context: 160 },
  roofline: { copyBytes: 2 ** 20, gemmSize: 64 },
};
