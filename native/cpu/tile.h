// The register tile under every product: weights times activations, queries times keys, scores times values.
#pragma once

#include <cstddef>
#include <type_traits>

#include "cpu/simd.h"

namespace lb::cpu {

// The largest tile that leaves registers for its operands.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;

// A tile of fewer rows is made wider, so that enough sums are under way to hide the multiply-add's latency.
constexpr int tile_vectors(int rows) { return rows <= kTileRows / 2 ? 2 * kTileVectors : kTileVectors; }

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

  // sums[row][vector] += left[row * stride] * right(vector). Each lane is a sum of its own, taken in the order of
  // these calls, so no result depends on the tile's shape or on what shares it.
  template <class Right>
  LB_INLINE void add(const float* left, size_t stride, Right right) {
    if constexpr (Rows < Vectors) {
      Vec scalars[Rows];
      LB_UNROLL
      for (int row = 0; row < Rows; ++row) scalars[row] = splat(left[row * stride]);
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const Vec operand = right(vector);
        LB_UNROLL
        for (int row = 0; row < Rows; ++row) sums[row][vector] = fma(scalars[row], operand, sums[row][vector]);
      }
    } else {
      Vec operands[Vectors];
      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) operands[vector] = right(vector);
      LB_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vec scalar = splat(left[row * stride]);
        LB_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          sums[row][vector] = fma(scalar, operands[vector], sums[row][vector]);
        }
      }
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

// Cuts `rows` into the fewest tiles, as even as can be: a last tile of one or two rows would run at a fraction of
// the speed. Calls use(first row, row count).
template <class Use>
LB_INLINE void for_each_row_tile(int rows, Use&& use) {
  for (int first = 0, tiles = ceil_div(rows, kTileRows); tiles > 0; --tiles) {
    const int count = ceil_div(rows - first, tiles);
    use(first, count);
    first += count;
  }
}

}  // namespace lb::cpu
