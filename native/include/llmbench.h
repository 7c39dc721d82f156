/* The engine's C ABI. A library holds one back end.
 * Every struct that is passed as an array has 32-bit fields only, so that a caller can fill it
 * through a typed array. An engine belongs to one calling thread, and keeps no pointer that it is given. */
#ifndef LLMBENCH_H
#define LLMBENCH_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LB_API __attribute__((visibility("default")))

enum lb_status { LB_OK, LB_BAD_ARGUMENT, LB_OUT_OF_MEMORY, LB_FAILED };
enum lb_format { LB_F32, LB_F16, LB_BF16 };
enum lb_norm { LB_RMS_NORM, LB_LAYER_NORM };
enum lb_activation { LB_SILU, LB_GELU_TANH };
enum lb_packing { LB_AWQ, LB_GPTQ, LB_GPTQ_V2 };

/* Matrices are [outputs, inputs]; a vector is one column. LB_QKV is queries, keys, values; a gated LB_UP is gate, up.
 * In a sparse layer, LB_UP and LB_DOWN are the experts' matrices, one below another. */
enum lb_weight {
  LB_EMBEDDING,
  LB_POSITION_EMBEDDING,
  LB_FINAL_NORM,
  LB_FINAL_NORM_BIAS,
  LB_HEAD,
  LB_ATTENTION_NORM,
  LB_ATTENTION_NORM_BIAS,
  LB_QKV,
  LB_QKV_BIAS,
  LB_QUERY_NORM,
  LB_KEY_NORM,
  LB_ATTENTION_OUT,
  LB_ATTENTION_OUT_BIAS,
  LB_MLP_NORM,
  LB_MLP_NORM_BIAS,
  LB_UP,
  LB_UP_BIAS,
  LB_DOWN,
  LB_DOWN_BIAS,
  LB_ROUTER,
  LB_WEIGHT_COUNT
};

enum { LB_NONE = -1, LB_MAX_STEPS_IN_FLIGHT = 2 };

typedef struct lb_shape {
  int32_t vocab_size, hidden_size, intermediate_size, layer_count;
  int32_t head_count, kv_head_count, head_size;
  int32_t norm; /* lb_norm */
  float norm_epsilon;
  int32_t activation; /* lb_activation */
  int32_t gated, qk_norm, qkv_bias, attention_out_bias, mlp_bias, tied_head;
  int32_t learned_positions; /* rows of LB_POSITION_EMBEDDING; a model with none uses rope */
  float rope_scale;
  int32_t expert_count, experts_per_token, expert_size; /* of the sparse layers */
  int32_t renormalize_experts;                          /* whether the chosen experts' weights sum to 1 */
} lb_shape;

typedef struct lb_settings {
  int32_t threads;
  int32_t weight_format, cache_format; /* lb_format */
  int32_t block_size;
  /* A GPU sizes its workspace by these, and refuses a step with more tokens or chunks. The CPU's grows as needed. */
  int32_t max_step_tokens, max_sequences, max_positions;
  int32_t graphs; /* whether a GPU replays decode steps as graphs */
  int32_t ranks;  /* of tensor parallelism: GPUs, or groups that share the threads */
  /* 0 keeps the format above. Weights of 8 bits are rounded as they are written, and those of 4 come packed. */
  int32_t layer_bits, table_bits, cache_bits; /* the layers' matrices; the embedding and the head; the cache */
  int32_t packed_group;                       /* inputs to a scale of 4-bit weights, as kept: 32, 64 or 128 */
} lb_settings;

/* Whole rows of one weight. Their data is [rows, columns], or [columns, rows] if transposed. */
typedef struct lb_slab {
  int32_t weight; /* lb_weight */
  int32_t layer;
  int32_t format; /* lb_format */
  int32_t first_row, rows, columns;
  int32_t transposed;
} lb_slab;

/* The tensors of a 4-bit checkpoint's matrix, as stored. A slab of it is the outputs from `first_output` on. */
typedef struct lb_packed {
  const uint32_t* codes;
  const uint32_t* zeros;
  const void* scales;    /* in the slab's format */
  const int32_t* groups; /* each input's, or null if they are in order */
  int32_t packing;       /* lb_packing */
  int32_t group_size, outputs, first_output;
} lb_packed;

/* Positions [start, start + length) of one sequence. */
typedef struct lb_chunk {
  int32_t start, length;
  int32_t carried_sample; /* the sample of the previous step that is this chunk's last token, or LB_NONE */
} lb_chunk;

/* Asks for the token after a chunk. The fields apply in the order given. */
typedef struct lb_sample_request {
  int32_t chunk;
  int32_t bias_count;
  int32_t history_length; /* the whole sequence if a penalty is on, else 0 */
  int32_t prompt_length;
  float repetition_penalty, frequency_penalty, presence_penalty;
  float temperature; /* 0 takes the likeliest token */
  float min_p;
  int32_t top_k; /* 0 keeps all */
  float top_p;
  float uniform;    /* the draw, in [0, 1) */
  int32_t logprobs; /* how many of the likeliest tokens to report, or LB_NONE for no log-probabilities */
  /* For beam search: the logits first become log-probabilities, which are reported as biases and penalties leave them.
   * It needs `logprobs`, and takes the likeliest token. */
  int32_t scores_beam;
} lb_sample_request;

/* A token with its bias, or with its log-probability before biases, penalties and temperature. */
typedef struct lb_token_value {
  int32_t token;
  float value;
} lb_token_value;

typedef struct lb_block_copy {
  int32_t from, to;
} lb_block_copy;

/* Lists without a count hold each chunk's or order's share, one after another. */
typedef struct lb_step {
  const lb_chunk* chunks;
  const int32_t* tokens;
  const float* rope_theta_scales;   /* for each token, what rope's base is multiplied by */
  const int32_t* blocks;            /* ceil((start + length) / block_size) for each chunk */
  const int32_t* embedded;          /* the places in `tokens` whose embedding is supplied, rising */
  const float* embeddings;          /* a row for each of them */
  const lb_sample_request* samples; /* in the order of their chunks */
  const lb_token_value* biases;
  const int32_t* histories;
  const lb_block_copy* copies; /* made before anything else */
  int32_t chunk_count, embedded_count, sample_count, copy_count;
} lb_step;

typedef struct lb_engine lb_engine;

/* Why the last call on this thread returned something other than LB_OK. */
LB_API const char* lb_last_error(void);

/* The instruction set that the kernels were compiled for. */
LB_API const char* lb_kernels(void);

/* The least unused memory among the first `ranks` GPUs. The CPU's library refuses it. */
LB_API int32_t lb_free_memory(int32_t ranks, double* bytes);

/* Runs a tiny model in the kernels that such a model would use, and fails unless they agree with the reference. The
 * CPU's library refuses it. */
LB_API int32_t lb_self_check(int32_t format, int32_t head_size);

/* `rope_frequencies` has head_size / 2 values. `windows` has the keys that each layer's queries see, or LB_NONE.
 * `sparse_layers` says which have experts, and may be null. */
LB_API int32_t lb_create(const lb_shape* shape, const float* rope_frequencies, const int32_t* windows,
                         const int32_t* sparse_layers, const lb_settings* settings, lb_engine** engine);

/* Every weight must be written once, whole, before the first step. Each rank keeps its own part. */
LB_API int32_t lb_write_weight(lb_engine* engine, const lb_slab* slab, const void* data);
LB_API int32_t lb_write_packed_weight(lb_engine* engine, const lb_slab* slab, const lb_packed* packed);

/* Once, after the weights and before the first step, so that the cache can take what the rest leaves. A GPU then
 * records its graphs. */
LB_API int32_t lb_allocate_cache(lb_engine* engine, int32_t block_count);

/* Starts a step; the CPU also finishes it. `heartbeat`, if not null, goes up by one after each layer. */
LB_API int32_t lb_submit(lb_engine* engine, const lb_step* step, int32_t* heartbeat);

/* Waits for the oldest uncollected step. Each order yields its chosen token, then its `logprobs` likeliest. The chosen
 * token is LB_NONE if the logits were not finite or all were banned. `busy_ms` gets the time that the step ran for. */
LB_API int32_t lb_collect(lb_engine* engine, lb_token_value* results, int32_t capacity, double* busy_ms);

LB_API void lb_destroy(lb_engine* engine);

#ifdef __cplusplus
}
#endif

#endif
