// D = alpha * op(A) * op(B) + beta * C + bias, with every matrix column-major.
#include <cublasLt.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>

#include "graph/quantization.h"
#include "memory.h"
#include "streams.h"

using namespace shim;

struct cublasLtContext {};

struct cublasLtMatmulDescOpaque_t {
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct cublasLtMatrixLayoutOpaque_t {
  cudaDataType type;
  size_t rows, columns, stride;
};

struct cublasLtMatmulPreferenceOpaque_t {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

namespace {

using Gemm = cublasLtMatmulDescOpaque_t;
using Layout = cublasLtMatrixLayoutOpaque_t;

constexpr size_t kLanes = 16;

struct Matrix : Layout {
  size_t element_size() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2; }
  size_t size() const { return ((columns - 1) * stride + rows) * element_size(); }

  // Widens one row or column.
  void read(size_t index, bool column, float* to) const {
    const auto read_as = [&](auto format) {
      const auto* values = static_cast<const decltype(format)*>(data);
      for (size_t at = 0; column && at < rows; ++at) to[at] = lb::widen(values[index * stride + at]);
      for (size_t at = 0; !column && at < columns; ++at) to[at] = lb::widen(values[at * stride + index]);
    };
    if (type == CUDA_R_8F_E4M3) return read_as(lb::E4M3{});
    lb::with_type(type == CUDA_R_32F ? LB_F32 : type == CUDA_R_16F ? LB_F16 : LB_BF16, read_as);
  }

  float rounded(float value) const {
    if (type == CUDA_R_16F) return __half2float(__float2half_rn(value));
    return type == CUDA_R_16BF ? lb::widen(lb::narrow_to_bf16(value)) : value;
  }

  void write(size_t row, size_t column, float value) const {
    void* at = const_cast<char*>(static_cast<const char*>(data)) + (column * stride + row) * element_size();
    if (type == CUDA_R_32F) *static_cast<float*>(at) = value;
    if (type == CUDA_R_16F) *static_cast<__half*>(at) = __float2half_rn(value);
    if (type == CUDA_R_16BF) *static_cast<lb::BF16*>(at) = lb::narrow_to_bf16(value);
  }

  const void* data;
};

cublasStatus_t status(cudaError_t error) {
  return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

template <class T>
cublasStatus_t create(T** handle, T value = {}) {
  return status(call([&] { *handle = new T(value); }));
}

template <class T>
cublasStatus_t destroy(T* handle) {
  return status(release([&] { delete handle; }));
}

template <class T>
void set(T& field, const void* value, size_t size) {
  require(size == sizeof field, "a cuBLASLt attribute has the wrong size");
  std::memcpy(&field, value, size);
}

// Checks that the parts fit each other, and gives a hash of them.
uint64_t identify(const Gemm& gemm, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
  const auto [m, a_depth] = gemm.transpose_a ? std::pair(a.columns, a.rows) : std::pair(a.rows, a.columns);
  const auto [b_depth, n] = gemm.transpose_b ? std::pair(b.columns, b.rows) : std::pair(b.rows, b.columns);
  require(a_depth == b_depth && c.rows == m && c.columns == n && d.rows == m && d.columns == n,
          "the shapes of a GEMM do not fit");
  const bool is_fp8 = a.type == CUDA_R_8F_E4M3;
  const bool out_fits = is_fp8 ? d.type != a.type : d.type == a.type || d.type == CUDA_R_32F;
  require(a.type != CUDA_R_32F && b.type == a.type && c.type == d.type && out_fits, "the types of a GEMM do not fit");
  if (is_fp8) {
    // The rules of cuBLAS's manual. NVIDIA's nvmath-python also asks for an n that is a multiple of 16.
    require(gemm.transpose_a && !gemm.transpose_b, "an FP8 GEMM must transpose A, and not B");
    require(m % 16 == 0 && n % 16 == 0 && a_depth % 16 == 0, "the sizes of an FP8 GEMM must be multiples of 16");
    for (const Layout& layout : {a, b, c, d})
      require(layout.stride * Matrix{layout, nullptr}.element_size() % 16 == 0,
              "an FP8 GEMM's strides must be multiples of 16 bytes");
    require(gemm.epilogue == CUBLASLT_EPILOGUE_DEFAULT || d.type != CUDA_R_32F, "an FP8 GEMM has no f32 bias");
  }
  uint64_t hash = gemm.epilogue * 4 + uint64_t(gemm.transpose_a * 2 + gemm.transpose_b);
  for (const Layout& layout : {a, b, c, d}) {
    require(layout.rows > 0 && layout.columns > 0 && layout.stride >= layout.rows,
            "a matrix is empty, or its columns overlap");
    for (size_t part : {size_t(layout.type), layout.rows, layout.columns, layout.stride}) hash = hash * 1000003 + part;
  }
  return hash;
}

uint32_t alignment(const void* pointer) { return 1u << __builtin_ctzll(reinterpret_cast<uintptr_t>(pointer) | 256); }

float dot(const float* a, const float* b, size_t size) {
  float sums[kLanes] = {}, total = 0;
  for (size_t at = 0; at < size; at += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += a[at + lane] * b[at + lane];
  }
  for (float sum : sums) total += sum;
  return total;
}

void multiply(const Gemm& gemm, float alpha, const Matrix& a, const Matrix& b, float beta, const Matrix& c,
              const Matrix& d) {
  for (const Matrix* matrix : {&a, &b, &d}) require_reachable(matrix->data, matrix->size(), "a matrix of a GEMM");
  std::vector<float> biases(d.rows), addends(d.columns);
  if (beta != 0) require_reachable(c.data, c.size(), "a matrix of a GEMM");
  if (gemm.epilogue == CUBLASLT_EPILOGUE_BIAS) {
    const Matrix bias{{d.type, d.rows, 1, d.rows}, gemm.bias};
    require_reachable(bias.data, bias.size(), "a GEMM's bias");
    bias.read(0, true, biases.data());
  }
  const size_t depth = lb::round_up(gemm.transpose_a ? a.rows : a.columns, kLanes);
  std::vector<float> left(depth), right(depth * d.columns);
  for (size_t column = 0; column < d.columns; ++column) b.read(column, !gemm.transpose_b, &right[column * depth]);
  const long long wrong_gemms = setting("LLMBENCH_SHIM_WRONG_GEMMS", 0);
  const bool wrong = wrong_gemms == 1 || (wrong_gemms == 8 && a.type == CUDA_R_8F_E4M3);
  for (size_t row = 0; row < d.rows; ++row) {
    a.read(row, gemm.transpose_a, left.data());
    if (wrong) std::fill_n(left.begin(), depth / 2, 0.0f);
    if (beta != 0) c.read(row, false, addends.data());
    for (size_t column = 0; column < d.columns; ++column) {
      const float sum = dot(left.data(), &right[column * depth], depth);
      // Some of cuBLASLt's kernels round to the output's type before they add the bias.
      d.write(row, column, d.rounded(alpha * sum + beta * addends[column]) + biases[row]);
    }
  }
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t result) {
  if (result == CUBLAS_STATUS_NOT_SUPPORTED) return "the requested functionality is not supported";
  return cudaGetErrorString(result == CUBLAS_STATUS_SUCCESS ? cudaSuccess : sticky_error());
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  call([] { require_no_capture("cublasLtCreate"); });
  return create(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* gemm, cublasComputeType_t, cudaDataType scale_type) {
  call([&] { require(scale_type == CUDA_R_32F, "f32 sums need f32 scales"); });
  return create(gemm);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
  return create(layout, {type, rows, columns, size_t(stride)});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) { return create(preference); }

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t gemm) { return destroy(gemm); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t gemm, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  return status(call([&] {
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) set(gemm->transpose_a, value, size);
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) set(gemm->transpose_b, value, size);
    if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) set(gemm->epilogue, value, size);
    if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) set(gemm->bias, value, size);
  }));
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t size) {
  return status(call([&] {
    if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(preference->workspace, value, size);
    if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(preference->reductions, value, size);
    set(preference->alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, size);
  }));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t gemm, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference,
                                              int wanted, cublasLtMatmulHeuristicResult_t* results, int* found) {
  if (a->type == CUDA_R_8F_E4M3 && compute_capability() < 89) return CUBLAS_STATUS_NOT_SUPPORTED;
  return status(call([&] {
    require(wanted > 0, "no algorithm was asked for");
    ++counted.gemm_heuristics;
    cublasLtMatmulAlgo_t algorithm{identify(*gemm, *a, *b, *c, *d), preference->workspace, {}, alignment(gemm->bias)};
    std::copy_n(preference->alignments, 4, algorithm.alignments);
    *results = {algorithm, algorithm.workspace, CUBLAS_STATUS_SUCCESS};
    *found = 1;
  }));
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t gemm, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_size, cudaStream_t stream) {
  return status(call([&] {
    require(algorithm && algorithm->problem == identify(*gemm, *a_layout, *b_layout, *c_layout, *d_layout),
            "a GEMM's algorithm was chosen for another problem");
    require(workspace_size >= algorithm->workspace && alignment(workspace) == 256,
            "a GEMM's workspace is too small, or not aligned to 256 bytes");
    require(d != a && d != b, "a GEMM overwrites its input");
    const Matrix matrices[] = {{*a_layout, a}, {*b_layout, b}, {*c_layout, c}, {*d_layout, d}};
    const uint32_t least_alignment = a_layout->type == CUDA_R_8F_E4M3 ? 16 : 1;
    bool aligned = alignment(gemm->bias) >= algorithm->bias_alignment;
    for (int at = 0; at < 4; ++at)
      aligned &= alignment(matrices[at].data) >= std::max(algorithm->alignments[at], least_alignment);
    require(aligned, "a matrix is less aligned than its algorithm was promised", cudaErrorMisalignedAddress);
    counted.unaligned_gemms += std::any_of(std::begin(matrices), std::end(matrices), [](const Matrix& matrix) {
      return matrix.rows % 8 != 0 || matrix.stride % 8 != 0;
    });
    enqueue(stream,
            [=, gemm = *gemm, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
              if (workspace_size > 0) require_reachable(workspace, workspace_size, "a GEMM's workspace");
              std::fill_n(static_cast<char*>(workspace), std::min(workspace_size, size_t{4096}), char(kPoison));
              multiply(gemm, alpha, matrices[0], matrices[1], beta, matrices[2], matrices[3]);
            });
  }));
}
