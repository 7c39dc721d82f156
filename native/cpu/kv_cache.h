#pragma once

#include "cpu/pages.h"
#include "cpu/simd.h"
#include "graph/quantization.h"
#include "graph/step.h"

namespace lb::cpu {

constexpr int kTileTokens = 16;

// A quantised cache's codes: one in a byte, or two.
struct Code {
  uint8_t bits;
};
struct CodePair {
  uint8_t bits;
};

template <class T>
constexpr int kCodeBits = std::is_same_v<T, Code>       ? 8
                          : std::is_same_v<T, CodePair> ? 4
                                                        : 0;

// How many T hold so many values.
template <class T, class Count>
constexpr Count slots_for(Count values) {
  return kCodeBits<T> == 4 ? values / 2 : values;
}

LB_INLINE Vec load(const Code* from) { return __builtin_convertvector(load_bytes(from), Vec); }
LB_INLINE Vec load(const CodePair* from) { return __builtin_convertvector(load_nibbles(from), Vec); }

// What follows a tile's codes, for each token.
struct TileScales {
  F16 scales[kTileTokens], zeros[kTileTokens];
};

// Keys and values of type T, laid out as [block][layer][KV head][keys, values][tiles of kTileTokens]. A key tile is
// [dimension][token] and a value tile [token][dimension], so that neither product of attention sums across lanes.
// A block is contiguous, and takes no memory until it is written.
template <class T>
class KvCache {
 public:
  explicit KvCache(const Config& config)
      : config_(config),
        tile_size_(slots_for<T>(kTileTokens * size_t(config.head_size)) + (kCodeBits<T> ? sizeof(TileScales) : 0)),
        values_offset_(size_t(config.block_size / kTileTokens) * tile_size_),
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
           size_t(position % config_.block_size / kTileTokens) * tile_size_;
  }

  size_t values_offset() const { return values_offset_; }
  size_t tile_bytes() const { return tile_size_ * sizeof(T); }

  static const TileScales& scales_of(const T* tile, int head_size) {
    return *reinterpret_cast<const TileScales*>(tile + slots_for<T>(kTileTokens * head_size));
  }

  // With 4 bits, two threads must not write to one tile at once.
  void write(const Chunk& chunk, int layer, int head, int position, const float* key, const float* value) {
    T* keys = key_tile(chunk, layer, head, position / kTileTokens);
    const int token = position % kTileTokens;
    if constexpr (kCodeBits<T> != 0) {
      write_codes(keys, token, key, token, kTileTokens);
      write_codes(keys + values_offset_, token, value, token * config_.head_size, 1);
    } else {
      for (int first = 0; first < config_.head_size; first += kLanes) {
        T narrowed[kLanes];
        store(narrowed, load(key + first));
        for (int lane = 0; lane < kLanes; ++lane) keys[(first + lane) * kTileTokens + token] = narrowed[lane];
        store(keys + values_offset_ + token * config_.head_size + first, load(value + first));
      }
    }
  }

  void copy(lb_block_copy copy) { std::memcpy(block(copy.to), block(copy.from), block_size_ * sizeof(T)); }

 private:
  T* block(int index) const { return reinterpret_cast<T*>(pages_.data()) + size_t(index) * block_size_; }

  // The codes go to places `first`, `first + step` and so on.
  void write_codes(T* tile, int token, const float* values, unsigned first, unsigned step) const {
    const int size = config_.head_size;
    const CacheScale scale(values, size, kCodeBits<T>);
    auto& scales = const_cast<TileScales&>(scales_of(tile, size));
    scales.scales[token] = scale.scale;
    scales.zeros[token] = scale.zero;
    uint8_t codes[kMaxHeadSize];
    scale.encode(values, size, codes);
    for (unsigned at = 0, place = first; at < unsigned(size); ++at, place += step) {
      if constexpr (kCodeBits<T> == 8) {
        tile[place].bits = codes[at];
      } else {
        constexpr unsigned kHalf = kLanes / 2;
        uint8_t& pair = tile[place / kLanes * kHalf + place % kHalf].bits;
        pair = uint8_t(place & kHalf ? (pair & 0x0f) | codes[at] << 4 : (pair & 0xf0) | codes[at]);
      }
    }
  }

  const Config& config_;
  const size_t tile_size_, values_offset_, block_size_;
  Pages pages_;
};

}  // namespace lb::cpu
