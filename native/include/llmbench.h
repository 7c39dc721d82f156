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
enum { LB_ABI_VERSION = 8, LB_NONE = -1, LB_MAX_STEPS_IN_FLIGHT = 2, LB_ENCODER_SLICE_ROWS = 256 };

/* What lb_self_check takes in place of a head size. */
enum { LB_CHECK_GATED_DELTA = -1, LB_CHECK_FP8_GEMM = -2 };

enum lb_status { LB_OK, LB_BAD_ARGUMENT, LB_OUT_OF_MEMORY, LB_FAILED };
/* LB_FP8 is E4M3, and LB_FP4 is E2M1. LB_E8M0, a power of two, is only for scales. LB_INT16 is only for
 * the CPU's KV cache, where each head of a token has a scale of two bytes. */
enum lb_format { LB_F32, LB_F16, LB_BF16, LB_INT8, LB_INT4, LB_FP8, LB_FP4, LB_E8M0, LB_INT16 };
enum lb_activation { LB_IDENTITY, LB_SILU, LB_GELU_TANH, LB_GELU_ERF, LB_QUICK_GELU, LB_SIGMOID };
enum lb_scoring { LB_SCORE_SOFTMAX, LB_SCORE_SIGMOID };
enum lb_projections { LB_QKV, LB_QK, LB_Q };
/* LB_ROW_MAJOR has each output's codes in order, the low nibble first. So does compressed-tensors' LB_PACK_QUANTIZED,
 * but its rows are whole 32-bit words, its int8 is stored plus 128, and a word of its zeros holds eight outputs'. */
enum lb_packing { LB_AWQ, LB_GPTQ, LB_GPTQ_V2, LB_ROW_MAJOR, LB_PACK_QUANTIZED };

/* A matrix is [outputs, inputs], and a vector is one column. A gated matrix is the gate's rows, then up's. A plain
 * matrix is floats that no linear op multiplies by, so a back end keeps it by rows, as it is stored. */
enum lb_weight_kind { LB_VECTOR, LB_MATRIX, LB_GATED_MATRIX, LB_PLAIN_MATRIX };

enum lb_op_kind {
  LB_OP_EMBED,
  LB_OP_NORM,
  LB_OP_LINEAR,
  LB_OP_ROPE_AND_CACHE,
  LB_OP_ATTENTION,
  LB_OP_MOE,
  LB_OP_ALL_REDUCE,
  LB_OP_SELECT_SAMPLED_ROWS,
  LB_OP_SAMPLE,
  LB_OP_ADD_ENCODED,
  LB_OP_ADD,
  LB_OP_GATE,
  LB_OP_COPY,
  LB_OP_MEAN_SQUARES,
  LB_OP_LATENT_QUERIES,
  LB_OP_LATENT_VALUES,
  LB_OP_GATED_DELTA,
  LB_OP_PATCHES,
  LB_OP_EMBED_PATCHES,
  LB_OP_ENCODER_ROPE,
  LB_OP_ENCODER_ATTENTION,
  LB_OP_MERGE,
  LB_OP_STORE_ENCODED
};

/* ---- The model ---- */

typedef struct lb_span {
  int32_t first, count;
} lb_span;

/* A weight's shape in the whole model, and the shard of it that one rank keeps. */
typedef struct lb_weight {
  int32_t kind; /* lb_weight_kind */
  /* lb_format, as kept in memory. A quantized weight is a code's value times a scale. It comes packed, but LB_INT8
   * with no groups may also come as floats, which are quantized as they are written. */
  int32_t format;
  /* The inputs that share a scale in memory: 32, 64 or 128, or for LB_FP4 16 or 32. With 8 bits, 0 is the whole row. */
  int32_t group_size;
  int32_t experts; /* if not 0, the weight is this many matrices, one below another, each sharded alike */
  int32_t rows, columns;
  const lb_span* shard_rows; /* kept end to end; with none, the rank does without the weight */
  int32_t shard_row_count;
  lb_span shard_columns;
  int32_t has_zeros; /* whether LB_INT4 has a zero point for each group; if not, it is 8 */
  /* For LB_FP8 with no groups or experts, on a GPU of compute capability 8.9 or later: whether each row of the inputs
   * is rounded to FP8 too, with a scale of its own. The shard's rows must be a multiple of 16. */
  int32_t fp8_inputs;
} lb_weight;

/* Activations: a row for each token of a step. */
typedef struct lb_buffer {
  int32_t width;
  int32_t is_residual; /* a GPU keeps the residual stream in f32, and other activations in its dtype */
  int32_t holds_piece; /* it carries values between an encoder's stages, so it has all of a piece's rows */
} lb_buffer;

/* Attention layers of one shape that share a block table. A block holds `block_size` positions of all of one group's
 * layers. All groups draw on one pool, whose blocks are as large as the largest group needs. */
typedef struct lb_cache_group {
  int32_t layer_count;
  int32_t head_count, kv_head_count, head_size;
  int32_t window; /* how many keys a query sees, its own included; LB_NONE for full attention */
  int32_t format; /* lb_format */
  /* If not 0, this is MLA's cache, which has one KV head, in floats, and keeps no values: a token's value is the first
   * `latent_size` dimensions of its key. */
  int32_t latent_size;
  /* Whether a row with an encoder slot also sees the rows with slots that follow it, without a gap, in its chunk. */
  int32_t bidirectional;
} lb_cache_group;

/* The gated delta layers, which all have one shape. A state slot holds one sequence's state in all of them, in f32.
 * A layer's state is a key_size by value_size matrix for each value head, and the convolution's last
 * conv_size - 1 inputs. */
typedef struct lb_state_shape {
  int32_t layer_count; /* 0 for a model without them */
  int32_t key_head_count, value_head_count, key_size, value_size, conv_size;
} lb_state_shape;

/* Rotates the first 2 * pair_count dimensions of a head, and leaves the others as they are. They fall into sections of
 * 2 * pair_distance, in which dimension i pairs with i + pair_distance. Pairs are counted in the order of their i. */
typedef struct lb_rope {
  const float* frequencies;      /* radians per position, for each pair */
  const float* long_frequencies; /* LongRoPE's, for chunks with `long_rope`; may be null */
  const int32_t* axes; /* which of a token's three positions, or a patch's two, each pair takes; may be null */
  int32_t pair_count;
  float scale;           /* multiplies both cosine and sine */
  int32_t pair_distance; /* divides pair_count; 0 stands for pair_count, and 1 pairs neighbours */
} lb_rope;

/* In the ops, fields name buffers, weights, cache groups and ropes by index. An optional one may be LB_NONE. */

/* out = scale * (token_scale * the token's embedding + the position's, optional). The table is sharded by tokens: a
 * rank gives zeros for a token that it does not hold, and only the first takes supplied embeddings and those in plane 0
 * of the encoder cache, which token_scale leaves alone. */
typedef struct lb_embed_op {
  int32_t out, table, position_table;
  float scale, token_scale;
  /* LB_NONE in a graph's first op. A later one looks this token up for rows with a slot or a supplied embedding. */
  int32_t stand_in_token;
} lb_embed_op;

/* in += delta_scale * delta, optional, for which `in` must be a residual; then out = norm(in).
 * With a bias it is LayerNorm, and without one RMSNorm. Its gain is scale * (weight + weight_offset), or without a
 * weight, scale. If `in` is a residual, `out` may be one. */
typedef struct lb_norm_op {
  int32_t out, in, delta, weight, bias;
  float delta_scale, epsilon, weight_offset, scale;
  int32_t group_size; /* if not 0, each run of this many columns is normalized by itself, with the same weight */
} lb_norm_op;

/* out = activation(in * weight' + bias), the bias optional. A gated matrix gives activation(gate) * up. */
typedef struct lb_linear_op {
  int32_t out, in, weight, bias;
  int32_t activation; /* lb_activation */
} lb_linear_op;

/* A row of `qkv` is all query heads, then keys, then values, then any other columns. Applies RMSNorm to each query and
 * key head and then RoPE, in place and both optional, and writes the keys and values to the cache. `layer` counts
 * within the group. In MLA's cache, the key's norm covers its latent, and RoPE starts after the latent.
 * An LB_INT4 cache rounds keys and values after a Hadamard rotation. A back end may leave `qkv` rotated too, so the
 * queries of attention over such a cache must have been through this op. */
typedef struct lb_rope_and_cache_op {
  int32_t qkv, cache_group, layer, rope, query_norm, key_norm;
  float epsilon, weight_offset; /* as in lb_norm_op */
  /* lb_projections, those that `qkv` has. With LB_QK, a value is its key as that was before its norm and RoPE. With
   * LB_Q nothing is cached, and `qkv` may have only the sampled rows, here and in the attention that follows. */
  int32_t projections;
  int32_t value_norm; /* whether each value head gets an RMSNorm with no weight */
  /* Optional, from lb_mean_squares_op: the query and key norms are then over all heads, and their weights as wide. */
  int32_t mean_squares;
  /* If the period is not 0, queries are multiplied by 1 + query_growth * ln(1 + floor(position / query_period)). */
  float query_growth;
  int32_t query_period;
} lb_rope_and_cache_op;

/* Causal attention of the queries, which `qkv` starts with, over the cache. `scale` multiplies the scores. */
typedef struct lb_attention_op {
  int32_t out, qkv, cache_group, layer;
  double scale;
  float softcap; /* if not 0, a scaled score s becomes softcap * tanh(s / softcap) */
  int32_t sinks; /* optional: for each head, one more score in the softmax, as it is and with no value */
} lb_attention_op;

/* out, a residual of two columns = the mean square of a row's queries and that of its keys, each divided by the number
 * of ranks. An all-reduce makes them the means over all heads. */
typedef struct lb_mean_squares_op {
  int32_t out, qkv, cache_group;
} lb_mean_squares_op;

/* MLA runs on the latent itself. `weight` is a plain matrix that would expand the latent: for each head, the rows of
 * its key, then those of its value. Each head of `queries` is a part as long as that key, then a part for RoPE.
 * A row of `out` is LB_QK: for each head, its first part times its key's rows and then its RoPE part; then `latent`. */
typedef struct lb_latent_queries_op {
  int32_t out, queries, latent, weight, cache_group;
} lb_latent_queries_op;

/* For each head, out = its attended latent * the rows of its value in `weight`'. */
typedef struct lb_latent_values_op {
  int32_t out, in, weight, cache_group;
} lb_latent_values_op;

/* A gated delta layer. A row of `qkvz` is all heads' queries, keys, values and output gates, and may be overwritten.
 * A row of `ba` is b for each value head, then a. Neighbouring value heads share a key head.
 * q, k and v go through a causal convolution and SiLU; `conv` is a vector of each channel's taps, the oldest first.
 * q and k are divided by sqrt(their sum of squares + 1e-6), and q also by sqrt(key_size). For each value head,
 *   S *= exp(-exp(a_log) * softplus(a + dt_bias));  S += k * (sigmoid(b) * (v - S' * k))';
 *   out = RMSNorm(S' * q) * SiLU(z), where `norm` is the weight for one head. */
typedef struct lb_gated_delta_op {
  int32_t out, qkvz, ba, layer, conv, a_log, dt_bias, norm;
  float epsilon;
} lb_gated_delta_op;

/* Each row goes through the `top_k` gated MLPs that the router ranks highest, and their outputs are summed with
 * weights. Scores are the softmax or sigmoid of router_in * router' + router_bias. Experts rank by score + choice_bias,
 * and the lower index wins a tie. A weight is the score, renormalized or not, * scale * expert_scales. The vectors are
 * all optional, and the experts' biases are stacked as their matrices are. */
typedef struct lb_moe_op {
  int32_t out, in, router, gate_up, down;
  int32_t activation; /* lb_activation */
  int32_t top_k;
  int32_t renormalize; /* whether the chosen experts' scores are scaled to sum to 1 */
  int32_t router_in, router_bias, choice_bias, expert_scales, gate_up_bias, down_bias;
  int32_t scoring; /* lb_scoring */
  /* The experts fall into equal groups, and only those of the `top_groups` best can be chosen. A group ranks by the sum
   * of its `group_ranked_by` best, which is 1 or 2. */
  int32_t group_count, top_groups, group_ranked_by;
  float scale;
  /* If the limit is not 0, this replaces the activation: with g = min(gate, limit) and u = up clamped to the limit on
   * both sides, (u + 1) * g * sigmoid(alpha * g). */
  float swiglu_limit, swiglu_alpha;
} lb_moe_op;

/* Any buffer of these three ops may be a residual. */

/* residual = (residual + gain * delta) * scale. Both are optional vectors, and the scale has a single element. */
typedef struct lb_add_op {
  int32_t residual, delta, gain, scale;
} lb_add_op;

/* buffer *= activation(the columns of `gate` from `first_column` on). A gate of one column serves for all. */
typedef struct lb_gate_op {
  int32_t buffer, gate, first_column;
  int32_t activation; /* lb_activation */
} lb_gate_op;

/* The columns of `out` from `first_column` on = `in`, clamped to `min` and `max`: optional one-element vectors. */
typedef struct lb_copy_op {
  int32_t out, in, first_column, min, max;
} lb_copy_op;

/* LB_OP_ALL_REDUCE sums the buffer over the ranks. LB_OP_SELECT_SAMPLED_ROWS keeps only the rows that are sampled. */
typedef struct lb_in_place_op {
  int32_t buffer;
} lb_in_place_op;

/* Samples from logit_scale * in * head'. The head is sharded by tokens, and the first rank samples for all. */
typedef struct lb_sample_op {
  int32_t in, head;
  float logit_scale;
  float softcap; /* as in lb_attention_op */
} lb_sample_op;

/* Adds a plane of the encoder cache to each row that has a slot in it. */
typedef struct lb_add_encoded_op {
  int32_t residual, plane;
} lb_add_encoded_op;

/* The ops from here on are an encoder's, which also has norms, linears, adds, gates, copies and all-reduces. */

/* A row is a patch, by channel, frame, y and x. Every frame is the same. A value is pixel * scale + shift. */
typedef struct lb_patches_op {
  int32_t out, patch_size, frames;
  float scale[3], shift[3];
  int32_t channels_last; /* whether a row is by frame, y, x and channel instead */
} lb_patches_op;

/* out, a residual = (in, or the class token for a row with no patch) + the weighted sum of the row's learned
 * positions. The class token and the table are optional. */
typedef struct lb_embed_patches_op {
  int32_t out, in, class_token, position_table;
} lb_embed_patches_op;

/* A row of `qkv` is equally many query, key and value heads. Applies RMSNorm to the queries and to the keys and then
 * RoPE, in place and both optional. The norms' size says whether they are over each head or over all. */
typedef struct lb_encoder_rope_op {
  int32_t qkv, head_size, rope, query_norm, key_norm;
  float epsilon;
  int32_t value_norm; /* whether each value head gets an RMSNorm with no weight */
} lb_encoder_rope_op;

/* Attention of each row over all rows of its piece, or of its window. */
typedef struct lb_encoder_attention_op {
  int32_t out, qkv, head_size, windowed;
  double scale;
} lb_encoder_attention_op;

/* Each output row is the piece's `merged_rows` of `in`, end to end. `in` may be a residual. */
typedef struct lb_merge_op {
  int32_t out, in;
  /* If not 0, an output row is instead (scale * the mean of this many rows - shift) * gain, both optional. */
  int32_t pooled_rows, shift, gain;
  float scale;
} lb_merge_op;

/* Writes the output rows to their slots, in a plane of the encoder cache. Later ops are back on the piece's rows. */
typedef struct lb_store_encoded_op {
  int32_t in, plane;
} lb_store_encoded_op;

typedef union lb_op_params {
  lb_embed_op embed;
  lb_norm_op norm;
  lb_linear_op linear;
  lb_rope_and_cache_op rope_and_cache;
  lb_attention_op attention;
  lb_moe_op moe;
  lb_in_place_op all_reduce, select_sampled_rows;
  lb_sample_op sample;
  lb_add_encoded_op add_encoded;
  lb_add_op add;
  lb_gate_op gate;
  lb_copy_op copy;
  lb_mean_squares_op mean_squares;
  lb_latent_queries_op latent_queries;
  lb_latent_values_op latent_values;
  lb_gated_delta_op gated_delta;
  lb_patches_op patches;
  lb_embed_patches_op embed_patches;
  lb_encoder_rope_op encoder_rope;
  lb_encoder_attention_op encoder_attention;
  lb_merge_op merge;
  lb_store_encoded_op store_encoded;
} lb_op_params;

typedef struct lb_op {
  int32_t kind; /* lb_op_kind */
  lb_op_params params;
} lb_op;

/* A forward pass. A decoder's starts with LB_OP_EMBED and ends with LB_OP_SAMPLE. An encoder's starts with
 * LB_OP_PATCHES and ends with LB_OP_STORE_ENCODED. */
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
  int32_t weight_count, buffer_count, cache_group_count, rope_count;
  int32_t vocab_size;
  lb_graph decoder;
  lb_graph encoder; /* may have no ops */
  int32_t max_piece_rows;
  lb_state_shape state;
} lb_model;

typedef struct lb_settings {
  int32_t ranks;   /* of tensor parallelism: GPUs, or groups of threads */
  int32_t threads; /* for all ranks together */
  int32_t block_size;
  int32_t dtype; /* LB_F16 or LB_BF16: the format of a GPU's activations, float weights and float cache */
  /* A GPU sizes its workspace by these, and refuses a larger step. The CPU's workspace grows as needed. */
  int32_t max_step_tokens, max_sequences, max_samples, max_positions;
  int32_t cuda_graphs;   /* whether a GPU replays decode steps as CUDA graphs */
  int32_t encoder_slots; /* the encoder cache's rows, on any back end; it has at least one */
} lb_settings;

/* ---- Loading ---- */

/* Whole rows of one unsharded weight. Their data is [rows, columns], or [columns, rows] if transposed. */
typedef struct lb_slab {
  int32_t weight;
  int32_t format; /* lb_format, of the data */
  int32_t first_row, rows, columns;
  int32_t transposed;
} lb_slab;

/* The tensors of a quantized matrix, as stored. A slab of it is every `output_step`th output from `first_output` on,
 * and is never transposed. A weight of floats is given the dequantized values. */
typedef struct lb_packed {
  const void* codes;
  const uint32_t* zeros; /* may be null, unless it is AWQ or GPTQ */
  const void* scales;    /* in the slab's format: one for each block of `block_rows` outputs and `group_size` inputs */
  const int32_t* groups; /* g_idx: each input's group, or null if they are in order */
  int32_t packing;       /* lb_packing */
  int32_t format;        /* lb_format, of the codes */
  int32_t group_size, block_rows, outputs, first_output, output_step;
  float tensor_scale; /* multiplies every scale */
} lb_packed;

/* ---- Steps. Most of these structs have 32-bit fields only, so that a caller can fill a typed array with them. */

/* The tokens of one sequence that go to cache positions [start, start + length). */
typedef struct lb_chunk {
  int32_t start, length;
  int32_t carried_sample; /* the previous step's sample that is this chunk's last token, or LB_NONE */
  int32_t long_rope;
  int32_t state_slot; /* has the recurrent state before the chunk; LB_NONE for zeros, or if the model has none */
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

/* A part of an image that is encoded by itself. */
typedef struct lb_piece {
  const uint8_t* pixels;         /* by y, x and channel; any beyond the last whole patch are left out */
  const int32_t* patches;        /* for each row, its patch in reading order, or LB_NONE for the class token */
  const int32_t* position_ids;   /* `positions_per_row` for each row, if the encoder has a position table */
  const float* position_weights; /* one for each of those; if null, all are 1 */
  const int32_t* rope_positions; /* two for each row, if the encoder has a rope */
  const int32_t* window_ends;    /* the row after each window's last; if null, there is one window */
  const int32_t* merged_rows;    /* for each output row, the rows that a merge joins */
  const int32_t* slots;          /* for each output row, its place in the encoder cache */
  int32_t width, height, row_count, positions_per_row, window_count, merged_row_count, slot_count;
} lb_piece;

/* An encoder's ops fall into stages: one starts at each attention, at each merge and after each store. A stage runs on
 * the piece's rows, or after a merge its output rows, in slices of LB_ENCODER_SLICE_ROWS. This asks for the slices
 * [from, to), counted through all stages. One piece is under way at a time: `from` is where its last work ended, or 0
 * to start `piece`. */
typedef struct lb_encoder_work {
  const lb_piece* piece;
  int32_t from, to;
} lb_encoder_work;

/* A ragged batch, with a row for each token. A list with no count holds each chunk's or sample's share in turn. */
typedef struct lb_step {
  const lb_chunk* chunks;
  const int32_t* tokens;
  const int32_t* positions;       /* three for each token; if null, all three are its position in the cache */
  const float* rope_theta_scales; /* dynamic NTK: for each token, what multiplies RoPE's base; may be null */
  const int32_t* encoder_slots;   /* for each token, the slot that has its embedding, or LB_NONE; may be null */
  /* For each chunk, a table of ceil((start + length) / block_size) blocks for each cache group. An entry that lies
   * wholly before the window of the chunk's first token is never read, and may be LB_NONE. */
  const int32_t* block_tables;
  const int32_t* embedded_rows;     /* the rows whose embedding is supplied, in rising order */
  const float* embeddings;          /* one for each of those rows */
  const lb_sample_request* samples; /* in rising order of their rows */
  const lb_token_value* biases;
  const int32_t* histories;
  const uint32_t* bitmasks; /* ceil(vocab_size / 32) words each; token t is allowed if bit t % 32 of word t / 32 is */
  const lb_block_copy* copies;         /* made before anything else */
  const lb_encoder_work* encoder_work; /* done in order, before the chunks, of which there may then be none */
  int32_t chunk_count, embedded_row_count, sample_count, bitmask_count, copy_count, encoder_work_count;
  /* If the model has recurrent state: for each token, the slot that gets the state after it, or LB_NONE. A chunk's last
   * token must have one, which may be the chunk's `state_slot`. No other slot that is written is used twice in a step,
   * and that one by no other chunk. */
  const int32_t* saved_states;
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

/* Runs a tiny model with this dtype and head size, and fails unless the GPU's kernels agree with the reference. A size
 * above 512 is MLA's. The CPU's library refuses the call. */
LB_API int32_t lb_self_check(int32_t dtype, int32_t head_size);

/* `models` has one entry for each rank. */
LB_API int32_t lb_create(const lb_settings* settings, const lb_model* models, lb_engine** engine);

/* Reads a slab's bytes from an open file, on the engine's threads. A file that ends too soon is a bad argument. */
LB_API int32_t lb_read_file(lb_engine* engine, int32_t descriptor, int64_t offset, void* data, int64_t size);

/* Every weight must be written once, whole, before the first step. Each rank keeps its own shard. */
LB_API int32_t lb_write_weight(lb_engine* engine, const lb_slab* slab, const void* data);
LB_API int32_t lb_write_packed_weight(lb_engine* engine, const lb_slab* slab, const lb_packed* packed);

/* Once, after the weights and before the first step, so that the cache can take the memory that is left. A GPU then
 * captures its CUDA graphs. `state_slots` is for a model with recurrent state. */
LB_API int32_t lb_allocate_cache(lb_engine* engine, int32_t block_count, int32_t state_slots);

/* Starts a step; the CPU also finishes it. `heartbeat`, if not null, goes up by one after each attention or gated delta
 * op, and after each few slices of encoder work. A step that counts bitmasks but leaves `bitmasks` null stops before it
 * samples, and waits for lb_sample. */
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
