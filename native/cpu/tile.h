// The register tile under every GEMM: weights times activations, queries times keys, scores times values.
#pragma once

#include <cstddef>
#include <type_traits>

#include "cpu/simd.h"
#include "graph/config.h"

namespace lb::cpu {

// The largest tile that leaves registers for its operands.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;

// Steps of a tile in one iteration of its loop.
constexpr int kUnroll = 4;

// A tile of fewer rows is made wider, so that enough sums are under way to hide the multiply-add's latency.
constexpr int tile_vectors(int rows) { return rows <= kTileRows / 2 ? 2 * kTileVectors : kTileVectors; }

// Hides where a pointer came from. Left alone, GCC gives each address in an unrolled loop a register, runs out of
// them, and loses a sixth of the speed.
template <class T>
LB_INLINE void advance(T*& pointer, size_t count) {
  pointer += count;
  asm("" : "+r"(pointer));
}

LB_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#ifdef LB_AVX2
  // A tile takes all 16 registers. Given a choice of order or of instruction form, GCC shuffles and spills its sums.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Walks along up to kTileRows rows of floats. Two pointers reach them all with x86's addressing modes.
class RowCursor {
 public:
  LB_INLINE RowCursor(const float* first, size_t stride)
      : low_(first), high_(first), stride_bytes_(stride * sizeof(float)) {
    cpu::advance(high_, kHalf * stride);
  }

  LB_INLINE float at(int row, int column) const {
    const char* start = reinterpret_cast<const char*>(row < kHalf ? low_ : high_) + row % kHalf * stride_bytes_;
    return reinterpret_cast<const float*>(start)[column];
  }

  LB_INLINE void advance(size_t columns) {
    cpu::advance(low_, columns);
    cpu::advance(high_, columns);
    asm("" : "+r"(stride_bytes_));
  }

 private:
  static constexpr int kHalf = kTileRows / 2;

  const float *low_, *high_;
  size_t stride_bytes_;
};

template <int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors];

  LB_INLINE void clear() {
    LB_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) sums[row][vector] = Vec{};
    }
  }

  // sums[row][vector] += left.at(row, column) * right(vector). Each lane is a sum of its own, taken in the order of
  // these calls, so no result depends on the tile's shape or on what shares it.
  template <class Right>
  LB_INLINE void add(const RowCursor& left, int column, Right right) {
    // The shorter side is held in registers.
    if constexpr (Rows < Vectors) {
      Vec scalars[Rows];
      LB_UNROLL
      for (int row = 0; row < Rows; ++row) scalars[row] = splat(left.at(row, column));
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const Vec operand = right(vector);
        LB_UNROLL
        for (int row = 0; row < Rows; ++row) accumulate(sums[row][vector], scalars[row], operand);
      }
    } else {
      Vec operands[Vectors];
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) operands[vector] = right(vector);
      LB_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vec scalar = splat(left.at(row, column));
        LB_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) accumulate(sums[row][vector], scalar, operands[vector]);
      }
    }
  }

  LB_INLINE void load_from(const float* in, size_t stride) {
    LB_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) sums[row][vector] = load(in + row * stride + vector * kLanes);
    }
  }

  LB_INLINE void store_to(float* out, size_t stride) const {
    LB_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) store(out + row * stride + vector * kLanes, sums[row][vector]);
    }
  }
};

// Calls `use` with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Use>
LB_INLINE void with_constant(int count, Use&& use) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, use);
  }
  use(std::integral_constant<int, Most>{});
}

// Rows cut into the fewest tiles, as even as can be: a last tile of one or two rows would run at a fraction of the
// speed.
class RowTiles {
 public:
  RowTiles(int rows, int most_in_tile) : rows_(rows), count_(ceil_div(rows, most_in_tile)) {}

  int count() const { return count_; }
  Span operator[](int tile) const { return {edge(tile), edge(tile + 1) - edge(tile)}; }

 private:
  int edge(int64_t tile) const { return int(tile * rows_ / count_); }

  const int rows_, count_;
};

}  // namespace lb::cpu
