#include "model/config.h"

#include <climits>

#include "model/require.h"

namespace lb {

Config::Config(const lb_shape& shape, const float* frequencies, const int32_t* layer_windows,
               const lb_settings& settings)
    : lb_shape(shape), lb_settings(settings) {
  // Far above any real model, and low enough that no product of sizes overflows.
  constexpr int kMaxWidth = 1 << 24, kMaxCount = 1 << 12;
  for (int width :
       {vocab_size, hidden_size, intermediate_size, block_size, max_step_tokens, max_sequences, max_positions}) {
    require(width > 0 && width <= kMaxWidth, "a width or a limit is not between 1 and 16,777,216");
  }
  for (int count : {layer_count, head_count, kv_head_count, threads}) {
    require(count > 0 && count <= kMaxCount, "a count of layers, heads or threads is not between 1 and 4,096");
  }
  require(head_count % kv_head_count == 0, "the KV heads do not divide the query heads");
  require(head_size > 0 && head_size <= kMaxHeadSize && head_size % 16 == 0,
          "the head size is not a multiple of 16 up to 256");
  require(block_size % 16 == 0, "the block size is not a multiple of 16");
  require(within(learned_positions, kMaxWidth), "the number of learned positions is out of range");
  require(norm == LB_RMS_NORM || norm == LB_LAYER_NORM, "unknown norm");
  require(activation == LB_SILU || activation == LB_GELU_TANH, "unknown activation");
  require(layer_windows && (frequencies || !uses_rope()), "the windows or the rope frequencies are missing");

  if (uses_rope()) rope_frequencies.assign(frequencies, frequencies + head_size / 2);
  for (int layer = 0; layer < layer_count; ++layer) {
    const int window = layer_windows[layer];
    require(window > 0 || window == LB_NONE, "a window is empty");
    windows.push_back(window == LB_NONE ? INT_MAX : window);
  }
}

}  // namespace lb
