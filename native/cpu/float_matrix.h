#pragma once

#include "cpu/matrix.h"

namespace lb::cpu {

// Panels of [columns][kPanelWidth] floats, in the weights' own width.
//
// bf16 is kept as f16 times a power of two for each row, because widening f16 leaves the multiply-add units free and
// widening bf16 does not. That is exact for every weight within 2^-32 of its row's largest.
class FloatMatrix final : public Matrix {
 public:
  FloatMatrix(int rows, int columns, Epilogue epilogue, Workshop& workshop);

  void write(const lb_slab& slab, const void* data) override;
  void multiply(RowSpan out, RowSpan in, const float* bias) const override;
  void add_row_to(float* out, int row) const override;

 private:
  // Calls `use` with a value of the type that panels hold.
  template <class Use>
  void with_stored_type(Use&& use) const {
    wide_ ? use(float{}) : use(F16{});
  }

  template <class Stored, class Source>
  void pack(const lb_slab& slab, const Source* source);

  const bool wide_;
};

}  // namespace lb::cpu
