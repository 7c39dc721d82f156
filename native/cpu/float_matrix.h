#pragma once

#include "cpu/integer_dot.h"
#include "cpu/matrix.h"

namespace lb::cpu {

// Panels of [columns][kPanelWidth] floats, for f32 weights, and for 16-bit ones where there is no Int16Matrix.
//
// Those are kept as f16 times a power of two for each row, which is exact for every weight within 2^-32 of its row's
// largest.
class FloatMatrix final : public Matrix {
 public:
  FloatMatrix(const MatrixSpec& spec, Workspace& workspace);

  void write(const lb_slab& slab, const void* data) override;
  void multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const override;
  void add_row_to(float* out, int row) const override;

 private:
  // Calls `use` with a value of the type that panels hold.
  template <class Use>
  void with_stored_type(Use&& use) const {
#ifndef LB_INT16_GEMM
    if (spec_.format != LB_F32) return use(F16{});
#endif
    use(float{});
  }
};

}  // namespace lb::cpu
