// The weights of the int16 GEMM. Its inputs are rounded to 16-bit integers, scaled by the Euclidean length of a run of
// columns. A dot product is at most the product of the lengths, so a run's sum is exact in 32 bits. Each input errs by
// about 2^-17 of its run's length, so a product errs by 2^-13 of a typical one.
#pragma once

#include "cpu/integer_dot.h"
#include "cpu/matrix.h"
#include "cpu/winograd.h"
#include "graph/quantization.h"

namespace lb::cpu {

// A model may pair huge inputs with tiny weights, which rounding would ruin. As in SmoothQuant, such a column is
// scaled up and its inputs down, by a power of two. That depends on all rows, so a matrix keeps its weights as small
// floats until the last row is written, and then rounds them in place.
class SmoothedMatrix : public Matrix {
 public:
  static constexpr int kColumnUnit = 32;  // rows are padded to a multiple
  static constexpr size_t kLineBytes = kPanelWidth * sizeof(uint32_t);

  int padded_columns() const { return round_up(columns(), kColumnUnit); }
  // What multiplies each input. Empty if all are 1.
  const std::vector<float>& column_scales() const { return column_scales_; }

 protected:
  SmoothedMatrix(const MatrixSpec& spec, size_t values_bytes, Workspace& workspace)
      : Matrix(spec, values_bytes, workspace), unwritten_rows_(spec.rows) {}

  // Rounds the matrix if these rows are its last.
  void count_written(int rows);

 private:
  // Before rounding: the sizes of a panel's weights in kColumnUnit columns. A row's largest is from 2^15 to 2^16.
  virtual void read_sizes(int index, int first_column, float (&sizes)[kColumnUnit][kPanelWidth]) const = 0;
  // `gains` multiply the columns.
  virtual void round_panel(int index, const float* gains) = 0;

  std::vector<float> choose_gains() const;

  int unwritten_rows_;
  std::vector<float> column_scales_;
};

// Panels of 16-bit weights as integers, with a scale for each row, in lines of a pair of columns for each row.
class Int16Matrix final : public SmoothedMatrix {
 public:
  static constexpr int kRunColumns = 192, kLineColumns = 2;
  // A run of inputs is as long as the largest code, and one of weights at most twice that.
  static constexpr float kLargestCode = 32700, kWeightLength = 2 * kLargestCode;
  static_assert(kRunColumns <= 256 && (kLargestCode + 8.0) * (kWeightLength + 8.0) < 0x1p31, "rounding adds up to 8");
  // Winograd's product adds an input to a weight, in 16 bits.
  static constexpr float kLargestWeight = kUsesWinograd ? 16400 : kLargestCode;

  Int16Matrix(const MatrixSpec& spec, Workspace& workspace);

  void write(const lb_slab& slab, const void* data) override;
  void multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const override;
  void add_row_to(float* out, int row) const override;
  void add_column(float* sums, int index, int column, float input) const;

  int run_columns() const { return kRunColumns; }
  char* lines_of(int index, int run) const { return panel<char>(index) + size_t(run) * kRunColumns / 2 * kLineBytes; }
  WeightCorrections* corrections_of(int index, int run) const {
    return corrections_ + size_t(index) * size_t(ceil_div(columns(), kRunColumns)) + run;
  }

 private:
  void read_sizes(int index, int first_column, float (&sizes)[kColumnUnit][kPanelWidth]) const override;
  void round_panel(int index, const float* gains) override;

  // Apart from the panels, since the GEMM for a few rows does not read them. Null without Winograd's product.
  WeightCorrections* corrections_ = nullptr;
};

// Panels of FP8 weights. Each run of columns has an f16 scale for each row, and then lines of a word for each row,
// which holds columns 0, 2, 1 and 3 of four.
//
// E4M3 takes too many instructions to turn into integers, so the bytes are recoded: six bits of signed integer, then
// two that multiply it by 1, 4, 16 or 64. That is exact for the top eight octaves of a run. A smaller weight moves by
// at most 2^-11 of the run's largest.
class Fp8Matrix final : public SmoothedMatrix {
 public:
  static constexpr int kRunColumns = 128, kLineColumns = 4;
  static constexpr size_t kScaleBytes = kPanelWidth * sizeof(F16);
  static constexpr float kLargestCode = 24000, kLargestWeight = 4 * 30 * 64;
  static_assert((kLargestCode + 8.0) * kLargestWeight * 11.4 < 0x1p31, "11.4 is over the root of kRunColumns");

  Fp8Matrix(const MatrixSpec& spec, Workspace& workspace);

  void write(const lb_slab&, const void*) override { throw std::logic_error("an FP8 matrix takes only codes"); }
  void write_codes(const QuantizedRows& band) override;
  void multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const override;
  void add_row_to(float*, int) const override { throw std::logic_error("an embedding cannot be FP8"); }
  void add_column(float* sums, int index, int column, float input) const;

  int run_columns() const { return run_columns_; }
  F16* scales_of(int index, int run) const {
    const size_t run_bytes = kScaleBytes + size_t(run_columns_) / kLineColumns * kLineBytes;
    return reinterpret_cast<F16*>(panel<char>(index) + size_t(run) * run_bytes);
  }
  char* lines_of(int index, int run) const { return reinterpret_cast<char*>(scales_of(index, run) + kPanelWidth); }

  // A word's first two columns as int16, or its last two.
  template <int Pair>
  static LB_INLINE Bits decode(Bits words) {
#ifdef LB_INT16_GEMM
    static constexpr int8_t kFactors[16] = {1, 4, 16, 64};
    const Bits factors = look_up(kFactors, words & 0x03030303);
    return (Bits)multiply_pairs(factors, words & int32_t(Pair == 0 ? 0x00fc00fc : 0xfc00fc00));
#else
    const auto bytes = (UnsignedShorts)((Shorts)((UnsignedShorts)words << (Pair == 0 ? 8 : 0)) >> 8);
    return (Bits)((bytes & 0xfffc) << ((bytes & 3) << 1));
#endif
  }

 private:
  void read_sizes(int index, int first_column, float (&sizes)[kColumnUnit][kPanelWidth]) const override;
  void round_panel(int index, const float* gains) override;
  char* line_of(int index, int column) const {
    return lines_of(index, column / run_columns_) + size_t(column % run_columns_ / kLineColumns) * kLineBytes;
  }

  const int run_columns_;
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

LB_INLINE void store_as_int16(void* to, Vec values, Vec factors) {
  using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
  store_as(to, __builtin_convertvector((Bits)fma(values, factors, splat(kIntegerRounder)), Narrow));
}

LB_INLINE void round_to_int16(int16_t* codes, const float* values, int count, float factor) {
  for (int at = 0; at < count; at += kLanes) store_as_int16(codes + at, load(values + at), splat(factor));
}

}  // namespace lb::cpu
