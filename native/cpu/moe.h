#pragma once

#include "cpu/matrix.h"

namespace lb::cpu {

// One matrix for each expert.
class MatrixStack final : public Weight {
 public:
  MatrixStack(int rows, int columns, MatrixKind kind, Workspace& workspace);

  void write(const lb_slab& slab, const void* data) override;
  void write_codes(const Int4Rows& band) override;
  const Matrix& operator[](int expert) const { return *matrices_[size_t(expert)]; }

 private:
  const int rows_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

// Routes rows, and runs each expert once, over all the rows that chose it.
class Moe {
 public:
  explicit Moe(const Config& config);

  void mix(RowSpan out, RowSpan in, const Experts& experts);

 private:
  struct Choice {
    int row;
    float weight;
  };

  void route(float* logits, int row);

  const Config& config_;
  FloatRows logits_, inputs_, expanded_, outputs_;
  std::vector<std::vector<Choice>> choices_;  // by expert
};

}  // namespace lb::cpu
