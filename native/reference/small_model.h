// Small decoders with seeded weights, for the GPU's start-up check and for tests. Real architectures are built in
// TypeScript, which these programs cannot run.
#pragma once

#include <deque>

#include "reference/seeded.h"

namespace lb::reference {

// Two layers, as wide as the decoder and with its kinds of norm and MLP.
struct SmallEncoder {
  static constexpr int kPatchSize = 2, kPositions = 30;

  int max_rows = 0;  // 0 for a model without one
  int head_size = 16, frames = 1, merge_factor = 4;
  bool class_token = false, learned_positions = false, rope = false;
  bool first_norm = false, branch_gains = false;
  bool windowed = false;    // the first layer
  bool deep_stack = false;  // plane 1 comes from the first layer, and is added in the decoder's first
  int qk_norm_heads = 0;    // that share a QK norm
  bool channels_last = false, value_norm = false;
  bool clamped = false;  // the output of attention and of the MLP
  bool pools = false;    // in place of joining rows
  int pair_distance = 0;
};

// How a token's experts are chosen and weighted, beyond the top k of a softmax.
struct SmallRouting {
  int scoring = LB_SCORE_SOFTMAX;
  int group_count = 1, top_groups = 1, group_ranked_by = 1;
  float scale = 1, swiglu_limit = 0;
  bool own_input = false, choice_bias = false, expert_scales = false;
  bool biases = false;         // the router's and the experts'
  bool shared_expert = false;  // with a gate
};

// By default a Llama, with sizes that fill no vector or panel evenly.
struct SmallModel {
  // The first rank's, with its cache allocated.
  Config config() const;
  // An empty step for this model. With two cache groups, the second uses the blocks from `block_count` on.
  StepData new_step() const;

  int vocab_size = 101, hidden_size = 42, intermediate_size = 75, layer_count = 2;
  int head_count = 3, kv_head_count = 1, head_size = 16;
  bool layer_norm = false, gated = true, tied_head = true;
  bool qk_norm = false, qkv_bias = false, attention_out_bias = false, mlp_bias = false;
  int activation = LB_SILU;
  int learned_positions = 0;  // a model with none uses RoPE
  int rotary_dims = 0;        // 0 for the whole head
  double rope_base = 1e4, long_rope_base = 3e5;
  float rope_scale = 1;
  bool mrope = false;  // pair i takes position i % 3
  float embedding_scale = 1, residual_scale = 1, logit_scale = 1;
  double attention_scale = 0;  // 0 for 1 / sqrt(head size)
  // The second layer gets a cache group of its own if its window or its head size differs from the first's.
  int windows[2] = {LB_NONE, LB_NONE};
  int second_head_size = 0;
  // If there are experts, they replace the second layer's MLP.
  int expert_count = 0, top_k = 0, expert_size = 0;
  bool renormalize_experts = false;
  SmallRouting routing;
  float norm_offset = 0, token_scale = 1, attention_softcap = 0, logit_softcap = 0;
  bool post_norms = false;  // on attention's output, with no weight; and a scale on the residual after it
  bool sinks = false, value_norm = false, output_gate = false, qk_norm_all_heads = false, bidirectional = false;
  int projections = LB_QKV;
  bool shared_cache = false;  // the second layer has only queries, and only the sampled rows
  int query_period = 0, pair_distance = 0;
  int layer_input_size = 0;  // of a second embedding, which gates a branch of each layer
  // MLA, in place of `kv_head_count` heads. The rest of `head_size` is for RoPE.
  int latent_size = 0, latent_key_size = 24, latent_value_size = 40;
  // The first layers are gated delta layers. A sequence's slot has the number of its first block.
  lb_state_shape state{};
  SmallEncoder encoder;

  int weight_format = LB_BF16, cache_format = LB_F32;
  int quantized_format = LB_NONE, group_size = 0;  // of the layers' matrices
  lb_settings settings{1, 2, 16, LB_BF16, 2048, 128, 128, 2048, true, 0};
  int block_count = 160;  // for each cache group
};

// The arrays behind one rank's lb_model.
class ModelData {
 public:
  explicit ModelData(const SmallModel& model, int rank = 0);
  ModelData(const ModelData&) = delete;

  lb_model view() const;
  // Every weight, whole, in f32.
  std::vector<std::pair<lb_slab, Values>> random_weights() const;

  std::vector<lb_weight> weights;
  std::vector<lb_buffer> buffers;
  std::vector<lb_cache_group> cache_groups;
  std::vector<lb_rope> ropes;
  std::vector<lb_op> ops, encoder_ops;

 private:
  struct Affine {
    int weight, bias;
  };

  struct Heads {
    static int total(const std::vector<Heads>& axes);

    int count, size;
  };

  int add_weight(lb_weight weight, std::vector<lb_span> shard_rows, float mean = 0);
  int add_vector(int size, float mean = 0);
  int add_shared_vector(std::vector<lb_span> shard_rows, int size, float mean = 0, int experts = 0);
  int add_buffer(int width, bool is_residual = false);
  Affine add_norm_weights();
  Affine add_matrix(lb_weight weight, std::vector<lb_span> shard_rows, bool biased);
  void add_cache_group(int layer_count, int head_size, int window);
  lb_op_params& add_op(lb_op_kind kind);
  int norm(Affine weights, int delta);
  int linear(int in, Affine weights, int width, int activation = LB_IDENTITY);
  int all_reduce(int buffer);
  // The rank's rows of a weight with these axes, each of some heads of some size. KV heads may be replicated.
  std::vector<lb_span> share_heads(const std::vector<Heads>& axes) const;
  int head_vector(const std::vector<Heads>& axes, float mean = 0);
  int head_linear(int in, const std::vector<Heads>& axes, bool biased = false);
  int whole_linear(int in, int outputs, int activation = LB_IDENTITY);
  int copy(int in, bool clamped = false);
  int layer_inputs();
  int layer_input_branch(int inputs, int layer, int delta);
  int post_norm(int delta);
  int latent_attention(int in, int layer);
  int gated_delta(int in, int layer);
  void select_sampled_rows(std::vector<int> live);
  int attention_output(int attended);
  int attention(int in, int layer);
  // These two give the rank's part of the sum.
  int mlp(int in, int experts);
  int moe(int in, int gate_up, int down);
  void sample(int delta, Affine final_norm, int head);
  void add_encoder();
  int encoder_attention(int in, int rope, bool windowed);
  void store_encoded(int plane);

  const SmallModel model_;
  const int rank_, ranks_;
  int residual_ = 0;  // the buffer
  std::deque<std::vector<lb_span>> spans_;
  std::deque<Values> frequencies_;
  std::vector<int32_t> axes_;
  Values means_;  // of each weight's values
};

// The models of all ranks, as lb_create takes them.
struct RankModels {
  explicit RankModels(const SmallModel& model);

  std::deque<ModelData> data;
  std::vector<lb_model> views;
};

}  // namespace lb::reference
