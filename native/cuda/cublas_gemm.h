#pragma once

#include <cublasLt.h>

#include <map>
#include <tuple>

#include "cuda/runtime.h"

namespace lb::cuda {

// out[rows, outputs] = alpha * in[rows, inputs] * weight[outputs, inputs]^T + bias.
// All are row-major, and aligned to 256 bytes.
struct Gemm {
  void* out;
  const void* in;
  const void* weight;
  const void* bias;  // may be null
  int rows, outputs, inputs;
  int out_stride, out_format;
  float alpha = 1;
};

// GEMMs through cuBLASLt, with 16-bit operands and f32 accumulation.
class CublasGemm {
 public:
  CublasGemm(int format, const Stream& stream);

  void run(const Gemm& gemm);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  using Shape = std::tuple<int, int, int, int, int, bool>;

  // Choosing an algorithm takes longer than a small GEMM does, so it is done once for each shape.
  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout weight, in, out;
    cublasLtMatmulAlgo_t algorithm;
  };

  Plan make_plan(const Gemm& gemm) const;

  const int format_;
  const Stream& stream_;
  Owned<cublasLtHandle_t, cublasLtDestroy> library_;
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference_;
  DeviceMemory workspace_;
  std::map<Shape, Plan> plans_;
};

}  // namespace lb::cuda
