/* The engine's C ABI. A library holds one back end. src/engine/native/abi.ts mirrors this file.
 *
 * A model crosses it once, as a list of ops over weights, activation buffers and cache groups, which refer to one
 * another by index. An engine belongs to one calling thread, and keeps no pointer that it is given. */
#ifndef LLMBENCH_H
#define LLMBENCH_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LB_API __attribute__((visibility("default")))

/* The version goes up whenever anything in this file changes its layout or meaning. */
enum { LB_ABI_VERSION = 3, LB_NONE = -1, LB_MAX_STEPS_IN_FLIGHT = 2 };

enum lb_status { LB_OK, LB_BAD_ARGUMENT, LB_OUT_OF_MEMORY, LB_FAILED };
enum lb_format { LB_F32, LB_F16, LB_BF16, LB_INT8, LB_INT4 };
enum lb_activation { LB_IDENTITY, LB_SILU, LB_GELU_TANH };
enum lb_packing { LB_AWQ, LB_GPTQ, LB_GPTQ_V2 };

/* A matrix is [outputs, inputs], and a vector is one column. A gated matrix is the gate's rows, then up's. */
enum lb_weight_kind { LB_VECTOR, LB_MATRIX, LB_GATED_MATRIX };

enum lb_op_kind {
  LB_OP_EMBED,
  LB_OP_NORM,
  LB_OP_LINEAR,
  LB_OP_ROPE_AND_CACHE,
  LB_OP_ATTENTION,
  LB_OP_MOE,
  LB_OP_ALL_REDUCE,
  LB_OP_SELECT_SAMPLED_ROWS,
  LB_OP_SAMPLE
};

/* ---- The model ---- */

typedef struct lb_span {
  int32_t first, count;
} lb_span;

/* A weight's shape in the whole model, and the shard of it that one rank keeps. */
typedef struct lb_weight {
  int32_t kind; /* lb_weight_kind */
  /* lb_format, as kept in memory. LB_INT8 is quantized as it is written, and LB_INT4 comes packed. */
  int32_t format;
  int32_t group_size; /* for LB_INT4, the inputs that share a scale in memory: 32, 64 or 128 */
  int32_t experts;    /* if not 0, the weight is this many matrices, one below another, each sharded alike */
  int32_t rows, columns;
  const lb_span* shard_rows; /* kept end to end; with none, the rank does without the weight */
  int32_t shard_row_count;
  lb_span shard_columns;
} lb_weight;

/* Activations: a row for each token of a step. */
typedef struct lb_buffer {
  int32_t width;
  int32_t is_residual; /* a GPU keeps the residual stream in f32, and other activations in its dtype */
} lb_buffer;

/* Attention layers of one shape that share a block table. A block holds `block_size` positions of all of one group's
 * layers. All groups draw on one pool, whose blocks are as large as the largest group needs. */
typedef struct lb_cache_group {
  int32_t layer_count;
  int32_t head_count, kv_head_count, head_size;
  int32_t window; /* how many keys a query sees, its own included; LB_NONE for full attention */
  int32_t format; /* lb_format */
} lb_cache_group;

/* Rotates dimensions i and i + pair_count of a head, for each i below pair_count. Any others are left as they are. */
typedef struct lb_rope {
  const float* frequencies;      /* radians per position, for each pair */
  const float* long_frequencies; /* LongRoPE's, for chunks with `long_rope`; may be null */
  const int32_t* axes;           /* for M-RoPE, which of a token's three positions each pair takes; may be null */
  int32_t pair_count;
  float scale; /* multiplies both cosine and sine */
} lb_rope;

/* In the ops, fields name buffers, weights, cache groups and ropes by index. An optional one may be LB_NONE. */

/* out = scale * (the token's embedding + the position's, optional). The table is sharded by tokens: a rank gives zeros
 * for a token that it does not hold, and only the first takes supplied embeddings. */
typedef struct lb_embed_op {
  int32_t out, table, position_table;
  float scale;
} lb_embed_op;

/* in += delta_scale * delta, optional, for which `in` must be a residual; then out = norm(in).
 * With a bias it is LayerNorm, and without one RMSNorm. */
typedef struct lb_norm_op {
  int32_t out, in, delta, weight, bias;
  float delta_scale, epsilon;
} lb_norm_op;

/* out = activation(in * weight' + bias), the bias optional. A gated matrix gives activation(gate) * up. */
typedef struct lb_linear_op {
  int32_t out, in, weight, bias;
  int32_t activation; /* lb_activation */
} lb_linear_op;

/* A row of `qkv` is all query heads, then keys, then values. Applies RMSNorm to each query and key head and then RoPE,
 * in place and both optional, and writes the keys and values to the cache. `layer` counts within the group. */
typedef struct lb_rope_and_cache_op {
  int32_t qkv, cache_group, layer, rope, query_norm, key_norm;
  float epsilon;
} lb_rope_and_cache_op;

/* Causal attention of the queries in `qkv` over the cache. `scale` multiplies the scores. */
typedef struct lb_attention_op {
  int32_t out, qkv, cache_group, layer;
  double scale;
} lb_attention_op;

/* Each row goes through the `top_k` gated MLPs that the router scores highest, weighted by the router's softmax. */
typedef struct lb_moe_op {
  int32_t out, in, router, gate_up, down;
  int32_t activation; /* lb_activation */
  int32_t top_k;
  int32_t renormalize; /* whether the chosen experts' weights are scaled to sum to 1 */
} lb_moe_op;

/* LB_OP_ALL_REDUCE sums the buffer over the ranks. LB_OP_SELECT_SAMPLED_ROWS keeps only the rows that are sampled. */
typedef struct lb_in_place_op {
  int32_t buffer;
} lb_in_place_op;

/* Samples from logit_scale * in * head'. The head is sharded by tokens, and the first rank samples for all. */
typedef struct lb_sample_op {
  int32_t in, head;
  float logit_scale;
} lb_sample_op;

typedef union lb_op_params {
  lb_embed_op embed;
  lb_norm_op norm;
  lb_linear_op linear;
  lb_rope_and_cache_op rope_and_cache;
  lb_attention_op attention;
  lb_moe_op moe;
  lb_in_place_op all_reduce, select_sampled_rows;
  lb_sample_op sample;
} lb_op_params;

typedef struct lb_op {
  int32_t kind; /* lb_op_kind */
  lb_op_params params;
} lb_op;

/* A forward pass. It starts with LB_OP_EMBED and ends with LB_OP_SAMPLE. */
typedef struct lb_graph {
  const lb_op* ops;
  int32_t op_count;
} lb_graph;

/* One rank's share of a model. All ranks list the same weights, cache groups and ops, each with its own sizes.
 * Rank r holds the tokens from r * ceil(vocab_size / ranks) on. */
typedef struct lb_model {
  const lb_weight* weights;
  const lb_buffer* buffers;
  const lb_cache_group* cache_groups;
  const lb_rope* ropes;
  const lb_graph* graphs;
  int32_t weight_count, buffer_count, cache_group_count, rope_count, graph_count;
  int32_t vocab_size;
} lb_model;

typedef struct lb_settings {
  int32_t ranks;   /* of tensor parallelism: GPUs, or groups of threads */
  int32_t threads; /* for all ranks together */
  int32_t block_size;
  /* The rest are a GPU's. `dtype` is LB_F16 or LB_BF16: the format of its activations, float weights and float cache.
   */
  int32_t dtype;
  /* A GPU sizes its workspace by these, and refuses a larger step. The CPU's workspace grows as needed. */
  int32_t max_step_tokens, max_sequences, max_samples, max_positions;
  int32_t cuda_graphs; /* whether decode steps are replayed as CUDA graphs */
} lb_settings;

/* ---- Loading ---- */

/* Whole rows of one unsharded weight. Their data is [rows, columns], or [columns, rows] if transposed. */
typedef struct lb_slab {
  int32_t weight;
  int32_t format; /* lb_format, of the data */
  int32_t first_row, rows, columns;
  int32_t transposed;
} lb_slab;

/* The tensors of an AWQ or GPTQ matrix, as stored. A slab of it is the outputs from `first_output` on. */
typedef struct lb_packed {
  const uint32_t* codes;
  const uint32_t* zeros;
  const void* scales;    /* in the slab's format */
  const int32_t* groups; /* g_idx: each input's group, or null if they are in order */
  int32_t packing;       /* lb_packing */
  int32_t group_size, outputs, first_output;
} lb_packed;

/* ---- Steps. These structs have 32-bit fields only, so that a caller can fill arrays of them through a typed array. */

/* The tokens of one sequence that go to cache positions [start, start + length). */
typedef struct lb_chunk {
  int32_t start, length;
  int32_t carried_sample; /* the previous step's sample that is this chunk's last token, or LB_NONE */
  int32_t long_rope;
} lb_chunk;

/* Asks for the token that follows one row of the step. The sampling params apply in the order given. */
typedef struct lb_sample_request {
  int32_t row;
  int32_t bitmask; /* which of the step's bitmasks lists the allowed tokens, or LB_NONE */
  int32_t bias_count;
  int32_t history_length; /* the tokens that penalties look at; the row's own token is the last */
  int32_t prompt_length;  /* how many of them are the prompt's */
  float repetition_penalty, frequency_penalty, presence_penalty;
  float temperature; /* 0 is greedy */
  float min_p;
  int32_t top_k; /* 0 keeps all */
  float top_p;
  float uniform;        /* the random draw, in [0, 1) */
  int32_t forced_token; /* is reported in place of a sampled token, as prompt logprobs need; or LB_NONE */
  int32_t logprobs;     /* how many of the likeliest tokens to report, or LB_NONE for no log-probabilities */
  /* For beam search: the logits first become log-probabilities, which are reported after biases and penalties.
   * It needs `logprobs`, and is greedy. */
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

/* A ragged batch, with a row for each token. A list with no count holds each chunk's or sample's share in turn. */
typedef struct lb_step {
  const lb_chunk* chunks;
  const int32_t* tokens;
  const int32_t* positions;       /* three for each token; if null, all three are its position in the cache */
  const float* rope_theta_scales; /* dynamic NTK: for each token, what multiplies RoPE's base; may be null */
  /* For each chunk, a table of ceil((start + length) / block_size) blocks for each cache group. An entry that lies
   * wholly before the window of the chunk's first token is never read, and may be LB_NONE. */
  const int32_t* block_tables;
  const int32_t* embedded_rows;     /* the rows whose embedding is supplied, in rising order */
  const float* embeddings;          /* one for each of those rows */
  const lb_sample_request* samples; /* in rising order of their rows */
  const lb_token_value* biases;
  const int32_t* histories;
  const uint32_t* bitmasks; /* ceil(vocab_size / 32) words each; token t is allowed if bit t % 32 of word t / 32 is */
  const lb_block_copy* copies; /* made before anything else */
  int32_t chunk_count, embedded_row_count, sample_count, bitmask_count, copy_count;
  int32_t graph; /* which of the model's graphs to run */
} lb_step;

/* ---- Calls ---- */

typedef struct lb_engine lb_engine;

/* The library's LB_ABI_VERSION. A caller checks it before any other call. */
LB_API int32_t lb_abi_version(void);

/* Why the last call on this thread returned something other than LB_OK. */
LB_API const char* lb_last_error(void);

/* The instruction set that the kernels were compiled for. */
LB_API const char* lb_kernels(void);

/* The least unused memory among the first `ranks` GPUs. The CPU's library refuses it. */
LB_API int32_t lb_free_memory(int32_t ranks, double* bytes);

/* Runs a tiny model with this dtype and head size, and fails unless the GPU's kernels agree with the reference. The
 * CPU's library refuses it. */
LB_API int32_t lb_self_check(int32_t dtype, int32_t head_size);

/* `models` has one entry for each rank. */
LB_API int32_t lb_create(const lb_settings* settings, const lb_model* models, lb_engine** engine);

/* Every weight must be written once, whole, before the first step. Each rank keeps its own shard. */
LB_API int32_t lb_write_weight(lb_engine* engine, const lb_slab* slab, const void* data);
LB_API int32_t lb_write_packed_weight(lb_engine* engine, const lb_slab* slab, const lb_packed* packed);

/* Once, after the weights and before the first step, so that the cache can take the memory that is left. A GPU then
 * captures its CUDA graphs. */
LB_API int32_t lb_allocate_cache(lb_engine* engine, int32_t block_count);

/* Starts a step; the CPU also finishes it. `heartbeat`, if not null, goes up by one after each attention op.
 * A step that counts bitmasks but leaves `bitmasks` null stops before it samples, and waits for lb_sample. */
LB_API int32_t lb_submit(lb_engine* engine, const lb_step* step, int32_t* heartbeat);

/* Gives the waiting step its bitmasks, and lets it sample. Until then the step before it can be collected, so masks
 * that depend on that step's tokens are computed while the forward pass runs. No other step can be submitted. */
LB_API int32_t lb_sample(lb_engine* engine, const uint32_t* bitmasks);

/* Waits for the oldest uncollected step. Each sample yields its token, then its `logprobs` likeliest. The token is
 * LB_NONE if the logits were not finite or all were banned. `busy_ms` gets the time from the step's start to its end on
 * the device, which includes any time that a GPU waited for kernel launches. */
LB_API int32_t lb_collect(lb_engine* engine, lb_token_value* results, int32_t capacity, double* busy_ms);

LB_API void lb_destroy(lb_engine* engine);

#ifdef __cplusplus
}
#endif

#endif
