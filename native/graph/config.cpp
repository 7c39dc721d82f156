#include "graph/config.h"

#include <algorithm>
#include <climits>

#include "graph/numbers.h"

namespace lb {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxWidth = 1 << 24, kMaxCount = 1 << 12;

}  // namespace

Config::Config(const lb_shape& shape, const float* frequencies, const int32_t* layer_windows,
               const int32_t* sparse_layers, const lb_settings& settings)
    : lb_shape(shape), lb_settings(settings), whole(shape) {
  for (int width :
       {vocab_size, hidden_size, intermediate_size, block_size, max_step_tokens, max_sequences, max_positions}) {
    require(width > 0 && width <= kMaxWidth, "a width or a limit is not between 1 and 16,777,216");
  }
  for (int count : {layer_count, head_count, kv_head_count, threads, ranks}) {
    require(count > 0 && count <= kMaxCount, "a count of layers, heads, threads or ranks is not between 1 and 4,096");
  }
  require(head_count % kv_head_count == 0, "the KV heads do not divide the query heads");
  require(head_size > 0 && head_size <= kMaxHeadSize && head_size % 16 == 0,
          "the head size is not a multiple of 16 up to 256");
  with_type(weight_format, [](auto) {});  // refuses an unknown one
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
    sparse.push_back(sparse_layers && sparse_layers[layer]);
  }
  check_experts();
  check_bits();
  check_ranks();
}

void Config::check_experts() const {
  if (std::count(sparse.begin(), sparse.end(), true) == 0)
    return require(expert_count == 0, "no layer has the experts");
  require(expert_count > 0 && expert_count <= kMaxCount && expert_size > 0 &&
              int64_t{expert_count} * std::max(expert_size, hidden_size) <= 16 * kMaxWidth,
          "the number of experts, or their size, is out of range");
  require(experts_per_token > 0 && experts_per_token <= std::min(expert_count, kMaxChosenExperts),
          "a token's experts are not between 1 and 32, or are more than there are");
  require(gated && !mlp_bias, "experts must be gated, and have no biases");
}

void Config::check_bits() const {
  for (int bits : {layer_bits, table_bits, cache_bits})
    require(bits == 0 || bits == 4 || bits == 8, "bits are not 0, 4 or 8");
  require(table_bits != 4, "the embedding cannot have 4 bits");
  require(layer_bits != 4 || packed_group == 32 || packed_group == 64 || packed_group == 128,
          "a group of 4-bit weights is not 32, 64 or 128");
}

void Config::check_ranks() const {
  require(head_count % ranks == 0 && (kv_head_count % ranks == 0 || ranks % kv_head_count == 0),
          "the ranks cannot share the heads evenly");
  // The first rank's share is the narrowest.
  require(tokens_of(ranks - 1).count > 0 && share_of(intermediate_size, 0).count > 0 &&
              (expert_count == 0 || share_of(expert_size, 0).count > 0),
          "the model is too narrow for so many ranks");
}

Span Config::tokens_of(int index) const {
  const int most = ceil_div(vocab_size, ranks);
  return {index * most, std::min(most, vocab_size - index * most)};
}

Span Config::share_of(int width, int index) const {
  // No cut splits a group of 4-bit weights, or leaves a GPU's rows unaligned.
  const int unit = layer_bits == 4 ? packed_group : 8;
  const auto edge = [&](int at) { return std::min(int(int64_t{ceil_div(width, unit)} * at / ranks) * unit, width); };
  return {edge(index), edge(index + 1) - edge(index)};
}

Config Config::of_rank(int index, Communicator& ranks_communicator) const {
  Config own = *this;
  own.rank = index;
  own.communicator = &ranks_communicator;
  own.threads = std::max((threads + ranks - 1 - index) / ranks, 1);
  own.head_count = head_count / ranks;
  own.first_head = index * own.head_count;
  // Where there are more ranks than KV heads, several hold the same one.
  own.kv_head_count = std::max(kv_head_count / ranks, 1);
  own.first_kv_head = own.first_head / group_size();
  const Span dense = share_of(intermediate_size, index), expert = share_of(expert_size, index);
  own.first_intermediate = dense.first;
  own.intermediate_size = dense.count;
  own.first_expert_column = expert.first;
  own.expert_size = expert.count;
  return own;
}

}  // namespace lb
