// The pieces of flash attention: tiles in shared memory, and a warp's online softmax in tensor-core fragments.
//
// In an accumulator fragment, lane l has rows l / 4 and l / 4 + 8, and columns 2 (l % 4) and the next. Element e is at
// row e / 2 and column e % 2 of those.
#pragma once

#include <cmath>

#include "cuda/attention.h"
#include "cuda/kernel.cuh"

namespace lb::cuda {

constexpr int kLatentTileSize = 576;

// `Size` is the head size, rounded up; the dimensions beyond the real ones are zeros.
// In a prefill the queries are divided among the warps. A decode has few queries, so there the keys are divided.
// A warp has too few registers for the outputs of a head wider than 256. Several warps then compute the same scores,
// and each takes a slice of the values.
// A `Plain` kernel has no softcap, sinks or bidirectional rows. Only so can a warp hold two tiles with heads of 128.
template <class T, int Size, bool Decode, bool Quantized, bool Plain = false>
struct Tiling {
  using Value = T;
  static constexpr bool kDecode = Decode, kQuantized = Quantized, kPlain = Plain;
  static constexpr bool kWide = Size > 256, kLatent = Size == kLatentTileSize;
  static constexpr int kValueSize = kLatent ? 512 : Size;
  // These keep a block within 255 registers a thread, and the 99 KB of shared memory that every GPU allows.
  static constexpr int kKeys = kWide ? 16 : Size == 256 ? 32 : 64;
  static constexpr int kSlices = !kWide ? 1 : Decode ? 4 : 2, kSliceSize = kValueSize / kSlices;
  static constexpr int kWarps = Decode ? kKeys / 16 * kSlices : Size == 128 && !Quantized && !kPlain ? 8 : 4;
  static constexpr int kRowTiles =
      Decode || Size >= 256 || (Size == 128 && !kPlain) ? 1 : 2;  // a warp's tiles of 16 queries
  static constexpr int kQueries = Decode ? kDecodeQueries : kWarps / kSlices * kRowTiles * 16;
  static constexpr int kWarpKeys = Decode || kWide ? 16 : 32;  // scored at a time
  static constexpr int kThreads = kWarps * kWarpSize;

  static constexpr int kPieces = Size / 8;  // a row's 16-byte pieces
  static constexpr int kRowBytes = 16 * kPieces;
  static constexpr int kKeyBytes = kKeys * kRowBytes;
  static constexpr int kKeysToValues = kLatent ? 0 : kKeyBytes;
  static constexpr int kStageBytes = kKeysToValues + kKeyBytes;
  // Codes arrive in two stages of their own, and are dequantized into a single one.
  static constexpr int kCodeStageBytes = 2 * kKeys * (Size + 4);
  static constexpr int kAllStageBytes = kStageBytes + (Quantized ? 2 * kCodeStageBytes : kStageBytes);
  static constexpr int kSharedBytes = kAllStageBytes + kQueries * kRowBytes;

  // Which share of the queries or keys this warp has, and the first dimension of its slice.
  __device__ static int warp_share() { return warp_index() / kSlices; }
  __device__ static int slice_start() { return warp_index() % kSlices * kSliceSize; }

  // An XOR swizzle, so that ldmatrix has no bank conflicts.
  __device__ static int offset(int row, int piece) { return row * kRowBytes + 16 * (piece ^ (row % 8)); }
  // Moves an offset in piece 0 or 1 on by a multiple of 8 rows and of 2 pieces. With constant steps, a whole tile's
  // offsets fit in a few registers.
  __device__ static int advance(int from, int rows, int pieces) {
    return (from ^ (16 * (pieces % 8))) + 16 * (pieces / 8 * 8) + rows * kRowBytes;
  }
};

// A thread block's task, for its KV head.
struct Work {
  // A query past the last stands in for it. Tokens count from the chunk's first.
  __device__ int token(int query) const { return (task.first_query + min(query, task.query_count - 1)) / gqa_ratio; }
  __device__ int position(int query) const { return task.start + token(query); }
  // How many keys after its own the query at this position sees.
  __device__ int keys_ahead(const AttentionArguments& in, int position) const {
    if (!in.rows) return 0;
    const int row = task.first_row + position - task.start;
    return in.rows[in.samples ? in.samples[row].params.row : row].keys_ahead;
  }
  __device__ int head(int query) const { return kv_head * gqa_ratio + (task.first_query + query) % gqa_ratio; }
  // Where the query's head starts, in activations of this width.
  __device__ size_t head_at(int query, int width, int head_size) const {
    return size_t(task.first_row + token(query)) * width + head(query) * head_size;
  }

  AttentionTask task;
  int kv_head, gqa_ratio;
};

template <class Tile>
__device__ void fetch_queries(char* to, const AttentionArguments& in, const Work& work) {
  const auto* qkv = static_cast<const typename Tile::Value*>(in.qkv);
  for (int index = threadIdx.x; index < Tile::kQueries * Tile::kPieces; index += Tile::kThreads) {
    const int query = index / Tile::kPieces, piece = index % Tile::kPieces;
    const bool wanted = query < work.task.query_count && 8 * piece < in.cache.head_size;
    const size_t at = wanted ? work.head_at(query, in.qkv_width, in.cache.head_size) + 8 * piece : 0;
    copy_async(to + Tile::offset(query, piece), qkv + at, wanted);
  }
}

// Keys from `end` on become zeros: the cache may hold anything there, and even a weight of 0 would keep a NaN.
template <class Tile>
__device__ void fetch_keys_and_values(char* to, const KvCacheView& cache, const Work& work, int first_key, int end) {
  const auto* data = static_cast<const typename Tile::Value*>(cache.data);
  constexpr int kKeysAtOnce = Tile::kThreads / Tile::kPieces;
  const int piece = threadIdx.x % Tile::kPieces, own_key = threadIdx.x / Tile::kPieces;
  const bool real_piece = 8 * piece < cache.head_size;
  int block = first_key / cache.block_size, token = first_key % cache.block_size;
  // Runs of 16 keys start at multiples of 16, so each lies in one block.
#pragma unroll Tile::kDecode ? Tile::kKeys / 16 : 1
  for (int run = 0; run < Tile::kKeys; run += 16) {
    const int keys_left = end - first_key - run;
    const auto* keys = data + (keys_left > 0 ? cache.keys_at(work.task.block_table[block], work.kv_head, token) : 0);
#pragma unroll
    for (int step = 0; step < 16; step += kKeysAtOnce) {
      const int key = own_key + step;
      const bool wanted = real_piece && key < keys_left;
      const auto* from = keys + (wanted ? key * cache.head_size + 8 * piece : 0);
      char* slot = to + Tile::offset(key, piece) + run * Tile::kRowBytes;
      copy_async(slot, from, wanted);
      copy_async(slot + Tile::kKeyBytes, from + cache.keys_to_values(), wanted);
    }
    token += 16;
    if (token == cache.block_size) token = 0, ++block;
  }
}

// The same for MLA, whose tile is one run of keys.
template <class Tile>
__device__ void fetch_latents(char* to, const KvCacheView& cache, const Work& work, int first_key, int end) {
  const auto* keys =
      static_cast<const typename Tile::Value*>(cache.data) +
      cache.keys_at(work.task.block_table[first_key / cache.block_size], 0, first_key % cache.block_size);
#pragma unroll 1
  for (int index = threadIdx.x; index < Tile::kKeys * Tile::kPieces; index += Tile::kThreads) {
    const int key = index / Tile::kPieces, piece = index % Tile::kPieces;
    const bool wanted = first_key + key < end && 8 * piece < cache.head_size;
    copy_async(to + Tile::offset(key, piece), keys + (wanted ? key * cache.head_size + 8 * piece : 0), wanted);
  }
}

// Flash attention's state for one warp's queries. Scaled scores are in base 2, so that softmax can use exp2.
template <class Tile>
struct OnlineSoftmax {
  using T = typename Tile::Value;
  static constexpr int kRowTiles = Tile::kRowTiles, kKeyTiles = Tile::kWarpKeys / 8,
                       kOutputTiles = Tile::kSliceSize / 8;
  using Scores = float[kRowTiles][kKeyTiles][4];

  __device__ OnlineSoftmax() {
    for (auto& tile : row_max) tile[0] = tile[1] = -INFINITY;
  }

  // Which of the warp's queries this lane's `half` of a row tile is.
  __device__ static int query_of(int row_tile, int half) { return 16 * row_tile + 8 * half + lane_index() / 4; }

  // Starts each query with its head's sink, as a key that has been seen and whose value is zero.
  __device__ void add_sinks(const float* sinks, const Work& work, int first_query) {
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      row_max[row / 2][row % 2] = float(M_LOG2E) * sinks[work.head(first_query + query_of(row / 2, row % 2))];
      row_sum[row / 2][row % 2] = lane_index() % 4 == 0;
    }
  }

  __device__ static void qk_product(Scores& scores, const char* queries, const char* keys) {
    const int lane = lane_index();
    const int query_at = Tile::offset(lane % 16, lane / 16),
              key_at = Tile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int piece = 0; piece < Tile::kPieces; piece += 2) {
      uint32_t query[kRowTiles][4];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        ldmatrix(query[tile], queries + Tile::advance(query_at, 16 * tile, piece));
      }
#pragma unroll
      for (int column = 0; column < kKeyTiles; column += 2) {
        uint32_t key[4];
        ldmatrix(key, keys + Tile::advance(key_at, 8 * column, piece));
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<T>(scores[tile][column], query[tile], key[0], key[1]);
          mma<T>(scores[tile][column + 1], query[tile], key[2], key[3]);
        }
      }
    }
  }

  // Each score s becomes tanh(s * factor / (2 log2(e))). The softmax's scale then multiplies it by the cap.
  __device__ static void apply_softcap(Scores& scores, float factor) {
#pragma unroll
    for (int at = 0; at < 4 * kRowTiles * kKeyTiles; ++at) {
      float& score = scores[at / 4 / kKeyTiles][at / 4 % kKeyTiles][at % 4];
      score = 1 - __fdividef(2, 1 + fast_exp2(factor * score));
    }
  }

  __device__ static void mask(Scores& scores, const AttentionArguments& in, const Work& work, int first_query,
                              int first_key) {
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      const int position = work.position(first_query + query_of(row / 2, row % 2));
      const int age = position - first_key - lane_index() % 4 * 2,
                least_age = Tile::kPlain ? 0 : -work.keys_ahead(in, position);
#pragma unroll
      for (int key = 0; key < 2 * kKeyTiles; ++key) {
        const int key_age = age - key / 2 * 8 - key % 2;
        if (key_age < least_age || key_age >= in.window) scores[row / 2][key / 2][row % 2 * 2 + key % 2] = -INFINITY;
      }
    }
  }

  // Turns scores into unnormalized probabilities, and rescales the sums and outputs so far to the new row max.
  __device__ void softmax(Scores& scores, float scale) {
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      const int tile = row / 2, half = row % 2;
      float max_score = -INFINITY;
#pragma unroll
      for (auto& fragment : scores[tile])
        max_score = fmaxf(max_score, fmaxf(fragment[2 * half], fragment[2 * half + 1]));
      max_score = fmaxf(max_score, __shfl_xor_sync(kAllLanes, max_score, 1));
      max_score = fmaxf(max_score, __shfl_xor_sync(kAllLanes, max_score, 2));
      max_score = fmaxf(max_score * scale, row_max[tile][half]);

      const float base = finite_max(max_score), rescale = fast_exp2(row_max[tile][half] - base);
      row_max[tile][half] = max_score;
      row_sum[tile][half] *= rescale;
#pragma unroll
      for (int element = 2 * half; element < 2 * half + 2; ++element) {
#pragma unroll
        for (auto& fragment : outputs[tile]) fragment[element] *= rescale;
#pragma unroll
        for (auto& fragment : scores[tile]) {
          fragment[element] = fast_exp2(fragment[element] * scale - base);
          row_sum[tile][half] += fragment[element];
        }
      }
    }
  }

  __device__ void pv_product(const Scores& weights, const char* values) {
    const int value_at = Tile::offset(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int column = 0; column < kKeyTiles; column += 2) {
      // Two neighboring accumulator fragments are laid out as the A operand of the next MMA.
      uint32_t left[kRowTiles][4];
#pragma unroll
      for (int index = 0; index < 4 * kRowTiles; ++index) {
        const auto& fragment = weights[index / 4][column + index / 2 % 2];
        left[index / 4][index % 4] = pack_pair<T>(fragment[index % 2 * 2], fragment[index % 2 * 2 + 1]);
      }
#pragma unroll
      for (int piece = 0; piece < kOutputTiles; piece += 2) {
        uint32_t value[4];
        ldmatrix_transposed(value, values + Tile::advance(value_at, 8 * column, piece));
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<T>(outputs[tile][piece], left[tile], value[0], value[1]);
          mma<T>(outputs[tile][piece + 1], left[tile], value[2], value[3]);
        }
      }
    }
  }

  // Writes this lane's part of one query's output.
  template <class Out>
  __device__ void store_row(Out* head, int row_tile, int half, float scale, int head_size) const {
    Out* out = head + lane_index() % 4 * 2;
#pragma unroll
    for (int piece = 0; piece < kOutputTiles; ++piece) {
      const auto& fragment = outputs[row_tile][piece];
      if (8 * piece >= head_size) continue;
      const float pair[] = {fragment[2 * half] * scale, fragment[2 * half + 1] * scale};
      store(out + 8 * piece, pair);
    }
  }

  // Until a query has seen a key its row max is minus infinity, and subtracting that would give NaN.
  __device__ static float finite_max(float max_score) { return max_score == -INFINITY ? 0 : max_score; }

  float outputs[kRowTiles][kOutputTiles][4] = {};
  float row_max[kRowTiles][2];
  float row_sum[kRowTiles][2] = {};  // partial: four lanes hold a row
};

}  // namespace lb::cuda
