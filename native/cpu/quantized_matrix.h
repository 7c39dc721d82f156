#pragma once

#include "cpu/integer_dot.h"
#include "cpu/matrix.h"

namespace lb::cpu {

// Activations are quantized to int8 in runs of this many, so that an outlier coarsens only its neighbors.
constexpr int kRunColumns = 32;

// Panels of 8-bit or 4-bit weights, in lines of a 32-bit word for each row.
//
// A word of bytes has four columns, and the row has one scale. A word of nibbles has eight, the first four in its
// bytes' low halves, and each group of columns starts with a GroupScales.
class QuantizedMatrix final : public Matrix {
 public:
  static constexpr size_t kLineBytes = kPanelWidth * sizeof(uint32_t);

  struct GroupScales {
    F16 scales[kPanelWidth], zeros[kPanelWidth];
  };

  QuantizedMatrix(const MatrixSpec& spec, Workspace& workspace);

  void write(const lb_slab& slab, const void* data) override;
  void write_codes(const Int4Rows& band) override;
  void multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const override;
  void add_row_to(float* out, int row) const override;

 private:
  std::vector<int32_t> order_;  // as in Int4Rows
};

}  // namespace lb::cpu
