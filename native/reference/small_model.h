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
  // Adds graph 1, which samples after the first layer.
  bool early_exit_graph = false;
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
  std::vector<lb_op> ops, early_exit_ops, encoder_ops;

 private:
  struct Affine {
    int weight, bias;
  };

  int add_weight(lb_weight weight, std::vector<lb_span> shard_rows, float mean = 0);
  int add_vector(int size, float mean = 0);
  int add_buffer(int width, bool is_residual = false);
  Affine add_norm_weights();
  Affine add_matrix(lb_weight weight, std::vector<lb_span> shard_rows, bool biased);
  void add_cache_group(int layer_count, int head_size, int window);
  lb_op_params& add_op(lb_op_kind kind);
  int norm(Affine weights, int delta);
  int linear(int in, Affine weights, int width, int activation = LB_IDENTITY);
  int all_reduce(int buffer);
  int qkv_linear(int in, int head_size, int kv_heads);
  int attention_output(int attended, int head_size);
  int attention(int in, int layer);
  int mlp(int in, int experts);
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
  std::vector<lb_graph> graphs_;
};

// The models of all ranks, as lb_create takes them.
struct RankModels {
  explicit RankModels(const SmallModel& model);

  std::deque<ModelData> data;
  std::vector<lb_model> views;
};

}  // namespace lb::reference
