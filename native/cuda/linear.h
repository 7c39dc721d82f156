#pragma once

#include "cuda/cublas_gemm.h"
#include "cuda/quantized_weight.h"

namespace lb::cuda {

// Makes matrices, and takes each product to the kernels that suit it: cuBLASLt's for 16 bits, and our own for fewer
// bits and for experts. Its scratch space grows as matrices are made, and never in a step.
class LinearLayers {
 public:
  LinearLayers(const Config& config, Uploader& uploader);

  std::unique_ptr<Weight> make_matrix(int rows, int columns, MatrixKind kind);
  void project(DeviceActivations& out, const DeviceActivations& in, Affine linear);
  void moe(DeviceActivations& out, const DeviceActivations& in, const Experts& experts);
  // In f32, in rows of `stride`.
  void score(float* out, int stride, const char* in, int rows, const DeviceWeight& weight);

 private:
  int max_tiles(int choices, int tile_rows) const;

  const Config& config_;
  const int format_, router_stride_;
  Uploader& uploader_;
  const Stream& stream_;
  CublasGemm cublas_;
  DeviceMemory halves_;     // a gated product's, and then the experts' outputs
  DeviceMemory reordered_;  // the inputs of a matrix whose columns are out of order
  DeviceMemory router_logits_, chosen_experts_, choice_weights_, grouped_choices_, tiles_, expanded_;
};

}  // namespace lb::cuda
