import type { PipelineOptions } from "../engine/types.ts";
import { type Lengths, shareGptLengths } from "./lengths.ts";

/** What a `config.json` holds. */
type ModelConfig = Record<string, unknown>;

interface Variant {
  options?: PipelineOptions;
  /** The extra logprob error that it is allowed. */
  allowance?: number;
  /** By default it gets prompts of tokens, beams, parallel sampling and prompt embeddings. */
  requests?: "prefills" | "no-embeddings" | "image" | "loops";
  /** transformers' 16-bit run, which sets the tolerance, rounds its inputs to FP8 too. */
  fp8Inputs?: boolean;
}

/** The sizes of all the work. Stages read it from `job.json`, in the folder that they share. */
export interface Job {
  /** The device that PyTorch uses. */
  device: "cuda" | "cpu";
  logits: {
    checkpoints: Record<string, ModelConfig>;
    /** By checkpoint name. */
    variants: Record<string, Variant>;
    requests: Lengths[];
    /** Below the longest prompt, so that steps mix its chunks with decodes. */
    tokenBudget: number;
    /** Multiples of 32, which the processor does not resize. */
    image: { width: number; height: number };
  };
  model: typeof LLAMA_3_1_8B;
  single: Lengths;
  /** Two prompt lengths to prefill, and a short chunk that then follows the longer one from the prefix cache. */
  prefill: { short: number; long: number; chunk: number };
  /** One full decode batch, for top-p sampling and for quantized weights. Its prompts fit one step. */
  batch: Lengths & { size: number };
  /** So many equal requests, sent at once to a model in FP8. */
  fp8Batch: Lengths & { size: number };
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

/**
 * These cover bf16 and f16, every head size, GQA groups of 1 to 8 and every kind of layer, the most used first. Every
 * expert is active, since rounding could flip a near tie in the router. The kernel tests check routing.
 */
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
  const qwen35 = {
    ...sized(2, 256),
    model_type: "qwen3_5_text",
    layer_types: ["linear_attention", "full_attention"],
    linear_num_key_heads: kvHeads,
    linear_num_value_heads: 2 * kvHeads,
  };
  const quantized = { model_type: "llama", dtype: "bfloat16", ...sized(2, 64), intermediate_size: kvHeads * 256 };
  return {
    llama: { ...llama, num_hidden_layers: 2 },
    "qwen3.5": { ...qwen35, dtype: "bfloat16" },
    gemma4: {
      model_type: "gemma4_text",
      dtype: "bfloat16",
      ...sized(2, 256),
      num_hidden_layers: 4,
      layer_types: ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
      sliding_window: window,
      num_kv_shared_layers: 2,
      hidden_size_per_layer_input: 64,
      vocab_size_per_layer_input: vocab_size,
      final_logit_softcapping: 7.5,
    },
    "gpt-oss": {
      model_type: "gpt_oss",
      dtype: "bfloat16",
      ...sized(8, 64),
      hidden_size: kvHeads * 128,
      sliding_window: window,
      num_local_experts: 3,
      num_experts_per_tok: 3,
    },
    fp8: { ...quantized, quantization_config: { quant_method: "fp8", weight_block_size: [128, 128] } },
    "fp8-gemms": { ...quantized, quantization_config: { quant_method: "fp8" } },
    // Its MLP is wide enough for split-K.
    awq: {
      ...quantized,
      intermediate_size: 1024,
      quantization_config: { quant_method: "awq", bits: 4, group_size: 64 },
    },
    // Three query heads for each KV head do not divide a tile of 16 queries.
    drafts: { model_type: "llama", dtype: "bfloat16", ...sized(3, 128) },
    "qwen3.5-drafts": { ...qwen35, dtype: "float16" },
    nvfp4: {
      ...quantized,
      quantization_config: { quant_method: "modelopt", quant_algo: "NVFP4", ignore: ["lm_head"] },
    },
    "deepseek-v3": {
      model_type: "deepseek_v3",
      dtype: "float16",
      ...sized(4, 64),
      num_key_value_heads: 4 * kvHeads,
      q_lora_rank: 96,
      first_k_dense_replace: 1,
      moe_intermediate_size: 64,
      n_routed_experts: 4,
      num_experts_per_tok: 4,
      n_group: 1,
      topk_group: 1,
    },
    // gpu_check.py makes its image, its processor and the special tokens, which follow the tokenizer's 256 bytes.
    "qwen3.5-vl": {
      model_type: "qwen3_5",
      dtype: "float16",
      text_config: {
        ...qwen35,
        vocab_size: 320,
        rope_parameters: {
          rope_type: "default",
          rope_theta: 100,
          partial_rotary_factor: 0.25,
          mrope_section: [11, 11, 10],
          mrope_interleaved: true,
        },
      },
      vision_config: {
        depth: 2,
        hidden_size: kvHeads * 144,
        num_heads: kvHeads * 2,
        intermediate_size: kvHeads * 200,
        out_hidden_size: qwen35.hidden_size,
        num_position_embeddings: 49,
      },
      image_token_id: 256,
      vision_start_token_id: 257,
      vision_end_token_id: 258,
      video_token_id: 259,
    },
    "minimax-m2": {
      model_type: "minimax_m2",
      dtype: "float16",
      ...sized(2, 128),
      num_local_experts: 3,
      num_experts_per_tok: 3,
      bos_token_id: 0,
      eos_token_id: 0,
    },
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
  // transformers scores a sequence in one forward pass, which under dynamic RoPE matches only a prefill.
  dynamic: { requests: "prefills", allowance: 0.01 },
  tp2: { options: { tp: 2 } },
  "fp8-gemms": { fp8Inputs: true },
  drafts: { options: { specMethod: "ngram" }, requests: "loops" },
  "qwen3.5-drafts": { options: { specMethod: "ngram", stateCacheMib: 64 }, requests: "loops" },
  "minimax-m2": { options: { dtype: "float16" } },
  "qwen3.5": { options: { stateCacheMib: 64 } },
  "qwen3.5-vl": { options: { stateCacheMib: 64 }, requests: "image" },
  // Its router's bias is saved in f32, and a checkpoint of mixed formats would run in bf16.
  "deepseek-v3": { options: { dtype: "float16" } },
  // transformers looks its per-layer inputs up by token.
  gemma4: { requests: "no-embeddings" },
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
    image: { width: 640, height: 480 },
  },
  model: LLAMA_3_1_8B,
  single: { prompt: 128, output: 256 },
  prefill: { short: 8192, long: 32_768, chunk: 64 },
  batch: { size: 128, prompt: 32, output: 64 },
  fp8Batch: { size: 2048, prompt: 128, output: 128 },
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
    image: { width: 96, height: 64 },
  },
  model: SMALL_LLAMA,
  single: { prompt: 8, output: 6 },
  prefill: { short: 32, long: 64, chunk: 4 },
  batch: { size: 3, prompt: 4, output: 6 },
  fp8Batch: { size: 4, prompt: 6, output: 4 },
  offline: shareGptLengths(8).map(({ prompt, output }) => ({
    prompt: Math.ceil(prompt / 16),
    output: Math.ceil(output / 64),
  })),
  comparedRequests: 3,
  attention: { batch: 2, context: 160 },
  roofline: { copyBytes: 2 ** 20, gemmSize: 64 },
};
