#pragma once

#include "cpu/integer_dot.h"
#include "cpu/matrix.h"
#include "graph/quantization.h"

namespace lb::cpu {

// Panels of 16-bit weights as integers, with a scale for each row, in lines of a pair of columns for each row.
//
// Inputs are rounded to 16-bit integers too. Both are scaled by the Euclidean length of a run of columns: a dot
// product is at most the product of the lengths, so a run's sum is exact in 32 bits. Each input errs by about 2^-17 of
// its run's length, so a product errs by 2^-13 of a typical one, and more where a huge input meets tiny weights.
class Int16Matrix final : public Matrix {
 public:
  static constexpr int kRunColumns = 192;
  static constexpr int kColumnUnit = 32;  // rows are padded to a multiple
  // A run of inputs is as long as the largest code, and one of weights at most twice that.
  static constexpr float kLargestCode = 32700, kWeightLength = 2 * kLargestCode;
  static_assert(kRunColumns <= 256 && (kLargestCode + 8.0) * (kWeightLength + 8.0) < 0x1p31, "rounding adds up to 8");
  static constexpr size_t kLineBytes = kPanelWidth * 2 * sizeof(int16_t);

  Int16Matrix(const MatrixSpec& spec, Workspace& workspace);

  void write(const lb_slab& slab, const void* data) override;
  void multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const override;
  void add_row_to(float* out, int row) const override;

  int padded_columns() const { return round_up(columns(), kColumnUnit); }
};

// `count` is a multiple of kColumnUnit. Past about 1e19, a value counts as infinite.
LB_INLINE float length_of(const float* values, int count) {
  Vec even{}, odd{};
  for (int at = 0; at < count; at += 2 * kLanes) {
    even = fma(load(values + at), load(values + at), even);
    odd = fma(load(values + at + kLanes), load(values + at + kLanes), odd);
  }
  return std::sqrt(sum_lanes(even + odd));
}

LB_INLINE void round_to_int16(int16_t* codes, const float* values, int count, float factor) {
  using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
  for (int at = 0; at < count; at += kLanes) {
    const Bits rounded = (Bits)fma(load(values + at), splat(factor), splat(kIntegerRounder));
    store_as(codes + at, __builtin_convertvector(rounded, Narrow));
  }
}

}  // namespace lb::cpu
