#pragma once

#include <vector>

#include "llmbench.h"

namespace lb {

class Communicator;

constexpr int kMaxHeadSize = 256;
constexpr int kMaxChosenExperts = 32;

struct Span {
  int first, count;

  int end() const { return first + count; }
  bool holds(int index) const { return index >= first && index < end(); }
};

// A model's shape and an engine's settings, checked. Under tensor parallelism it describes one rank, which is itself a
// model with fewer heads and a narrower feed-forward layer.
struct Config : lb_shape, lb_settings {
  // `sparse_layers` may be null.
  Config(const lb_shape& shape, const float* frequencies, const int32_t* layer_windows, const int32_t* sparse_layers,
         const lb_settings& settings);

  Config of_rank(int index, Communicator& ranks_communicator) const;

  bool uses_rope() const { return learned_positions == 0; }
  int group_size() const { return head_count / kv_head_count; }
  int query_width() const { return head_count * head_size; }
  int kv_width() const { return kv_head_count * head_size; }
  int qkv_width() const { return query_width() + 2 * kv_width(); }
  // The rows of the embedding and of the head that a rank holds. All but the last have as many as the first.
  Span tokens_of(int index) const;

  int block_count = 0;  // until the cache is allocated
  std::vector<float> rope_frequencies;
  std::vector<int> windows;  // INT_MAX where a layer has none
  std::vector<bool> sparse;

  lb_shape whole;
  int rank = 0;
  Communicator* communicator = nullptr;  // null with one rank
  // Where this rank's share starts in the whole model.
  int first_head = 0, first_kv_head = 0, first_intermediate = 0, first_expert_column = 0;

 private:
  void check_experts() const;
  void check_bits() const;
  void check_ranks() const;
  Span share_of(int width, int index) const;
};

}  // namespace lb
