#pragma once

#include <cstddef>
#include <vector>

#include "llmbench.h"

namespace lb {

class Communicator;

constexpr int kMaxHeadSize = 256;
constexpr int kMaxChosenExperts = 32;
// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxWidth = 1 << 24, kMaxCount = 1 << 12;

struct Span {
  int first, count;

  int end() const { return first + count; }
  bool holds(int index) const { return index >= first && index < end(); }
};

// A checked lb_cache_group, whose window is INT_MAX for full attention.
struct CacheGroup : lb_cache_group {
  explicit CacheGroup(const lb_cache_group& given);

  // The query heads that share a KV head under GQA.
  int gqa_ratio() const { return head_count / kv_head_count; }
  int query_width() const { return head_count * head_size; }
  int kv_width() const { return kv_head_count * head_size; }
  int qkv_width() const { return query_width() + 2 * kv_width(); }
};

// A checked copy of an lb_rope, in which all three lists have an entry for each pair.
struct Rope {
  explicit Rope(const lb_rope& given);

  int pair_count() const { return int(frequencies.size()); }

  std::vector<float> frequencies, long_frequencies;
  std::vector<int32_t> axes;
  float scale;
};

// What one rank's back end must know before it is given any weight or op. `threads` is the rank's own share.
struct Config : lb_settings {
  Config(const lb_settings& settings, const lb_model& model, int own_rank = 0, Communicator* shared = nullptr);

  // The rows of the embedding and of the LM head that a rank holds.
  Span vocab_shard(int of_rank) const;
  int bitmask_words() const { return (vocab_size + 31) / 32; }

  int vocab_size;
  int max_piece_rows;  // 0 without an encoder
  std::vector<CacheGroup> cache_groups;
  std::vector<Rope> ropes;
  int rank;
  Communicator* communicator;  // null with one rank
  int block_count = 0;         // until the cache is allocated
};

void check_settings(const lb_settings& settings);

}  // namespace lb
