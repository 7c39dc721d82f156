#pragma once

#include <vector>

#include "llmbench.h"

namespace lb {

constexpr int kMaxHeadSize = 256;

// A model's shape and an engine's settings, checked.
struct Config : lb_shape, lb_settings {
  Config(const lb_shape& shape, const float* frequencies, const int32_t* layer_windows, const lb_settings& settings);

  bool uses_rope() const { return learned_positions == 0; }
  int group_size() const { return head_count / kv_head_count; }
  int query_width() const { return head_count * head_size; }
  int kv_width() const { return kv_head_count * head_size; }
  int qkv_width() const { return query_width() + 2 * kv_width(); }

  int block_count = 0;  // until the cache is allocated
  std::vector<float> rope_frequencies;
  std::vector<int> windows;  // INT_MAX where a layer has none
};

}  // namespace lb
