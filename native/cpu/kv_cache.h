#pragma once

#include "cpu/pages.h"
#include "cpu/simd.h"
#include "model/step.h"

namespace lb::cpu {

constexpr int kTileTokens = 16;

// Keys and values of type T, laid out as [block][layer][KV head][keys, values][tiles of kTileTokens]. A key tile is
// [dimension][token] and a value tile [token][dimension], so that neither product of attention sums across lanes.
// A block is contiguous, and takes no memory until it is written.
template <class T>
class KvCache {
 public:
  explicit KvCache(const Config& config)
      : config_(config),
        values_offset_(size_t(config.block_size) * size_t(config.head_size)),
        block_size_(2 * values_offset_ * size_t(config.kv_head_count) * size_t(config.layer_count)) {}

  void allocate(int block_count) {
    require(block_size_ * sizeof(T) <= (SIZE_MAX / 2) / size_t(block_count), "the cache is too large");
    pages_ = Pages(block_size_ * sizeof(T) * size_t(block_count));
  }

  // The keys of positions from tile * kTileTokens. Their values are values_offset() further on.
  T* key_tile(const Chunk& chunk, int layer, int head, int tile) const {
    const int position = tile * kTileTokens;
    return block(chunk.blocks[position / config_.block_size]) +
           size_t(layer * config_.kv_head_count + head) * 2 * values_offset_ +
           size_t(position % config_.block_size) * size_t(config_.head_size);
  }

  size_t values_offset() const { return values_offset_; }

  void write(const Chunk& chunk, int layer, int head, int position, const float* key, const float* value) {
    T* keys = key_tile(chunk, layer, head, position / kTileTokens);
    const int token = position % kTileTokens;
    for (int first = 0; first < config_.head_size; first += kLanes) {
      T narrowed[kLanes];
      store(narrowed, load(key + first));
      for (int lane = 0; lane < kLanes; ++lane) keys[(first + lane) * kTileTokens + token] = narrowed[lane];
      store(keys + values_offset_ + token * config_.head_size + first, load(value + first));
    }
  }

  void copy(lb_block_copy copy) { std::memcpy(block(copy.to), block(copy.from), block_size_ * sizeof(T)); }

 private:
  T* block(int index) const { return reinterpret_cast<T*>(pages_.data()) + size_t(index) * block_size_; }

  const Config& config_;
  const size_t values_offset_, block_size_;
  Pages pages_;
};

}  // namespace lb::cpu
