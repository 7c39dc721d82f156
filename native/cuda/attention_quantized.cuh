// A quantized KV cache is copied to shared memory as codes, and dequantized there into a 16-bit tile.
#pragma once

#include "cuda/attention_tiles.cuh"

namespace lb::cuda {

// Copies whole runs: first those of the keys, then those of the values.
template <class Tile>
__device__ void fetch_codes(char* to, const KvCacheView& cache, const Work& work, int first_key, int end) {
  const int bytes = cache.run_bytes();
#pragma unroll 1
  for (int key = first_key; key < min(first_key + Tile::kKeys, end); key += 16, to += bytes) {
    const char* keys =
        cache.run_at(work.task.block_table[key / cache.block_size], work.kv_head, key % cache.block_size);
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * Tile::kThreads) {
      copy_async(to + at, keys + at, true);
      copy_async(to + Tile::kCodeStageBytes / 2 + at, keys + cache.keys_to_value_codes() + at, true);
    }
  }
}

// Keys from `end` on become zeros, as in fetch_keys_and_values.
template <class Tile>
__device__ void dequantize_tile(char* tile, const char* codes, const KvCacheView& cache, int first_key, int end) {
  const int piece = threadIdx.x % Tile::kPieces, row_bytes = cache.code_bytes();
#pragma unroll 2
  for (int row = threadIdx.x / Tile::kPieces; row < 2 * Tile::kKeys; row += Tile::kThreads / Tile::kPieces) {
    const int key = row % Tile::kKeys;
    Pack<uint32_t, 4> pairs{};
    if (first_key + key < end && 8 * piece < cache.head_size) {
      const char* run = codes + row / Tile::kKeys * (Tile::kCodeStageBytes / 2) + key / 16 * cache.run_bytes();
      float scale_and_zero[2];
      load(scale_and_zero, reinterpret_cast<const __half*>(run + 16 * row_bytes) + key % 16 * 2);
      const auto* words = reinterpret_cast<const uint32_t*>(run + key % 16 * row_bytes) + piece * cache.bits / 4;
      const uint32_t halves[] = {words[0], cache.bits == 8 ? words[1] : words[0] >> 16};
      const auto value = [&](int at) {
        const uint32_t code = halves[at / 4] >> at % 4 * cache.bits & ((1u << cache.bits) - 1);
        // This bit trick is several times as fast as an integer-to-float conversion.
        return (__uint_as_float(0x4b000000 | code) - 0x1p23f) * scale_and_zero[0] + scale_and_zero[1];
      };
#pragma unroll
      for (int at = 0; at < 4; ++at)
        pairs.values[at] = pack_pair<typename Tile::Value>(value(2 * at), value(2 * at + 1));
    }
    *reinterpret_cast<Pack<uint32_t, 4>*>(tile + Tile::offset(row, piece)) = pairs;
  }
}

}  // namespace lb::cuda
