#include "cpu/float_matrix.h"
#include "cpu/int16_matrix.h"
#include "cpu/quantized_matrix.h"

namespace lb::cpu {
namespace {

// max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2, with Abramowitz and Stegun's formula 7.1.26, which errs by 1.5e-7.
LB_INLINE Vec gelu_erf(Vec x) {
  const Vec size = max(-x, x), t = splat(1) / fma(size, splat(0.3275911f * 0.70710678f), splat(1));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  return max(Vec{}, x) - size * t * series * exp2(fma(x * x, splat(-kLog2E / 2), splat(-1)));
}

LB_INLINE Vec activate(Vec x, int activation) {
  if (activation == LB_GELU_ERF) return gelu_erf(x);
  // The others are x * sigmoid(something); tanh's GELU has 2 * sqrt(2 / pi) * (x + 0.044715 x^3).
  Vec argument = x;
  if (activation == LB_GELU_TANH) argument *= fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  if (activation == LB_QUICK_GELU) argument *= splat(1.702f);
  return x / (splat(1) + exp2(argument * splat(-kLog2E)));
}

}  // namespace

Matrix::Matrix(const MatrixSpec& spec, size_t values_bytes, Workspace& workspace)
    : workspace_(workspace),
      spec_(spec),
      values_bytes_(values_bytes),
      data_(workspace.arena.allocate(size_t(panel_count()) * panel_bytes())) {}

Matrix::Place Matrix::place_of(int row) const {
  const int output = row % spec_.outputs(), half = row / spec_.outputs();
  return {output / outputs_per_panel(), half * outputs_per_panel() + output % outputs_per_panel()};
}

void Matrix::finish(const float* sums, size_t stride, RowSpan out, int index, const Epilogue& epilogue) const {
  const int width = outputs_per_panel(), first = index * width, activation = epilogue.activation;
  const bool is_gated = spec_.gated, activated = activation != LB_IDENTITY;
  const float *row_scales = scales(index), *bias = epilogue.bias;
  for (int column = 0; column < width; column += kLanes) {
    const Vec shift = bias ? load(bias + first + column) : Vec{};
    const Vec up_shift = bias && is_gated ? load(bias + spec_.outputs() + first + column) : Vec{};
    for (int row = 0; row < out.rows; ++row) {
      const float* sum = sums + size_t(row) * stride + column;
      Vec value = fma(load(sum), load(row_scales + column), shift);
      if (activated) value = activate(value, activation);
      if (is_gated) value *= fma(load(sum + width), load(row_scales + width + column), up_shift);
      store(out.row(row) + first + column, value);
    }
  }
}

std::unique_ptr<Matrix> make_matrix(const MatrixSpec& spec, Workspace& workspace) {
  if (spec.format == LB_INT8 || spec.format == LB_INT4) return std::make_unique<QuantizedMatrix>(spec, workspace);
#ifdef LB_INT16_GEMM
  if (spec.format != LB_F32) return std::make_unique<Int16Matrix>(spec, workspace);
#endif
  return std::make_unique<FloatMatrix>(spec, workspace);
}

}  // namespace lb::cpu
